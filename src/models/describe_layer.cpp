// Turns a layer's tensors, in whichever layout the files have, into views of one form.
#include "models/describe_layer.h"

#include <algorithm>

#include "core/formats.h"
#include "io/messages.h"
#include "models/layer_options.h"
#include "models/layer_tensors.h"

namespace moemesh {
namespace io {
namespace {

/// "0, 2-5"
std::string ranges_text(const std::vector<int>& numbers) {
  std::string text;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    if (text.size() > 500) return text + ", ...";
    while (last + 1 < numbers.size() && numbers[last + 1] - 1 == numbers[last]) ++last;
    append_item(text, first == last ? std::to_string(numbers[first])
                                    : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return text;
}

[[noreturn]] void fail_for_layer(const ModelFiles& model, int layer) {
  const std::vector<int> all = LayerTensors::all_layers(model);
  const std::vector<int> moe = io::moe_layers(model);
  const std::string others =
      moe.empty() ? "the model has no MoE layers" : "the MoE layers are " + ranges_text(moe);
  if (std::ranges::binary_search(all, layer)) {
    fail_in(model.path, "layer {} is dense; {}", layer, others);
  }
  fail_in(model.path, "layer {} is out of range; {}", layer, others);
}

/// Ignoring a tensor that stands beside a weight would make results wrong.
void refuse(const NamedTensor& companion) {
  if (!companion.defined()) return;
  fail_in(companion.path, "tensor {} is not supported in this model family", quote(companion.name));
}

void require_floats(const NamedTensor& found) {
  if (is_float(found.tensor.dtype())) return;
  fail_in(found.path, "tensor {} must be floats; got {}", quote(found.name),
          describe(found.tensor));
}

struct StoredFfn {
  ExpertWeights weights;
  Tensor gate_scale, up_scale, down_scale;
};

class LayerReader {
 public:
  LayerReader(const ModelFiles& model, const Family& family, const LayerTensors& tensors)
      : model_(model),
        family_(family),
        tensors_(tensors),
        names_(tensors.names()),
        config_(model.text_config()) {}

  LayerSpec read() {
    read_router();
    read_layer_options(model_, family_, names_.keys, spec_);
    read_routing_biases();
    read_latent_projections();
    read_experts();
    if (family_.open_ai_experts) read_expert_biases();
    read_shared_expert();
    return spec_;
  }

 private:
  [[nodiscard]] int64_t configured(const Spellings& keys) const {
    const int64_t size = config_.count(keys).value_or(0);
    return size > 0 ? size : -1;
  }

  [[nodiscard]] NamedTensor matrices(const Spellings& spellings, int64_t experts = 1) const {
    NamedTensor weight = tensors_.get(spellings, experts);
    if (!family_.open_ai_experts) refuse(tensors_.companion(weight, "bias"));
    return weight;
  }

  [[nodiscard]] NamedTensor unscaled_matrix(const Spellings& spellings) const {
    NamedTensor weight = matrices(spellings);
    if (model_.is_gguf) refuse(tensors_.companion(weight, "scale"));
    return weight;
  }

  /// GGUF's factor for each expert, which may accompany any format.
  [[nodiscard]] Tensor scale_of(const NamedTensor& weight, int64_t experts) const {
    const NamedTensor scale = model_.is_gguf ? tensors_.companion(weight, "scale") : NamedTensor();
    if (!scale.defined()) return {};
    if (weight.tensor.is_list()) refuse(scale);
    require_floats(scale);
    scale.require_shape({std::max<int64_t>(experts, 1)}, quote(weight.name));
    return scale.tensor;
  }

  [[nodiscard]] Tensor bias(const Spellings& spellings, const Shape& shape) const {
    NamedTensor found = tensors_.get(spellings);
    require_floats(found);
    // ERNIE stores its selection bias as one row.
    if (shape.size() == 1 && found.tensor.shape() == Shape{1, shape[0]}) {
      return found.tensor.select(0, 0);
    }
    found.require_shape(shape, "the weights");
    return found.tensor;
  }

  void read_router() {
    const NamedTensor router = unscaled_matrix(names_.router);
    router.require_shape({configured(names_.keys.num_experts), configured(names_.keys.hidden_size)},
                         "the config's expert count and hidden size");
    spec_.router = router.tensor;
  }

  void read_routing_biases() {
    const Shape shape = {spec_.num_experts()};
    if (family_.open_ai_experts) spec_.routing.logit_bias = bias(names_.logit_bias, shape);
    if (family_.select_bias == Presence::Required ||
        config_.flag({"use_expert_bias"}).value_or(tensors_.has(names_.select_bias))) {
      spec_.routing.select_bias = bias(names_.select_bias, shape);
    }
  }

  void read_latent_projections() {
    const int64_t latent = configured({"moe_latent_size"});
    if (latent < 0 && !tensors_.has(names_.latent_in) && !tensors_.has(names_.latent_out)) return;
    const NamedTensor in = unscaled_matrix(names_.latent_in);
    const NamedTensor out = unscaled_matrix(names_.latent_out);
    in.require_shape({latent, spec_.hidden_size()}, "the config");
    out.require_shape({spec_.hidden_size(), in.tensor.size(0)}, quote(in.name));
    spec_.latent_in = in.tensor;
    spec_.latent_out = out.tensor;
  }

  /// Splits along dim 1, which holds both gate and up.
  [[nodiscard]] std::pair<Tensor, Tensor> halves(const Tensor& fused) const {
    const int64_t rows = fused.size(1);
    if (family_.open_ai_experts && !model_.is_gguf) {
      return {fused.slice(1, 0, rows, 2), fused.slice(1, 1, rows, 2)};
    }
    return {fused.slice(1, 0, rows / 2), fused.slice(1, rows / 2, rows)};
  }

  /// `experts` is 0 for the shared expert, whose matrices have no dim for it in the files.
  [[nodiscard]] StoredFfn read_ffn(const FfnNames& names, int64_t experts, int64_t hidden,
                                   int64_t width) const {
    const auto shape = [&](int64_t rows, int64_t cols) {
      return experts == 0 ? Shape{rows, cols} : Shape{experts, rows, cols};
    };
    const auto stacked = [&](const NamedTensor& weight) {
      return experts == 0 ? weight.tensor.unsqueeze(0) : weight.tensor;
    };
    const bool fused = family_.gated && tensors_.has(names.gate_up);
    const NamedTensor up = matrices(fused ? names.gate_up : names.up, experts);
    const NamedTensor down = matrices(names.down, experts);
    up.require_shape(shape(-1, -1), "the router");
    down.require_shape(shape(-1, -1), "the router");

    // Some families store [in, out]. Either matrix alone may be square, but never both.
    const bool transposed = fused && up.tensor.size(-2) == hidden &&
                            down.tensor.size(-1) == hidden &&
                            up.tensor.size(-1) == 2 * down.tensor.size(-2);
    const auto stored = [&](int64_t rows, int64_t cols) {
      return transposed ? shape(cols, rows) : shape(rows, cols);
    };
    const auto upright = [&](const NamedTensor& weight) {
      return transposed ? stacked(weight).swap_dims(1, 2) : stacked(weight);
    };
    down.require_shape(stored(hidden, width), "the config's hidden size and expert width");
    width = down.tensor.size(transposed ? -2 : -1);
    up.require_shape(stored(fused ? 2 * width : width, hidden), quote(down.name));

    StoredFfn ffn;
    ExpertWeights& weights = ffn.weights;
    ffn.up_scale = scale_of(up, experts);
    ffn.down_scale = scale_of(down, experts);
    weights.down = about_tensor(down.path, down.name, [&] { return upright(down); });
    weights.up = about_tensor(up.path, up.name, [&] { return upright(up); });
    if (fused) {
      std::tie(weights.gate, weights.up) =
          about_tensor(up.path, up.name, [&] { return halves(weights.up); });
      ffn.gate_scale = ffn.up_scale;
    } else if (family_.gated) {
      const NamedTensor gate = matrices(names.gate, experts);
      gate.require_shape(shape(width, hidden), quote(down.name));
      weights.gate = stacked(gate);
      ffn.gate_scale = scale_of(gate, experts);
    }
    return ffn;
  }

  void read_experts() {
    const int64_t hidden =
        spec_.latent_in.defined() ? spec_.latent_in.size(0) : spec_.hidden_size();
    const int64_t width = configured(names_.keys.expert_width);
    const StoredFfn ffn = read_ffn(names_.experts, spec_.num_experts(), hidden, width);
    spec_.experts = ffn.weights;
    spec_.expert_options.gate_scale = ffn.gate_scale;
    spec_.expert_options.up_scale = ffn.up_scale;
    spec_.expert_options.down_scale = ffn.down_scale;
  }

  void read_expert_biases() {
    const FfnNames& names = names_.expert_biases;
    ExpertOptions& options = spec_.expert_options;
    const int64_t experts = spec_.num_experts();
    const int64_t width = spec_.expert_width();
    if (names.gate.empty() || tensors_.has(names.gate_up)) {
      std::tie(options.gate_bias, options.up_bias) =
          halves(bias(names.gate_up, {experts, 2 * width}));
    } else {
      options.gate_bias = bias(names.gate, {experts, width});
      options.up_bias = bias(names.up, {experts, width});
    }
    options.down_bias = bias(names.down, {experts, spec_.experts.down.size(1)});
  }

  void read_shared_expert() {
    const FfnNames& names = names_.shared;
    const auto setting = config_.count(names_.keys.shared_expert);
    const NamedTensor down = tensors_.find(names.down);
    // A shared expert of width 0 is saved as empty tensors.
    if (down.defined() && down.tensor.numel() == 0 && setting.value_or(0) == 0) return;
    if (family_.shared_expert != Presence::Required && setting.value_or(0) == 0 &&
        !down.defined() && !tensors_.has(names.up) && !tensors_.has(names.gate_up)) {
      return;
    }
    const StoredFfn ffn = read_ffn(names, 0, spec_.hidden_size(), -1);
    spec_.shared = ffn.weights;
    spec_.shared_gate_scale = ffn.gate_scale;
    spec_.shared_up_scale = ffn.up_scale;
    spec_.shared_down_scale = ffn.down_scale;
    if (!family_.shared_router) return;
    NamedTensor router = unscaled_matrix(names_.shared_router);
    // GGUF drops the dim of size 1.
    if (router.tensor.ndim() == 1) router.tensor = router.tensor.unsqueeze(0);
    router.require_shape({1, spec_.hidden_size()}, "the router");
    spec_.shared_router = router.tensor;
  }

  const ModelFiles& model_;
  const Family& family_;
  const LayerTensors& tensors_;
  const LayerNames& names_;
  Config config_;
  LayerSpec spec_;
};

}  // namespace

std::vector<int> moe_layers(const ModelFiles& model) {
  family_of(model);
  std::vector<int> layers = LayerTensors::all_layers(model);
  std::erase_if(layers, [&](int layer) { return !LayerTensors(model, layer).is_moe(); });
  return layers;
}

LayerSpec describe_layer(const ModelFiles& model, int layer) {
  const Family& family = family_of(model);
  const LayerTensors tensors(model, layer);
  if (!tensors.is_moe()) fail_for_layer(model, layer);
  LayerSpec spec = LayerReader(model, family, tensors).read();
  spec.family = family.name;
  spec.layer = layer;
  for (const TensorInfo& info : model.tensors) spec.model_bytes += info.bytes;
  return spec;
}

}  // namespace io

std::vector<int> moe_layers(const Checkpoint& checkpoint) {
  return io::moe_layers(checkpoint.contents());
}

LayerSpec describe_layer(const Checkpoint& checkpoint, int layer) {
  return io::describe_layer(checkpoint.contents(), layer);
}

}  // namespace moemesh
