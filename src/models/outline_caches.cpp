#include "models/outline_caches.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "moemesh/gguf_names.h"

namespace moemesh::io {
namespace {

/// Where a file does not list its layers with a window, llama.cpp knows them by the architecture.
struct WindowPattern {
  std::string_view architecture;
  int64_t period;  // One layer of so many sees everything. With 0, none does.
  bool starts_full = false;
  int64_t window = 0;
};

constexpr std::array kWindowPatterns = {WindowPattern{"afmoe", 4},
                                        WindowPattern{"cohere2moe", 4, true},
                                        WindowPattern{"deepseek4", 0},
                                        WindowPattern{"deepseek41", 0},
                                        WindowPattern{"exaone-moe", 4},
                                        WindowPattern{"gpt-oss", 2},
                                        WindowPattern{"laguna", 4, true},
                                        WindowPattern{"lfm2moe", 1},
                                        WindowPattern{"llama4", 4, false, 8192},
                                        WindowPattern{"mellum", 4},
                                        WindowPattern{"smallthinker", 4, true, 4096}};

class LayerCaches {
 public:
  LayerCaches(const ModelFiles& model, int layer)
      : model_(model), layer_(layer), config_(model.text_config().at_layer(layer)) {}

  /// Metis runs its layers several times, and keeps a cache for each.
  [[nodiscard]] int64_t passes() const {
    return std::clamp<int64_t>(number("metis.pass_count"), 1, 64);
  }

  void add_to(ModelOutline& outline) const {
    const bool is_recurrent =
        has("ssm_") || has("shortconv.") || number("attention.recurrent_layers") != 0;
    if (is_recurrent) outline.state_values += state_values(outline.hidden_size);
    const int64_t heads = number("attention.head_count");
    const int64_t latent = rows(gguf::kLatentKeyValue) + rows("attn_kv");
    const int64_t width = columns(gguf::kAttentionOutput);
    const int64_t apart = rows(gguf::kKey) + rows(gguf::kValue);
    const int64_t joined = std::max<int64_t>(rows(gguf::kQueryKeyValue) - queries(width), 0);
    const int64_t shared = number("attention.head_count_kv");
    const int64_t key = number("attention.key_length");
    ModelOutline::Cache cache{.window = window()};
    if (latent > 0) {
      // Old files have one matrix for both expansions, and llama.cpp then keeps what it gives.
      const int64_t expanded = rows("attn_kv_b") + heads * number("rope.dimension_count");
      cache.values = has("attn_k_b.")    ? std::max(latent, key)
                     : has("attn_kv_b.") ? expanded
                                         : latent;
      cache.work = 2 * heads * latent;
    } else if (is_recurrent ? apart > 0 && shared > 0 : !has("attn_k_b.")) {
      // The values may be made from the keys, or both by an earlier layer's matrices.
      cache.values = (rows(gguf::kValue) == 0 ? 2 : 1) * apart + joined;
      if (cache.values == 0 && !has(gguf::kQuery))
        cache.values = shared * (key + number("attention.value_length"));
      cache.work = 2 * width;
      cache.heads = std::max<int64_t>(shared, 1);
    }
    if (cache.values > 0) outline.caches.push_back(cache);

    const int64_t stride =
        std::max<int64_t>(has("attn_compressor_kv.") ? number("attention.compress_ratios") : 1, 1);
    if (has("attn_compressor_kv.")) outline.caches.push_back({latent, cache.work, 1, 0, stride});
    if (has("indexer.attn_k.") || has("indexer.k_proj.") || has("indexer_compressor_kv.")) {
      const int64_t index = number("attention.indexer.key_length");
      outline.caches.push_back(
          {indexer_values(index), index * number("attention.indexer.head_count"), 1, 0, stride});
    }
  }

 private:
  [[nodiscard]] std::string name(std::string_view stem, std::string_view suffix) const {
    return gguf::Name{layer_, stem, suffix}.text();
  }

  [[nodiscard]] bool has(std::string_view prefix) const {
    return model_.has_prefix(name(prefix, ""));
  }

  [[nodiscard]] int64_t size_of(std::string_view stem, int dim) const {
    const TensorInfo* info = model_.find(name(stem, ".weight"));
    return info != nullptr && info->shape.size() == 2 ? info->shape[dim] : 0;
  }
  [[nodiscard]] int64_t rows(std::string_view stem) const { return size_of(stem, 0); }
  [[nodiscard]] int64_t columns(std::string_view stem) const { return size_of(stem, 1); }

  [[nodiscard]] const nlohmann::json* setting(std::string_view key) const {
    const nlohmann::json& keys = config_.object();
    const auto found = keys.find(fmt::format("{}.{}", model_.model_type(), key));
    return found == keys.end() ? nullptr : &*found;
  }

  /// Of this layer, or 0. Writers differ in whether they give flags or numbers.
  [[nodiscard]] int64_t number(std::string_view key) const {
    constexpr int64_t kLargest = 1 << 20;
    const nlohmann::json* value = setting(key);
    if (value != nullptr && value->is_array())
      value = layer_ < static_cast<int64_t>(value->size()) ? &(*value)[layer_] : nullptr;
    if (value == nullptr || value->is_boolean())
      return value != nullptr && value->get<bool>() ? 1 : 0;
    return value->is_number_integer() ? std::clamp<int64_t>(value->get<int64_t>(), 0, kLargest) : 0;
  }

  [[nodiscard]] int64_t queries(int64_t output_width) const {
    const int64_t key = number("attention.key_length");
    return key > 0 ? number("attention.head_count") * key : output_width;
  }

  [[nodiscard]] int64_t window() const {
    constexpr std::string_view kPattern = "attention.sliding_window_pattern";
    const auto* known =
        std::ranges::find(kWindowPatterns, model_.model_type(), &WindowPattern::architecture);
    WindowPattern pattern = known != kWindowPatterns.end() ? *known : WindowPattern{"", 1};
    const bool is_given = setting("attention.sliding_window") != nullptr;
    const int64_t given = number("attention.sliding_window");
    const int64_t size = pattern.window > 0 && (!is_given || given > 0) ? pattern.window : given;
    if (const nlohmann::json* listed = setting(kPattern)) {
      if (listed->is_array()) return number(kPattern) != 0 ? size : 0;
      if (known != kWindowPatterns.end()) pattern.period = number(kPattern);
    }
    if (pattern.period == 0) return size;
    return layer_ % pattern.period == (pattern.starts_full ? 0 : pattern.period - 1) ? 0 : size;
  }

  /// One that pools its keys keeps the pooled ones too, and some also their gates. One that chooses
  /// blocks gets a table of values, which it never fills.
  [[nodiscard]] int64_t indexer_values(int64_t key) const {
    if (number("attention.indexer.kpool") > 0)
      return (has("indexer_compressor_gate.") ? 3 : 2) * key;
    return key +
           (number("attention.indexer.block_size") > 0 ? number("attention.value_length") : 0);
  }

  [[nodiscard]] int64_t state_values(int64_t hidden) const {
    if (has("shortconv.")) return hidden * std::max<int64_t>(number("shortconv.l_cache") - 1, 0);
    const int64_t past = std::max<int64_t>(number("ssm.conv_kernel") - 1, 0);
    const int64_t heads = number("attention.head_count");
    if (const int64_t head = number("kda.head_dim")) return heads * head * (head + 3 * past);
    if (!has("ssm_"))
      return heads * number("attention.key_length") * number("attention.key_length");
    const int64_t inner = number("ssm.inner_size");
    const int64_t state = number("ssm.state_size");
    return state * inner + past * (inner + 2 * number("ssm.group_count") * state);
  }

  const ModelFiles& model_;
  int layer_;
  Config config_;
};

}  // namespace

void outline_gguf_caches(const ModelFiles& model, int layer, ModelOutline& outline) {
  const LayerCaches caches(model, layer);
  for (int64_t pass = 0; pass < caches.passes(); ++pass) caches.add_to(outline);
}

}  // namespace moemesh::io
