#include <algorithm>

#include "core/check.h"
#include "core/formats.h"
#include "layer/forward.h"
#include "layer/place.h"
#include "moemesh/layer.h"

namespace moemesh {
namespace {

/// What placing relies on. The ops check the rest at each call.
void check_layer_spec(const LayerSpec& spec) {
  if (spec.router.ndim() != 2) {
    fail("MoeLayer: router must be [E, H]; got {}", describe(spec.router));
  }
  for (const ExpertWeights* ffn : {&spec.experts, &spec.shared}) {
    if (ffn == &spec.shared && !ffn->up.defined() && !ffn->down.defined()) continue;
    const int64_t experts = ffn == &spec.shared ? 1 : spec.num_experts();
    if (ffn->up.ndim() != 3 || ffn->up.size(0) != experts ||
        ffn->down.shape() != Shape{experts, ffn->up.size(2), ffn->up.size(1)} ||
        (ffn->gate.defined() && ffn->gate.shape() != ffn->up.shape())) {
      fail("MoeLayer: gate and up must be [{0}, I, H] and down [{0}, H, I]; got {1}, {2} and {3}",
           experts, describe(ffn->gate), describe(ffn->up), describe(ffn->down));
    }
  }
}

/// Reshapes without a trip through dispatch wherever that is possible.
Tensor with_shape(const Tensor& tensor, const Shape& shape) {
  if (tensor.shape() == shape) return tensor;
  return tensor.is_distributed() ? reshape(tensor, shape) : tensor.reshaped(shape);
}

/// [..., N] as [T, N]
Tensor as_rows(const Tensor& tensor) {
  const Shape leading(tensor.shape().begin(), tensor.shape().end() - 1);
  return with_shape(tensor, {checked_numel(leading), tensor.size(-1)});
}

/// [T, N] with the leading dims of `x` again, and on its device.
Tensor like_tokens(const Tensor& rows, const Tensor& x) {
  Shape shape = x.shape();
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
  return bytes;
}

struct MoeLayer::State {
  LayerSpec spec;
};

MoeLayer MoeLayer::load(const std::string& path, const LoadOptions& options) {
  return MoeLayer(describe_layer(Checkpoint::open(path), options.layer), options);
}

MoeLayer::MoeLayer(LayerSpec spec, const LoadOptions& options) {
  check_layer_spec(spec);
  state_ = std::make_shared<const State>(State{layer::place(std::move(spec), options)});
}

const LayerSpec& MoeLayer::spec() const { return state_->spec; }

Tensor MoeLayer::operator()(const Tensor& x) const {
  return like_tokens(layer::forward(spec(), token_rows(spec(), x)), x);
}

std::pair<Tensor, Tensor> MoeLayer::route(const Tensor& x) const {
  const auto [ids, weights] = layer::route(spec(), token_rows(spec(), x));
  return {like_tokens(ids, x), like_tokens(weights, x)};
}

Tensor MoeLayer::experts(const Tensor& x, const Tensor& ids, const Tensor& weights) const {
  const Tensor rows = token_rows(spec(), x);
  if (ids.ndim() != x.ndim() || weights.shape() != ids.shape() ||
      !std::equal(x.shape().begin(), x.shape().end() - 1, ids.shape().begin())) {
    fail("MoeLayer: ids and weights must be [..., K] with the leading dims of x {}; got {} and {}",
         shape_text(x.shape()), describe(ids), describe(weights));
  }
  return like_tokens(layer::routed_experts(spec(), rows, as_rows(ids), as_rows(weights)), x);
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
