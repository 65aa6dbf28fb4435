// All that the dispatch knows of an op. The generator writes one of these for each in the YAML.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "api/arguments.h"
#include "core/registry.h"
#include "meta/spec.h"
#include "spmd/signature.h"

namespace moemesh::api {

class DistCall;

using Outputs = SmallVector<Tensor, meta::kUsualOutputs>;

struct OpType {
  struct Input {
    std::string_view name;
    bool is_weight = false;
  };
  struct Output {
    std::string_view name;
    std::string_view as_out;        ///< What errors call the caller's tensor for it.
    int gradient_of = -1;           ///< The input whose placements it takes.
    std::vector<int> inplace = {};  ///< The inputs that it may be written over.
  };

  std::string_view name;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  bool is_backward = false;
  /// Of an op whose ids choose among experts: those, and a stack of weights.
  int ids = -1;
  int stack = -1;

  int number = -1;
  meta::Specs (*infer)(Arguments) = nullptr;
  spmd::Signature (*rule)(Arguments) = nullptr;  ///< Without one, all is replicated.
  Tensor (*view)(Arguments) = nullptr;           ///< An input seen as the output, if it can be.
  void (*dist_kernel)(const DistCall&, Arguments) = nullptr;
  void (*plan)(const KernelKey&, workers::Plan&, Arguments) = nullptr;
  bool (*has_kernel)(const KernelKey&) = nullptr;
  std::string (*decline)(const KernelKey&, Arguments) = nullptr;
  void (*launch)(const KernelKey&, Arguments) = nullptr;
};

/// By their numbers.
const std::vector<OpType>& op_types();

/// Fills in the functions of `type` from a generated struct, which names the op's arguments.
template <class Op>
OpType with_functions(int number, OpType type) {
  using Type = typename Op::Kernel;
  static constexpr auto kKernelFor = [](const KernelKey& key) -> const Kernel<Type>& {
    const Kernel<Type>* found = find_kernel<Type>(key);
    if (found == nullptr) fail_without_kernel(key);
    return *found;
  };
  type.number = number;
  type.infer = [](Arguments given) { return Op{ArgumentReader(given)}.infer(); };
  if constexpr (requires { &Op::rule; }) {
    type.rule = [](Arguments given) { return Op{ArgumentReader(given)}.rule(); };
  }
  if constexpr (requires { &Op::view; }) {
    type.view = [](Arguments given) { return Op{ArgumentReader(given)}.view(); };
  }
  if constexpr (requires { &Op::exchange; }) {
    type.dist_kernel = [](const DistCall& call, Arguments given) {
      Op{ArgumentReader(given)}.exchange(call);
    };
  }
  type.plan = [](const KernelKey& key, workers::Plan& plan, Arguments given) {
    Op{ArgumentReader(given)}.plan_by(kKernelFor(key).plan, plan);
  };
  type.has_kernel = [](const KernelKey& key) { return find_kernel<Type>(key) != nullptr; };
  type.decline = [](const KernelKey& key, Arguments given) {
    const auto decline = kKernelFor(key).decline;
    return decline != nullptr ? Op{ArgumentReader(given)}.decline_by(decline) : std::string();
  };
  type.launch = [](const KernelKey& key, Arguments given) {
    Op{ArgumentReader(given)}.launch(kKernelFor(key).run);
  };
  return type;
}

/// What a call with these inputs asks of a kernel on `backend`.
inline KernelKey kernel_key(Backend backend, std::span<const Tensor> inputs) {
  const auto is_packed = [](const Tensor& input) { return input.storage().is_packed(); };
  return {backend, std::ranges::any_of(inputs, is_packed) ? Layout::Packed : Layout::Strided,
          inputs[0].dtype()};
}

}  // namespace moemesh::api
