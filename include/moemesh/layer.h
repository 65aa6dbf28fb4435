#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "moemesh/checkpoint.h"
#include "moemesh/export.h"
#include "moemesh/layer_spec.h"
#include "moemesh/machine.h"
#include "moemesh/mesh.h"
#include "moemesh/ops.h"
#include "moemesh/pending.h"
#include "moemesh/tensor.h"
#include "moemesh/weights.h"

namespace moemesh {

struct LoadOptions {
  /// The model's own layer number.
  int layer = 0;
  /// Copy the weights into the CPU's fastest layout, instead of reading them in place.
  bool pack = true;
  Device device = {};
  /// Called on the caller's thread every few megabytes. It may throw to stop the load.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> progress = {};
  /// Shares the experts out among these ranks, which must all load the layer.
  std::optional<ProcessMesh> mesh = {};
  /// "auto", "ep" (every rank sees all tokens), "ep-a2a" or "tp". Mesh dims that are named ep, tp
  /// or dp keep that role.
  std::string plan = "auto";
  /// What `pack` makes. None is affordable_layout() for the whole model, but Packed on a mesh,
  /// whose ranks could disagree.
  std::optional<Layout> layout = Layout::Packed;
  /// What the plan "auto" assumes. It must be the same on all ranks.
  Machine machine = {};
};

/// A model's whole MoE block. Copies share the weights, and any number of threads may call it.
class MOEMESH_API MoeLayer {
 public:
  /// `path` is whatever Checkpoint::open takes.
  static MoeLayer load(const std::string& path, const LoadOptions& options = {});

  /// A layer from any tensors. `options.layer` is not used.
  explicit MoeLayer(LayerSpec spec, const LoadOptions& options = {});

  /// x is [..., H], and so is the result. Includes the shared expert. On a mesh, a plain x is the
  /// whole batch and the same on every rank; a DistTensor gives one in the same placements.
  Tensor operator()(const Tensor& x) const;

  /// For a layer with token_experts, which needs the ids [...] of the tokens. Others ignore them.
  Tensor operator()(const Tensor& x, const Tensor& token_ids) const;

  /// The same into `out`, as the ops' _out functions do it. x is [T, H], and there is no mesh.
  void forward_out(const Tensor& out, const Tensor& x) const;

  /// Each token's ids and weights, [..., K]. On a mesh all ranks call it, and get the same.
  [[nodiscard]] std::pair<Tensor, Tensor> route(const Tensor& x) const;
  [[nodiscard]] std::pair<Tensor, Tensor> route(const Tensor& x, const Tensor& token_ids) const;

  /// The routed experts alone, with ids and weights [..., K] from the caller.
  [[nodiscard]] Tensor experts(const Tensor& x, const Tensor& ids, const Tensor& weights) const;

  /// operator() and experts() in the background, for a host that has other work in the meantime.
  [[nodiscard]] Pending submit(const Tensor& x) const;
  [[nodiscard]] Pending submit_experts(const Tensor& x, const Tensor& ids,
                                       const Tensor& weights) const;

  /// The tensors as the layer holds them: packed, or on its device.
  [[nodiscard]] const LayerSpec& spec() const;

  /// What each dim of the layer's mesh does: "ep", "ep-a2a", "tp" or "dp". Empty without a mesh.
  [[nodiscard]] std::vector<std::string> plan() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace moemesh
