#pragma once

#include <forward_list>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "api/call.h"
#include "dist/collective.h"
#include "dist/state.h"
#include "dist/step.h"
#include "spmd/signature.h"

namespace moemesh::api {

template <class... Attributes>
dist::Key attribute_key(const Attributes&... attributes) {
  dist::Key key;
  (static_cast<void>(key << attributes), ...);
  return key;
}

/// Returns work(), which is `call` on DistTensors, as one step of their mesh.
template <class Work>
auto in_step(const Call& call, const Work& work) {
  return dist::in_step(dist::state_of(call.first_distributed()).mesh.ranks(), call.op(), [&] {
    call.require_no_out();
    return work();
  });
}

/// One call of an op on DistTensors. The generated functions take its steps in order. Inputs are
/// numbered as the op lists its tensors, those inside option structs included.
class DistCall {
 public:
  struct Input {
    std::string_view name;
    const Tensor* tensor;
  };

  DistCall(Call& call, std::initializer_list<Input> inputs, dist::Key attributes);

  /// `rule` runs only for a call unlike any before it. Without a signature, all is replicated.
  void infer_sharding(const meta::Specs& global,
                      const std::function<std::optional<spmd::Signature>()>& rule);
  void create_outputs();
  /// `global` must outlive the call.
  void set_global_shapes(const meta::Specs& global);
  [[nodiscard]] bool is_on_mesh() const { return coordinate_.has_value(); }
  template <class Type>
  const Kernel<Type>& select_kernel() {
    call_.select_by(spmd::local_dtype(inputs_[0].tensor->dtype(), layouts().inputs[0]));
    return call_.look_up<Type>();
  }
  void reshard_inputs();
  void prepare_data();
  void allocate_local_outputs();
  /// Where the op chooses, ranks that did the same work take the first one's outputs.
  void settle_choices();
  void reshard_gradient(size_t output, std::string_view name, size_t input);
  Outputs finish();

  /// This rank's pieces, as the last step left them.
  [[nodiscard]] const Tensor& input(size_t index) const { return *pieces_[index]; }
  template <class Options>
  [[nodiscard]] Options inputs(size_t first, Options options) const {
    for (Tensor* field : tensor_fields(options)) *field = input(first++);
    return options;
  }
  [[nodiscard]] const Tensor& output(size_t index) const { return outputs_[index].local; }

  // For dist_kernels.
  [[nodiscard]] const ProcessMesh& mesh() const { return mesh_; }
  [[nodiscard]] const Shape& coordinate() const;
  [[nodiscard]] const spmd::Layouts& layouts() const { return plan_->layouts; }
  [[nodiscard]] Device device() const { return call_.device(); }
  [[nodiscard]] dist::Purpose purpose() const;
  /// The indices along `dim` of the input called `name` that the rank at `coordinate` has.
  [[nodiscard]] spmd::Range range_of(std::string_view name, int dim, const Shape& coordinate) const;
  [[nodiscard]] const Tensor& whole(std::string_view name) const;

 private:
  struct Plan {
    spmd::Layouts layouts;
    bool has_rule;
  };

  void settle_plain_inputs();
  [[nodiscard]] size_t index_of(std::string_view name) const;
  /// As the op sees them, which for a value that has been reduced is not Partial.
  [[nodiscard]] Placements placements_of(size_t input) const;

  Call& call_;
  std::vector<Input> inputs_;
  std::vector<Tensor> plain_inputs_;  // as the ranks have settled them
  const dist::State& lead_;           // of the first DistTensor
  const ProcessMesh& mesh_;
  const std::optional<Shape>& coordinate_;
  dist::Key key_;  // all that the plan depends on
  dist::Lineage lineage_;
  std::shared_ptr<const Plan> plan_;
  std::vector<const Tensor*> pieces_;
  std::forward_list<Tensor> new_pieces_;  // those that the inputs did not bring
  std::vector<dist::State> outputs_;
  std::span<const meta::Spec> global_;
};

}  // namespace moemesh::api
