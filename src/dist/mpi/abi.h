// The part of MPI that the plug-in uses, so that it builds where no MPI is installed. Nearly every
// MPI has the binary interface of MPICH or of Open MPI.
#pragma once

#include <cstddef>

// NOLINTBEGIN: these are MPI's own names.
extern "C" {

#ifdef MOEMESH_ABI_mpich

using MPI_Handle = int;
struct MPI_Status {
  int opaque[5];
};
#define MOEMESH_HANDLE(name, number, object) inline constexpr MPI_Handle name = number;
#define MPI_IN_PLACE reinterpret_cast<void*>(-1)
#define MPI_STATUS_IGNORE reinterpret_cast<MPI_Status*>(1)
inline constexpr int MPI_COMM_TYPE_SHARED = 1;

#else

using MPI_Handle = void*;
struct MPI_Status {
  int opaque[4];
  size_t count;
};
#define MOEMESH_HANDLE(name, number, object)                 \
  extern __attribute__((visibility("default"))) char object; \
  const MPI_Handle name = &object;
#define MPI_IN_PLACE reinterpret_cast<void*>(1)
#define MPI_STATUS_IGNORE nullptr
inline constexpr int MPI_COMM_TYPE_SHARED = 0;

#endif

MOEMESH_HANDLE(MPI_BYTE, 0x4c00010d, ompi_mpi_byte)
MOEMESH_HANDLE(MPI_COMM_NULL, 0x04000000, ompi_mpi_comm_null)
MOEMESH_HANDLE(MPI_COMM_WORLD, 0x44000000, ompi_mpi_comm_world)
MOEMESH_HANDLE(MPI_ERRORS_RETURN, 0x54000001, ompi_mpi_errors_return)
MOEMESH_HANDLE(MPI_GROUP_NULL, 0x08000000, ompi_mpi_group_null)
MOEMESH_HANDLE(MPI_INFO_NULL, 0x1c000000, ompi_mpi_info_null)
MOEMESH_HANDLE(MPI_INT, 0x4c000405, ompi_mpi_int)
MOEMESH_HANDLE(MPI_REQUEST_NULL, 0x2c000000, ompi_request_null)
MOEMESH_HANDLE(MPI_SUM, 0x58000003, ompi_mpi_op_sum)

inline constexpr int MPI_SUCCESS = 0;
inline constexpr int MPI_THREAD_SERIALIZED = 2;
inline constexpr int MPI_MAX_ERROR_STRING = 1024;  // at least either's

using MPI_Comm = MPI_Handle;
using MPI_Datatype = MPI_Handle;
using MPI_Group = MPI_Handle;
using MPI_Request = MPI_Handle;

int MPI_Init_thread(int* argc, char*** argv, int required, int* provided);
int MPI_Initialized(int* flag);
int MPI_Finalize();
int MPI_Finalized(int* flag);
int MPI_Error_string(int code, char* text, int* length);

int MPI_Comm_rank(MPI_Comm, int* rank);
int MPI_Comm_size(MPI_Comm, int* size);
int MPI_Comm_set_errhandler(MPI_Comm, MPI_Handle handler);
int MPI_Comm_idup(MPI_Comm, MPI_Comm* copy, MPI_Request*);
int MPI_Comm_split_type(MPI_Comm, int type, int key, MPI_Handle info, MPI_Comm* part);
int MPI_Comm_create_group(MPI_Comm, MPI_Group, int tag, MPI_Comm* made);
int MPI_Comm_group(MPI_Comm, MPI_Group*);
int MPI_Comm_free(MPI_Comm*);
int MPI_Group_incl(MPI_Group, int count, const int* ranks, MPI_Group* part);
int MPI_Group_free(MPI_Group*);

int MPI_Isend(const void* data, int count, MPI_Datatype, int peer, int tag, MPI_Comm, MPI_Request*);
int MPI_Irecv(void* data, int count, MPI_Datatype, int peer, int tag, MPI_Comm, MPI_Request*);
int MPI_Iprobe(int peer, int tag, MPI_Comm, int* flag, MPI_Status*);
int MPI_Allreduce(const void* from, void* into, int count, MPI_Datatype, MPI_Handle op, MPI_Comm);
int MPI_Test(MPI_Request*, int* flag, MPI_Status*);
int MPI_Testsome(int count, MPI_Request*, int* done, int* indices, MPI_Status*);
int MPI_Get_count(const MPI_Status*, MPI_Datatype, int* count);
int MPI_Cancel(MPI_Request*);
int MPI_Request_free(MPI_Request*);
}
// NOLINTEND
