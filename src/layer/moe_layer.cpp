#include <algorithm>
#include <atomic>

#include "core/check.h"
#include "core/formats.h"
#include "dist/state.h"
#include "dist/step.h"
#include "layer/forward.h"
#include "layer/place.h"
#include "layer/plan_on_mesh.h"
#include "moemesh/layer.h"

namespace moemesh {
namespace {

/// Reshapes without a trip through dispatch wherever that is possible.
Tensor with_shape(const Tensor& tensor, const Dims& shape) {
  if (tensor.shape() == shape) return tensor;
  if (!tensor.is_distributed()) return tensor.reshaped(shape);
  if (tensor.numel() > 0) return reshape(tensor, shape);
  // To reshape, a size of 0 means the input's.
  const ProcessMesh mesh = DistTensor(tensor).mesh();
  return shard_tensor(Tensor::empty(shape, tensor.dtype()), mesh, Placements(mesh.ndim()));
}

/// [..., N] as [T, N]
Tensor as_rows(const Tensor& tensor) {
  const Dims leading(tensor.shape().begin(), tensor.shape().end() - 1);
  return with_shape(tensor, {checked_numel(leading), tensor.size(-1)});
}

/// [T, N] with the leading dims of `x` again, and on its device.
Tensor like_tokens(const Tensor& rows, const Tensor& x) {
  Dims shape = x.shape();
  shape.back() = rows.size(-1);
  return with_shape(rows.is_distributed() ? rows : rows.to(x.device()), shape);
}

Tensor token_rows(const LayerSpec& spec, const Tensor& x) {
  if (x.ndim() < 1 || x.size(-1) != spec.hidden_size() || !is_float(x.dtype())) {
    fail("MoeLayer: x must be float32, float16 or bfloat16 [..., {}]; got {}", spec.hidden_size(),
         describe(x));
  }
  return x.is_distributed() ? as_rows(x) : as_rows(x).to(spec.router.device());
}

/// token_rows(), for an x that comes with the ids of its tokens.
Tensor rows_with_ids(const LayerSpec& spec, const Tensor& x, const Tensor& token_ids) {
  if (x.is_distributed() || token_ids.is_distributed()) {
    fail("MoeLayer: a layer that routes by token id takes no DistTensor");
  }
  Tensor rows = token_rows(spec, x);
  if (token_ids.shape() != Dims(x.shape().begin(), x.shape().end() - 1) ||
      (token_ids.dtype() != DType::Int32 && token_ids.dtype() != DType::Int64)) {
    fail("MoeLayer: token_ids must be int32 or int64, with the leading dims of x {}; got {}",
         shape_text(x.shape()), describe(token_ids));
  }
  return rows;
}

/// Ranks must enter their collectives in one order, which a background thread cannot promise.
void require_one_rank(const LayerSpec& spec, const Tensor& x) {
  if (spec.experts.up.is_distributed() || x.is_distributed()) {
    fail("MoeLayer: a call on a mesh cannot be submitted; call the layer directly");
  }
}

}  // namespace

int64_t LayerSpec::nbytes() const {
  int64_t bytes = 0;
  for (const Tensor* matrix : layer::matrices_of(*this)) bytes += matrix->nbytes();
  for (const Tensor* bias : layer::biases_of(*this)) bytes += bias->nbytes();
  return bytes + token_experts.nbytes();
}

struct MoeLayer::State {
  LayerSpec spec;
  std::optional<layer::MeshPlan> mesh_plan;
  /// Of a layer without a mesh, once a DistTensor has come. It is 0 until then.
  mutable std::atomic<uint64_t> fingerprint{0};

  /// Returns work(spec), with the weights in the form that suits `rows`.
  template <class Work>
  [[nodiscard]] auto with_weights_for(const Tensor& rows, const Work& work) const {
    if (!rows.is_distributed()) return work(spec);
    if (mesh_plan) return work(mesh_plan->spec());
    const ProcessMesh& mesh = dist::state_of(rows).mesh;
    if (fingerprint == 0 && mesh.size() > 1) fingerprint = layer::fingerprint_weights(spec);
    return work(layer::with_copies(spec, mesh, fingerprint));
  }

  /// Returns work(). On a mesh that is one step, so that ranks leave it together after an error.
  template <class Work>
  [[nodiscard]] auto in_step(const Tensor& x, const Work& work) const {
    if (!mesh_plan && !x.is_distributed()) return work();
    const ProcessMesh& mesh = mesh_plan ? mesh_plan->mesh() : dist::state_of(x).mesh;
    return dist::in_step(mesh.ranks(), "MoeLayer", work);
  }

  /// `work` on the rows of `x`, with the result in the shape and the place of `x`.
  Tensor run(const Tensor& x, const Tensor& rows,
             const std::function<Tensor(const LayerSpec&, const Tensor&)>& work) const {
    const auto block = [&](const Tensor& placed) {
      return with_weights_for(placed,
                              [&](const LayerSpec& weights) { return work(weights, placed); });
    };
    const Tensor y = like_tokens(mesh_plan ? mesh_plan->run(rows, block) : block(rows), x);
    return x.is_distributed() ? layer::finished_like(y, x) : y;
  }
};

MoeLayer MoeLayer::load(const std::string& path, const LoadOptions& options) {
  LayerSpec spec;
  run_together(options.mesh, "MoeLayer.load",
               [&] { spec = describe_layer(Checkpoint::open(path), options.layer); });
  return MoeLayer(std::move(spec), options);
}

MoeLayer::MoeLayer(LayerSpec spec, const LoadOptions& options) {
  const auto made = std::make_shared<State>();
  State& state = *made;
  run_together(options.mesh, "MoeLayer", [&] {
    layer::check_layer_spec(spec);
    layer::check_plan(options.plan);
    if (options.mesh) {
      state.spec = state.mesh_plan.emplace(spec, *options.mesh, options.plan, options.machine)
                       .place_share(spec, options);
    } else {
      state.spec = layer::place(std::move(spec), options);
    }
  });
  state_ = made;
}

const LayerSpec& MoeLayer::spec() const { return state_->spec; }

std::vector<std::string> MoeLayer::plan() const {
  const std::optional<layer::MeshPlan>& on_mesh = state_->mesh_plan;
  return on_mesh ? layer::role_names(on_mesh->roles()) : std::vector<std::string>{};
}

Tensor MoeLayer::operator()(const Tensor& x) const {
  return state_->in_step(x, [&] {
    return state_->run(x, token_rows(spec(), x), [](const LayerSpec& own, const Tensor& rows) {
      return layer::forward(own, rows, layer::route(own, rows));
    });
  });
}

Tensor MoeLayer::operator()(const Tensor& x, const Tensor& token_ids) const {
  if (!spec().token_experts.defined() || !token_ids.defined()) return (*this)(x);
  return state_->in_step(x, [&] {
    const Tensor tokens = rows_with_ids(spec(), x, token_ids);
    const auto routing = layer::route_by_table(spec(), tokens, token_ids);
    return state_->run(x, tokens, [&](const LayerSpec& own, const Tensor& rows) {
      return layer::forward(own, rows, routing);
    });
  });
}

void MoeLayer::forward_out(const Tensor& out, const Tensor& x) const {
  if (state_->mesh_plan || x.is_distributed()) fail("MoeLayer: a call on a mesh takes no out");
  if (x.ndim() != 2 || !out.defined()) {
    fail("MoeLayer: x and out must be [T, H]; got {} and {}", describe(x), describe(out));
  }
  const Tensor rows = token_rows(spec(), x);
  layer::forward(spec(), rows, layer::route(spec(), rows), out);
}

std::pair<Tensor, Tensor> MoeLayer::route(const Tensor& x) const {
  return state_->in_step(x, [&] {
    const bool joins_mesh = state_->mesh_plan && !x.is_distributed();
    Tensor rows = token_rows(spec(), x);
    if (joins_mesh) rows = state_->mesh_plan->shard_tokens(rows);
    const auto [ids, weights] = state_->with_weights_for(
        rows, [&](const LayerSpec& own) { return layer::route(own, rows); });
    const auto returned = [&](const Tensor& result) {
      return like_tokens(joins_mesh ? DistTensor(result).full() : result, x);
    };
    return std::pair{returned(ids), returned(weights)};
  });
}

std::pair<Tensor, Tensor> MoeLayer::route(const Tensor& x, const Tensor& token_ids) const {
  if (!spec().token_experts.defined() || !token_ids.defined()) return route(x);
  const auto [ids, weights] =
      layer::route_by_table(spec(), rows_with_ids(spec(), x, token_ids), token_ids);
  return {like_tokens(ids, x), like_tokens(weights, x)};
}

Tensor MoeLayer::experts(const Tensor& x, const Tensor& ids, const Tensor& weights) const {
  return state_->in_step(x, [&] {
    const Tensor rows = token_rows(spec(), x);
    if (ids.ndim() != x.ndim() || weights.shape() != ids.shape() ||
        !std::equal(x.shape().begin(), x.shape().end() - 1, ids.shape().begin())) {
      fail(
          "MoeLayer: ids and weights must be [..., K] with the leading dims of x {}; got {} and {}",
          shape_text(x.shape()), describe(ids), describe(weights));
    }
    return state_->run(x, rows, [&](const LayerSpec& own, const Tensor& placed) {
      return layer::routed_experts(own, placed, as_rows(ids), as_rows(weights));
    });
  });
}

Pending MoeLayer::submit(const Tensor& x) const {
  require_one_rank(spec(), x);
  return moemesh::submit([self = *this, x] { return self(x); });
}

Pending MoeLayer::submit_experts(const Tensor& x, const Tensor& ids, const Tensor& weights) const {
  require_one_rank(spec(), x);
  return moemesh::submit([self = *this, x, ids, weights] { return self.experts(x, ids, weights); });
}

}  // namespace moemesh
