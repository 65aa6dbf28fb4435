// Turns a layer's tensors, in whichever layout the files have, into views of one form.
#include "models/describe_layer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "core/formats.h"
#include "io/messages.h"
#include "models/accounting.h"
#include "models/layer_options.h"
#include "models/layer_tensors.h"
#include "models/quantization_config.h"
#include "models/scaled_views.h"

namespace moemesh {
namespace io {
namespace {

/// "0, 2-5"
std::string ranges_text(const std::vector<int>& numbers) {
  constexpr size_t kMostRanges = 64;
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    if (ranges.size() == kMostRanges) return fmt::format("{}, ...", fmt::join(ranges, ", "));
    while (last + 1 < numbers.size() && numbers[last + 1] - 1 == numbers[last]) ++last;
    ranges.push_back(first == last ? std::to_string(numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return fmt::to_string(fmt::join(ranges, ", "));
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
  LayerReader(const ModelFiles& model, const Family& family, const LayerTensors& tensors, int layer)
      : model_(model),
        family_(family),
        tensors_(tensors),
        names_(tensors.names()),
        config_(model.text_config().at_layer(layer)) {
    spec_.family = family.name;
    spec_.layer = layer;
  }

  LayerSpec read() {
    read_router();
    read_layer_options(model_, config_, family_, names_.keys, spec_);
    read_token_table();
    read_routing_biases();
    read_latent_projections();
    read_experts();
    if (family_.open_ai_experts) read_expert_biases();
    read_shared_expert();
    if (family_.norms_inputs) read_input_norms();
    return spec_;
  }

 private:
  [[nodiscard]] int64_t configured(const Spellings& keys) const {
    const int64_t size = config_.count(keys).value_or(0);
    return size > 0 ? size : -1;
  }

  /// GGUF's factor for each expert, which may accompany any format.
  [[nodiscard]] Tensor scale_of(const NamedTensor& weight, int64_t experts) const {
    if (!model_.is_gguf || weight.tensor.is_list()) return {};
    const NamedTensor scale = tensors_.companion(weight, "scale");
    if (!scale.defined()) return {};
    require_floats(scale);
    scale.require_shape({std::max<int64_t>(experts, 1)}, quote(weight.name));
    return scale.tensor;
  }

  [[nodiscard]] Tensor floats(const Spellings& spellings, const Shape& shape) const {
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
    const NamedTensor router = tensors_.get(names_.router);
    const int64_t experts =
        retained_experts(model_, spec_.layer).value_or(configured(names_.keys.num_experts));
    router.require_shape({experts, configured(names_.keys.hidden_size)},
                         "the config's expert count and hidden size");
    spec_.router = router.tensor;
  }

  void read_token_table() {
    if (!family_.has_token_tables) return;
    const auto kind = config_.text({"mlp_layer_types"});
    const bool is_promised =
        kind ? kind == "hash_moe"
             : spec_.layer < config_.count({"num_hash_layers", "hash_layer_count"}).value_or(0);
    const NamedTensor table = tensors_.find_stored(names_.token_experts);
    if (table.defined()) {
      table.require_shape({-1, spec_.top_k}, "the config's experts per token");
    } else if (is_promised) {
      (void)tensors_.get(names_.token_experts);  // Says that it is missing.
    }
    spec_.token_experts = table.tensor;
  }

  void read_routing_biases() {
    const Shape shape = {spec_.num_experts()};
    if (family_.open_ai_experts) spec_.routing.logit_bias = floats(names_.logit_bias, shape);
    if (family_.select_bias == Presence::Never) return;
    const bool is_there = tensors_.find_stored(names_.select_bias).defined();
    if (spec_.token_experts.defined()) return;
    if (family_.select_bias == Presence::Required ||
        config_.flag({"use_expert_bias"}).value_or(is_there)) {
      spec_.routing.select_bias = floats(names_.select_bias, shape);
    }
  }

  [[nodiscard]] Tensor norm(const Spellings& spellings, int64_t size) {
    const auto epsilon = config_.number(names_.keys.norm_epsilon);
    if (!epsilon) fail_in(config_.path(), "lacks '{}'", names_.keys.norm_epsilon.front());
    spec_.norm_epsilon = *epsilon;
    return floats(spellings, {size});
  }

  void read_input_norms() {
    const int64_t hidden = spec_.hidden_size();
    spec_.experts_norm = norm(names_.experts_norm, hidden);
    spec_.router_norm = norm(names_.router_norm, hidden).to(DType::Float32).clone();
    for (float& factor : std::span(spec_.router_norm.data<float>(), hidden)) {
      factor /= std::sqrt(static_cast<float>(hidden));
    }
    if (!model_.is_gguf) {
      spec_.expert_options.down_scale = floats(names_.expert_factors, {spec_.num_experts()});
    }
  }

  void read_latent_projections() {
    const int64_t latent = configured(names_.keys.latent_size);
    if (latent < 0 && !tensors_.has(names_.latent_in) && !tensors_.has(names_.latent_out)) return;
    const NamedTensor in = tensors_.get(names_.latent_in);
    const NamedTensor out = tensors_.get(names_.latent_out);
    in.require_shape({latent, spec_.hidden_size()}, "the config");
    out.require_shape({spec_.hidden_size(), in.tensor.size(0)}, quote(in.name));
    spec_.latent_in = in.tensor;
    spec_.latent_out = out.tensor;
    if (tensors_.has(names_.latent_norm))
      spec_.latent_norm = norm(names_.latent_norm, in.tensor.size(0));
  }

  /// Splits along dim 1, which holds both gate and up.
  [[nodiscard]] std::pair<Tensor, Tensor> halves(const Tensor& fused) const {
    const int64_t rows = fused.size(1);
    if (family_.open_ai_experts && !model_.is_gguf) {
      const Tensor both = with_row_cuts_at(fused, 1);
      return {both.slice(1, 0, rows, 2), both.slice(1, 1, rows, 2)};
    }
    const Tensor both = with_row_cuts_at(fused, rows / 2);
    return {both.slice(1, 0, rows / 2), both.slice(1, rows / 2, rows)};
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
    const NamedTensor up = tensors_.get(fused ? names.gate_up : names.up, experts);
    const NamedTensor down = tensors_.get(names.down, experts);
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
      return transposed ? transpose_weight(stacked(weight)) : stacked(weight);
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
      const NamedTensor gate = tensors_.get(names.gate, experts);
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
          halves(floats(names.gate_up, {experts, 2 * width}));
    } else {
      options.gate_bias = floats(names.gate, {experts, width});
      options.up_bias = floats(names.up, {experts, width});
    }
    options.down_bias = floats(names.down, {experts, spec_.experts.down.size(1)});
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
    NamedTensor router = tensors_.get(names_.shared_router);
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
  refuse_unknown_keys(model);
  const LayerTensors tensors(model, layer);
  if (!tensors.is_moe()) fail_for_layer(model, layer);
  LayerSpec spec = LayerReader(model, family, tensors, layer).read();
  refuse_unused_tensors(model, family, tensors);
  spec.stored_names = {tensors.used().begin(), tensors.used().end()};
  spec.adapted_by = adapter_tensor_in(model, family, tensors);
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
