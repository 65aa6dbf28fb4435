// The emulator's instruction set. The Ascend C templates in include/ erase their types and call
// these functions, which act on the calling thread's core and throw Fault when a rule is broken.
#pragma once

#include <cstddef>
#include <cstdint>

#include "host/numbers.h"
#include "kernel_tiling/kernel_tiling.h"

namespace ascend_sim {

using moe_ascend::Type;

// The line of kernel source that an instruction comes from.
struct Site {
  const char* file = "";
  int line = 0;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

enum class Pipe : uint8_t { kScalar, kVector, kLoad, kStore, kFixpipe, kAll };
enum class TaskType : uint8_t { kVectorOnly, kCubeOnly, kMixed };

struct Event {
  Pipe from;
  Pipe to;
};

// A place in a UB buffer. The lease tells a queue buffer's present use from its earlier ones.
struct Local {
  int buffer = -1;
  uint32_t lease = 0;
  uint64_t offset = 0;
  Type type = Type::kUint8;
};

// A place in one of the launch's tensors or in its workspace.
struct Global {
  int region = -1;
  uint64_t offset = 0;
};

// --- The launch, as a kernel sees it (launch.cpp)

// True when the entry was called only to learn its task type, and must return at once.
bool announce_task_type(TaskType type);
void read_tiling(void* target, const uint8_t* source, size_t bytes, Site site);
bool on_cube_core();
int64_t core_index();
int64_t sub_core_index();
int64_t block_dim();
uint8_t* user_workspace(uint8_t* workspace);
void set_ieee_overflow(bool enabled);

// --- Synchronisation (sync.cpp)

int free_event_id(Event event, Site site);
void set_flag(Event event, int id, Site site);
void wait_flag(Event event, int id, Site site);
void pipe_barrier(Pipe pipe, Site site);
void cross_core_set(int mode, Pipe pipe, int id, Site site);
void cross_core_wait(int id, Site site);
void sync_all(bool vector_only, Site site);

// --- Buffers and queues (buffers.cpp)

void open_pipe(Site site);
void close_pipe() noexcept;
void reset_pipe(Site site);
int make_buffer(uint32_t bytes, Site site);
int make_queue(Event filled, int depth, int buffers, uint32_t bytes, Site site);
Local get_buffer(int buffer, Type type, Site site);
Local alloc_tensor(int queue, Type type, Site site);
void enqueue(int queue, const Local& tensor, Site site);
Local dequeue(int queue, Type type, Site site);
void free_tensor(int queue, const Local& tensor, Site site);

// --- Moving data (transfers.cpp)

struct Transfer {
  uint32_t blocks;
  uint32_t block_bytes;
  uint32_t global_gap;  // bytes
  uint32_t local_gap;   // units of 32 bytes
};

Global locate(const void* address);
void copy_in(const Local& target, Global source, const Transfer& transfer, Site site);
void copy_out(Global target, const Local& source, const Transfer& transfer, Site site);
void read_scalar(void* value, const Local& source, Site site);
void write_scalar(const Local& target, const void* value, Site site);
void read_scalar(void* value, Global source, size_t bytes, Site site);
void invalidate_scalar_cache(Site site);

// --- The vector unit (vector.cpp, reorder.cpp)

// Strides are in blocks of 32 bytes.
struct Operand {
  Local at;
  uint32_t block_stride = 1;
  uint32_t repeat_stride = 8;
};

// `lanes` dense elements when `counted`; otherwise the first `lanes` of each repeat.
struct Extent {
  bool counted;
  int64_t lanes;
  int64_t repeats;
};

enum class Op : uint8_t {
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kExp,
  kSqrt,
  kAbs,
  kAnd,
  kOr,
  kShiftLeft,
  kShiftRight
};

void unary(Op op, const Operand& target, const Operand& a, Extent extent, Site site);
void binary(Op op, const Operand& target, const Operand& a, const Operand& b, Extent extent,
            Site site);
void with_scalar(Op op, const Operand& target, const Operand& a, uint32_t scalar, Extent extent,
                 Site site);
void axpy(const Local& target, const Local& source, uint32_t scalar, int64_t count, Site site);
void multiply_add(const Operand& sums, const Operand& a, const Operand& b, Extent extent,
                  Site site);
void duplicate(const Local& target, uint32_t bits, int64_t count, Site site);
void create_index(const Local& target, int32_t first, int64_t count, Site site);
void cast(const Local& target, const Local& source, bool rounds, int64_t count, Site site);
void cast_nibbles(const Local& target, const Local& source, bool rounds, int64_t count, Site site);
void compare_equal(const Local& bits, const Local& a, const Local& b, int64_t count, Site site);
void select(const Local& target, const Local& bits, const Local& a, uint32_t otherwise,
            int64_t count, Site site);
void reduce_repeats(Op op, const Local& target, int64_t target_stride, const Operand& source,
                    Extent extent, Site site);
void add_up_blocks(const Local& target, int64_t target_stride, const Operand& source, Extent extent,
                   Site site);
void broadcast(const Operand& target, const Local& source, int64_t repeats, Site site);
uint64_t gather_alternate(const Local& target, const Operand& source, int pattern, Extent extent,
                          Site site);
void gather(const Local& target, const Local& source, const Local& offsets, uint32_t base,
            int64_t count, Site site);
void sort32(const Local& target, const Local& keys, const Local& ids, int64_t repeats, Site site);
void merge_sorted(const Local& target, const Local (&lists)[4], const uint16_t (&lengths)[4],
                  int valid, Site site);

// --- The Cube (cube.cpp)

struct Matmul {
  Type type;
  bool may_transpose;
  bool b_is_fractal;
  bool ready = false;
  TCubeTiling tiling{};
  int64_t org_n = 0, org_ka = 0, org_kb = 0, org_kc = 0;
  int64_t m = 0, n = 0, k = 0;
  Global a{}, b{};
  bool transpose_a = false, transpose_b = false;
};

void init_matmul(Matmul& matmul, const TCubeTiling& tiling, Site site);
void run_matmul(const Matmul& matmul, Global result, bool atomic, Site site);
void end_matmul(const Matmul& matmul, Site site);

}  // namespace ascend_sim
