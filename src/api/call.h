#pragma once

#include <forward_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/context.h"
#include "core/registry.h"
#include "core/scratch.h"
#include "core/tracing.h"
#include "meta/spec.h"
#include "moemesh/error.h"

namespace moemesh::api {

using Outputs = SmallVector<Tensor, meta::kUsualOutputs>;

/// Where the caller wants a result. No tensor leaves it to the library.
struct Out {
  std::string_view name;
  const Tensor* tensor;
};

/// One call of an op on its way to a kernel. The generated functions take its steps in order:
/// select, allocate, prepare, finish.
///
/// The kernel runs on the first device other than the CPU that holds an input, and the results go
/// to the device of the first input.
class Call {
 public:
  /// `inputs` and `outs` must outlive the call.
  Call(std::string_view op, std::span<const Tensor* const> inputs, std::span<const Out> outs);

  [[nodiscard]] std::string_view op() const { return op_; }
  [[nodiscard]] bool is_distributed() const { return distributed_ != nullptr; }
  [[nodiscard]] const Tensor& first_distributed() const { return *distributed_; }
  void require_no_out() const;
  /// Where the kernel runs, once select() has chosen.
  [[nodiscard]] Device device() const { return device_; }

  /// Has the trace count the tokens that `ids` send to each expert of `stack`.
  void trace_experts(const Tensor& ids, const Tensor& stack) {
    ids_ = &ids;
    stack_ = &stack;
  }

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
    if (kernel == nullptr) fail_without_kernel(key_);
    strided_outputs_ = kernel->strided_outputs;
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

  /// What the kernel writes: the caller's own tensors where it can, else others on its device.
  [[nodiscard]] Outputs allocate(const meta::Specs& specs);

  /// The input on the kernel's device. A copy lives as long as the call.
  const Tensor& prepare(const Tensor& input);
  static const std::vector<int64_t>& prepare(const std::vector<int64_t>& values) { return values; }
  template <class Options>
  requires requires(Options& options) { tensor_fields(options); }
  const Options& prepare(const Options& options) {
    if (all_on_cpu_) return options;
    const auto moved = std::make_shared<Options>(options);
    for (Tensor* field : tensor_fields(*moved)) *field = prepare(*field);
    moved_options_.push_front(moved);
    return *moved;
  }

  /// Brings the outputs to where the caller gets them, and records the call in the trace.
  void finish(Outputs& outputs);

 private:
  struct Staging : Resource {
    Scratch scratch;
  };
  /// The context's memory for results that the kernel cannot write in their place.
  struct Stage {
    Stage()
        : lease(current_settings().workspace->results, std::in_place_type<Staging>),
          frame(lease.as<Staging>().scratch) {}
    ~Stage() {
      frame.reset();
      lease.as<Staging>().scratch.trim();
    }

    Lease lease;
    std::optional<Scratch::Frame> frame;
  };

  /// Why the device cannot serve this call whatever its options are, or nothing.
  [[nodiscard]] std::string obstacle(bool has_kernel) const;
  void fall_back(std::string reason);
  void check_out(size_t index, const meta::Spec& spec) const;
  [[nodiscard]] bool kernel_can_write(const Tensor& out) const;

  std::string_view op_;
  std::span<const Tensor* const> inputs_;
  std::span<const Out> outs_;
  tracing::Scope trace_;
  KernelKey key_;
  Device device_;
  Device result_device_;
  const Tensor* distributed_ = nullptr;
  const Tensor* ids_ = nullptr;
  const Tensor* stack_ = nullptr;
  bool all_on_cpu_ = true;
  bool has_separate_scales_ = false;
  bool strided_outputs_ = false;
  std::forward_list<Tensor> moved_inputs_;
  std::forward_list<std::shared_ptr<const void>> moved_options_;
  std::optional<Stage> stage_;
};

/// A background call takes no DistTensor: its collectives would race with the caller's own.
void require_local(std::string_view op, std::initializer_list<const Tensor*> inputs);

/// Throws the current exception again. A wrong argument or a failed allocation gets the op's name.
[[noreturn]] void rethrow_naming(std::string_view op);

}  // namespace moemesh::api
