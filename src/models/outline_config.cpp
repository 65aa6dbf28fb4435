#include "models/outline_config.h"

#include <algorithm>

#include "io/messages.h"
#include "models/layer_options.h"
#include "models/outline_formats.h"

namespace moemesh::io {
namespace {

class ConfigOutliner {
 public:
  ConfigOutliner(const ModelFiles& model, const Quantisation& format)
      : family_(family_of(model)),
        config_(model.text_config()),
        keys_(safetensors_names().keys),
        format_(format),
        hidden_(size(keys_.hidden_size)) {
    outline_.type = model.model_type();
    if (family_.unusual_layers) {
      outline_.warnings.emplace_back(
          "all but the experts is rough for this family; the model's GGUF file gives the sizes");
    }
  }

  ModelOutline read() {
    std::vector<std::string> kinds = config_.texts({"layers_block_type", "layer_types"});
    for (const char letter :
         kinds.empty() ? config_.text({"hybrid_override_pattern"}).value_or("") : "") {
      kinds.emplace_back(letter == 'M'   ? "mamba"
                         : letter == 'E' ? "moe"
                         : letter == '-' ? "mlp"
                                         : "attention");
    }
    outline_.layers = kinds.empty() ? size({"num_hidden_layers"}) : std::ssize(kinds);
    if (outline_.layers > kMostLayers)
      fail_in(config_.path(), "has more than {} layers", kMostLayers);
    outline_.hidden_size = hidden_;
    outline_.vocabulary = size({"vocab_size"});
    outline_.top_k = size(keys_.top_k);
    add_weights(outline_.embedding, matrix(MatrixKind::Embedding, {outline_.vocabulary, hidden_}));
    add_weights(outline_.head, matrix(MatrixKind::Head, {outline_.vocabulary, hidden_}));

    // Where a model has layers of experts alone, each of its layers does one thing.
    const bool has_pure_layers = std::ranges::count(kinds, "moe") > 0;
    for (; layer_ < outline_.layers; ++layer_) {
      const std::string kind = kinds.empty() ? usual_kind(layer_) : kinds[layer_];
      if (kind != "moe" && kind != "mlp") add_mixer(kind);
      if (has_pure_layers ? kind == "moe" : has_experts(layer_)) {
        add_experts();
      } else if (!has_pure_layers || kind == "mlp") {
        add_network(size({"intermediate_size_mlp", "intermediate_size"}));
      }
    }
    return outline_;
  }

 private:
  [[nodiscard]] int64_t size_or(const Spellings& keys, int64_t otherwise) const {
    // Small enough that no sum of products overflows.
    constexpr int64_t kLargestSize = 1 << 20;
    const int64_t value = config_.count(keys).value_or(otherwise);
    if (value > kLargestSize) fail_in(config_.path(), "'{}' is too large: {}", keys.front(), value);
    return value;
  }

  [[nodiscard]] int64_t size(const Spellings& keys) const {
    const int64_t value = size_or(keys, 0);
    if (value == 0) fail_in(config_.path(), "lacks '{}', or has it as 0", keys.front());
    return value;
  }

  [[nodiscard]] Tensor matrix(MatrixKind kind, const Dims& shape) const {
    return format_.outline({kind, layer_, outline_.layers}, shape);
  }

  void add(int64_t rows, int64_t columns, MatrixKind kind = MatrixKind::Other) {
    if (rows > 0) add_weights(outline_.others, matrix(kind, {rows, columns}));
  }

  void add_repeated(int64_t rows, int64_t columns, MatrixKind kind = MatrixKind::Other) {
    add(rows, columns, kind);
    if (rows > 0) add_weights(outline_.repeated, matrix(kind, {rows, columns}));
  }

  void add_network(int64_t width) {
    if (width == 0) return;
    add(family_.gated ? 2 * width : width, hidden_, MatrixKind::Gate);
    add(hidden_, width, MatrixKind::Down);
  }

  [[nodiscard]] std::string usual_kind(int64_t layer) const {
    const std::vector<int64_t> softmax = config_.counts({"attn_type_list"});
    const bool is_linear =
        layer < std::ssize(softmax)
            ? softmax[layer] == 0
            : (layer + 1) % std::max<int64_t>(size_or({"full_attention_interval"}, 1), 1) != 0;
    return is_linear ? "linear_attention" : "attention";
  }

  [[nodiscard]] bool has_experts(int64_t layer) const {
    if (const auto kinds = config_.texts({"mlp_layer_types"}); layer < std::ssize(kinds)) {
      return kinds[layer] != "dense";
    }
    if (const auto listed = config_.counts({"moe_layers"}); !listed.empty()) {
      return std::ranges::count(listed, layer) > 0;
    }
    const int64_t first =
        size_or({"first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"}, 0);
    const float last = config_.number({"moe_layer_end_index"}).value_or(-1);
    const int64_t step =
        size_or({"decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"}, 1);
    return layer >= first && (last < 0 || static_cast<float>(layer) <= last) &&
           (layer + 1) % std::max<int64_t>(step, 1) == 0 &&
           std::ranges::count(config_.counts({"mlp_only_layers"}), layer) == 0;
  }

  void add_experts() {
    const int64_t experts = size(keys_.num_experts);
    const int64_t width = size(keys_.expert_width);
    const int64_t latent = size_or(keys_.latent_size, 0);
    const int64_t inner = latent > 0 ? latent : hidden_;
    const Tensor up = matrix(MatrixKind::Gate, {experts, width, inner});
    outline_.experts.push_back(
        {family_.gated ? up : Tensor(), up, matrix(MatrixKind::Down, {experts, inner, width})});
    add_repeated(experts, hidden_, MatrixKind::Router);
    add_repeated(2 * latent, hidden_);
    const int64_t shared =
        size_or({"n_shared_experts", "moe_num_shared_experts", "num_shared_experts"},
                family_.shared_expert == Presence::Required ? 1 : 0);
    add_network(size_or({"shared_expert_intermediate_size", "shared_intermediate_size",
                         "moe_shared_expert_intermediate_size"},
                        shared * width));
  }

  void add_mixer(const std::string& kind) {
    const int64_t heads = size({"num_attention_heads"});
    const int64_t head = size_or({"head_dim"}, hidden_ / heads);
    if (kind == "conv") return add(4 * hidden_, hidden_);
    if (kind == "mamba" || kind == "linear_attention") return add_recurrence(heads * head, head);
    if (!kind.ends_with("attention") && !family_.unusual_layers)
      fail_in(config_.path(), "has layers of the unknown kind {}", quote(kind));
    if (config_.count({"kv_lora_rank"})) return add_latent_attention(heads);
    const int64_t shared = size_or({"num_key_value_heads"}, heads);
    const int64_t value = size_or({"v_head_dim"}, head);
    add(((family_.gates_attention ? 2 : 1) * heads + shared) * head, hidden_);
    add(shared * value, hidden_, MatrixKind::Value);
    add(hidden_, heads * value, MatrixKind::Output);
    const int64_t stride = config_.child({"compress_rates"}).count({kind}).value_or(0);
    const bool has_window =
        stride > 0 || kind == "sliding_attention" || kind == "chunked_attention";
    // DeepSeek-V4's keys are its values too.
    const bool has_values = !config_.child({"compress_rates"}).defined();
    const ModelOutline::Cache cache{shared * (head + (has_values ? value : 0)),
                                    heads * (head + value), std::max<int64_t>(shared, 1)};
    outline_.caches.emplace_back(cache).window =
        has_window ? size_or({"attention_chunk_size", "sliding_window"}, 0) : 0;
    if (stride > 0) outline_.caches.emplace_back(cache).stride = stride;
    if (kind == "indexed_attention" || kind.find("sparse") != std::string::npos)
      add_indexer_cache(std::max<int64_t>(stride, 1));
  }

  void add_indexer_cache(int64_t stride) {
    const int64_t key = size_or({"index_head_dim", "indexer_head_dim"}, 0);
    const std::vector<std::string> kinds = config_.texts({"indexer_types"});
    if (key == 0 || (layer_ < std::ssize(kinds) && kinds[layer_] != "full")) return;
    const int64_t copies = config_.count({"index_kpool"}) ? 3 : 1;
    outline_.caches.push_back(
        {copies * key, key * size_or({"index_n_heads", "indexer_n_heads"}, 1), 1, 0, stride});
  }

  void add_latent_attention(int64_t heads) {
    const int64_t latent = size({"kv_lora_rank"});
    const int64_t rotary = size_or({"qk_rope_head_dim"}, 0);
    const int64_t key = size({"qk_nope_head_dim"});
    const int64_t value = size({"v_head_dim"});
    const int64_t query_rank = size_or({"q_lora_rank"}, 0);
    const int64_t index = size_or({"index_head_dim"}, 0);
    add_repeated(query_rank + latent + rotary + index, hidden_);
    add(heads * (key + rotary) + size_or({"index_n_heads"}, 0) * index,
        query_rank > 0 ? query_rank : hidden_);
    add(heads * (key + value), latent);
    add(hidden_, heads * value, MatrixKind::Output);
    outline_.caches.push_back({latent + rotary, heads * (2 * latent + rotary)});
    add_indexer_cache(1);
  }

  /// A gated delta rule, Mamba 2, or lightning attention: whichever the config has sizes for.
  void add_recurrence(int64_t width, int64_t state) {
    int64_t inputs = 4 * width;
    if (config_.count({"linear_num_value_heads"})) {
      width = size({"linear_num_value_heads"}) * size({"linear_value_head_dim"});
      state = size({"linear_key_head_dim"});
      inputs = 2 * width + 2 * size({"linear_num_key_heads"}) * state;
    } else if (config_.count({"linear_num_heads"})) {
      state = size({"linear_head_dim"});
      width = size({"linear_num_heads"}) * state;
      inputs = 3 * width;
    } else if (const int64_t heads = size_or({"mamba_n_heads", "mamba_num_heads"}, 0)) {
      width = config_.count({"mamba_head_dim"}) ? heads * size({"mamba_head_dim"})
                                                : size({"mamba_expand"}) * hidden_;
      state = size({"mamba_d_state", "ssm_state_size"});
      inputs = 2 * width + heads + 2 * size({"mamba_n_groups", "n_groups"}) * state;
    }
    outline_.state_values += width * state;
    add(inputs, hidden_);
    add(hidden_, width);
  }

  const Family& family_;
  Config config_;
  const KeyNames& keys_;
  const Quantisation& format_;
  int64_t layer_ = 0;
  int64_t hidden_;
  ModelOutline outline_;
};

}  // namespace

ModelOutline outline_from_config(const ModelFiles& model, const Quantisation& format) {
  return ConfigOutliner(model, format).read();
}

}  // namespace moemesh::io
