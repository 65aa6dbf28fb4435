#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/kernel_types.h"
#include "moemesh/tensor.h"

namespace moemesh {

/// What a call asks of a kernel.
struct KernelKey {
  Backend backend;
  Layout layout;  ///< Packed if any input is.
  DType dtype;    ///< Of the first input.
};

/// "float16 on ascend-sim, with packed weights"
std::string describe(const KernelKey& key);

[[noreturn]] void fail_without_kernel(const KernelKey& key);

/// One implementation of `Type`, which is a struct of core/kernel_types.h.
template <class Type>
struct Kernel {
  Backend backend = Backend::Cpu;
  std::vector<Layout> layouts = {};  ///< None means all.
  std::vector<DType> dtypes = {};    ///< None means all.

  /// The CPU's. It takes the op's checked arguments and then its outputs, which overlap no input.
  /// All may have any strides, and none has its data yet. A float output may be float32 whatever
  /// the inputs are. A gradient that nobody needs is no tensor.
  typename Type::Plan plan = nullptr;

  /// A device's, which runs whole on the calling thread. Its inputs may be lists, and its outputs
  /// are contiguous and aligned.
  typename Type::Run run = nullptr;

  /// Sees the arguments before they move to the device. A reason sends the call to the CPU; an
  /// empty string accepts it.
  typename Type::Decline decline = nullptr;

  [[nodiscard]] bool matches(const KernelKey& key) const {
    const auto allows = [](const auto& choices, auto wanted) {
      return choices.empty() || std::find(choices.begin(), choices.end(), wanted) != choices.end();
    };
    return backend == key.backend && allows(layouts, key.layout) && allows(dtypes, key.dtype);
  }
};

/// Filled before main() and only read after it, so it needs no lock.
template <class Type>
std::vector<Kernel<Type>>& registered_kernels() {
  static auto& kernels = *new std::vector<Kernel<Type>>();  // Outlives calls made during exit.
  return kernels;
}

template <class Type>
const Kernel<Type>* find_kernel(const KernelKey& key) {
  for (const Kernel<Type>& kernel : registered_kernels<Type>()) {
    if (kernel.matches(key)) return &kernel;
  }
  return nullptr;
}

/// Define one at namespace scope, beside the kernel:
///   const RegisterKernel<kernel::Silu> kSilu({.plan = plan_silu});
template <class Type>
struct RegisterKernel {
  explicit RegisterKernel(Kernel<Type> kernel) {
    registered_kernels<Type>().push_back(std::move(kernel));
  }
};

}  // namespace moemesh
