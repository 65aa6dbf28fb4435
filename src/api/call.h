#pragma once

#include <forward_list>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/registry.h"
#include "core/tracing.h"
#include "meta/spec.h"
#include "moemesh/error.h"

namespace moemesh::api {

/// One call of an op on its way to a kernel. The generated functions take its steps in order:
/// select, allocate, prepare, finish.
///
/// The kernel runs on the first device other than the CPU that holds an input, and the results go
/// to the device of the first input.
class Call {
 public:
  Call(std::string_view op, std::initializer_list<const Tensor*> inputs);

  [[nodiscard]] std::string_view op() const { return op_; }
  [[nodiscard]] bool is_distributed() const { return distributed_; }
  /// Where the kernel runs, once select() has chosen.
  [[nodiscard]] Device device() const { return device_; }

  /// Selects by `dtype` instead of the first input's.
  void select_by(DType dtype) { key_.dtype = dtype; }

  /// The device's kernel if it has one, else the CPU's.
  template <class Type>
  const Kernel<Type>& look_up() {
    const Kernel<Type>* kernel = find_kernel<Type>(key_);
    if (device_ != Device{}) {
      if (std::string reason = obstacle(kernel != nullptr); !reason.empty()) {
        fall_back(std::move(reason));
        kernel = find_kernel<Type>(key_);
      }
    }
    if (kernel == nullptr) fail_without_kernel();
    return *kernel;
  }

  /// What look_up() found if it accepts the arguments, else the CPU's kernel.
  template <class Type, class... Args>
  typename Type::Run unless_declined(const Kernel<Type>& kernel, const Args&... args) {
    if (device_ == Device{} || kernel.decline == nullptr) return kernel.run;
    std::string reason = kernel.decline(args...);
    if (reason.empty()) return kernel.run;
    fall_back(std::move(reason));
    return look_up<Type>().run;
  }

  template <class Type, class... Args>
  typename Type::Run select(const Args&... args) {
    return unless_declined(look_up<Type>(), args...);
  }

  /// Contiguous outputs on the kernel's device.
  [[nodiscard]] std::vector<Tensor> allocate(const meta::Specs& specs) const;

  /// The input on the kernel's device. A copy lives as long as the call.
  const Tensor& prepare(const Tensor& input);
  static const std::vector<int64_t>& prepare(const std::vector<int64_t>& values) { return values; }
  template <class Options>
  requires requires(Options& options) { tensor_fields(options); }
  Options prepare(Options options) {
    for (Tensor* field : tensor_fields(options)) *field = prepare(*field);
    return options;
  }

  /// Moves the outputs to the first input's device, and records the call in the trace.
  void finish(std::vector<Tensor>& outputs);

 private:
  /// Why the device cannot serve this call whatever its options are, or nothing.
  [[nodiscard]] std::string obstacle(bool has_kernel) const;
  void fall_back(std::string reason);
  [[noreturn]] void fail_without_kernel() const;

  std::string_view op_;
  tracing::Scope trace_;
  KernelKey key_;
  Device device_;
  Device result_device_;
  bool distributed_ = false;
  bool has_separate_scales_ = false;
  std::forward_list<Tensor> moved_inputs_;
};

/// A background call takes no DistTensor: its collectives would race with the caller's own.
void require_local(std::string_view op, std::initializer_list<const Tensor*> inputs);

/// Throws `error` again, with the op's name in front unless it is there already.
[[noreturn]] void rethrow_naming(std::string_view op, const InvalidArgument& error);

}  // namespace moemesh::api
