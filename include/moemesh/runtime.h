#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "moemesh/dtype.h"
#include "moemesh/export.h"

namespace moemesh {

// The set_* functions give the defaults, which a Context may override. The functions beside them
// say what holds for this thread's calls now.

/// The threads that an op uses, the caller's included. 0 means the cores that this process may use.
MOEMESH_API void set_num_threads(int count);
MOEMESH_API int num_threads();

/// When on, ops that have no executor run on the OpenMP runtime that the host has already loaded,
/// so that two sets of waiting threads do not compete for the cores. Returns whether that is now
/// so: without such a runtime, and after a fork, the library keeps to its own threads.
MOEMESH_API bool use_openmp_threads(bool enabled);

/// When on, no bit of a token's result depends on the rest of its batch.
MOEMESH_API void set_batch_invariant(bool enabled);
MOEMESH_API bool batch_invariant();

/// When on, activations stay float32 instead of being rounded to int8 for quantised weights, or
/// to bfloat16 for native bfloat16 products.
MOEMESH_API void set_exact_activations(bool enabled);
MOEMESH_API bool exact_activations();

/// The instruction set whose kernels serve a format.
struct KernelChoice {
  DType format;
  std::string isa;
};

/// The part of the machine that this process may use, within its affinity and its cgroup.
struct CpuTopology {
  int cores = 0;
  int hardware_threads = 0;
  int numa_nodes = 0;
  int64_t l2_bytes = 0;  ///< Of one core. A cache that the system does not tell of has 0.
  int64_t l3_bytes = 0;  ///< Of all the cores together.
};

struct CpuInfo {
  std::string isa;                     ///< The best instruction set in use, after MOEMESH_ISA.
  std::vector<std::string> supported;  ///< All that this CPU and operating system can run.
  std::vector<KernelChoice> kernels;
  CpuTopology topology;
};

MOEMESH_API CpuInfo cpu_info();

/// Limits of this machine, measured now on num_threads() threads with the instruction set in use.
struct Roofline {
  double bytes_per_second;
  double ops_per_second;  ///< Of the multiply-adds that the format's kernel uses; each counts 2.
};

/// Takes about 0.1 s. `x_dtype` matters because bfloat16 inputs may use native products.
MOEMESH_API Roofline measure_roofline(DType format, DType x_dtype = DType::Float32);

/// The bytes that the process can still take without swapping, within `ulimit` and every cgroup
/// that it is in. Cached files count as available.
MOEMESH_API int64_t available_memory();

MOEMESH_API const char* version();

}  // namespace moemesh
