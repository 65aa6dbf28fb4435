// A model's sizes from its headers, where it has any, and else from its config.
#include <filesystem>

#include "core/formats.h"
#include "io/messages.h"
#include "models/describe_layer.h"
#include "models/outline_config.h"
#include "models/outline_formats.h"
#include "moemesh/gguf_names.h"

namespace moemesh {
namespace io {
namespace {

/// Names alone tell what each tensor is for, so this needs no family.
class GgufOutliner {
 public:
  GgufOutliner(const ModelFiles& model, std::optional<DType> format)
      : model_(model), format_(format) {}

  ModelOutline read() {
    const Config config = model_.text_config();
    outline_.type = model_.model_type();
    const TensorInfo& table = model_.at(gguf::Name{.stem = gguf::kEmbedding}.text());
    const Tensor embedding = outline(table, MatrixKind::Other);
    outline_.vocabulary = embedding.size(0);
    outline_.hidden_size = embedding.size(-1);
    add_weights(outline_.embedding, embedding);
    const TensorInfo* head = model_.find(gguf::Name{.stem = gguf::kHead}.text());
    add_weights(outline_.head, outline(head != nullptr ? *head : table, MatrixKind::Head));
    // llama.cpp leaves out the layers that predict further tokens.
    const int64_t layers = config.count({"block_count"}).value_or(0) -
                           config.count({"nextn_predict_layers"}).value_or(0);
    for (; outline_.layers < layers && model_.has_prefix(prefix()); ++outline_.layers) {
      add_layer();
      const auto top_k =
          config.at_layer(static_cast<int>(outline_.layers)).count({"expert_used_count"});
      outline_.top_k = std::max(outline_.top_k, top_k.value_or(1));
    }
    return outline_;
  }

 private:
  [[nodiscard]] std::string in_layer(std::string_view stem, std::string_view suffix) const {
    return gguf::Name{static_cast<int>(outline_.layers), stem, suffix}.text();
  }

  [[nodiscard]] std::string prefix() const { return in_layer("", ""); }

  [[nodiscard]] Tensor outline(const TensorInfo& info, MatrixKind kind) const {
    if (format_ && info.shape.size() > 1) return outline_in(*format_, kind, info.shape);
    if (!info.supported) {
      fail_in(model_.path_of(info), "tensor {} has the type {}, which moemesh lacks",
              quote(info.name), quote(info.type));
    }
    return Tensor::view(nullptr, info.shape, info.dtype);
  }

  [[nodiscard]] Tensor stack(const gguf::Name& name) const {
    const TensorInfo* info = model_.find(name.text());
    return info != nullptr && info->shape.size() == 3 ? outline(*info, MatrixKind::Expert)
                                                      : Tensor();
  }

  /// The size of one dim of a matrix of this layer; 0 if it has none of that name.
  [[nodiscard]] int64_t size_of(std::string_view stem, int dim) const {
    const TensorInfo* info = model_.find(in_layer(stem, ".weight"));
    return info != nullptr && info->shape.size() == 2 ? info->shape[dim] : 0;
  }

  void add_experts(const gguf::Name& name, const gguf::FfnStems& stems) {
    ExpertWeights experts{stack(name.with(stems.gate)), stack(name.with(stems.up)), stack(name)};
    if (const Tensor both = stack(name.with(stems.gate_up)); both.defined()) {
      experts.gate = experts.up = outline_in(both.dtype(), MatrixKind::Expert,
                                             {both.size(0), both.size(1) / 2, both.size(2)});
    }
    const Tensor& down = experts.down;
    if (down.numel() == 0 ||
        experts.up.shape() != Shape{down.size(0), down.size(2), down.size(1)}) {
      fail_in(model_.path, "tensor {} has no up projection that suits it", quote(name.text()));
    }
    outline_.experts.push_back(std::move(experts));
  }

  void add_layer() {
    const std::string layer = prefix();
    for (auto info = model_.lower_bound(layer);
         info != model_.tensors.end() && info->name.starts_with(layer); ++info) {
      const gguf::Name name = gguf::Name::read(info->name);
      const gguf::FfnStems* network = name.stacked_network();
      if (info->shape.size() != 3 || !name.is_of_experts()) {
        const bool stays_float =
            name.stem.starts_with(gguf::kRouter) || !name.suffix.ends_with(".weight");
        add_weights(outline_.others,
                    outline(*info, stays_float ? MatrixKind::Router : MatrixKind::Other));
      } else if (network == nullptr) {
        outline_.experts.push_back({.up = outline(*info, MatrixKind::Expert)});
      } else if (name.stem == network->down) {
        add_experts(name, *network);
      }
    }
    if (model_.has_prefix(in_layer(gguf::kStateSpacePrefix, ""))) return;
    const int64_t width = size_of(gguf::kAttentionOutput, 1);
    outline_.attention_width += width;
    outline_.cached_values += size_of(gguf::kKey, 0) + size_of(gguf::kValue, 0) +
                              size_of(gguf::kLatentKeyValue, 0) +
                              std::max<int64_t>(size_of(gguf::kQueryKeyValue, 0) - width, 0);
  }

  const ModelFiles& model_;
  std::optional<DType> format_;
  ModelOutline outline_;
};

DType configured_format(const ModelFiles& model) {
  const Config text = model.text_config();
  for (const Config& config : {model.config, text}) {
    const auto method = config.child({"quantization_config"}).text({"quant_method"});
    if (method == "fp8") return DType::FP8_E4M3;
    if (method == "mxfp4") return DType::MXFP4;
    if (method)
      fail_in(config.path(), "says only that it is quantised by {}; give a format", quote(*method));
  }
  const Config::Keys keys = {"dtype", "torch_dtype"};
  return parse_dtype(text.text(keys).value_or(model.config.text(keys).value_or("bfloat16")));
}

/// The config says what a token meets, and the headers say how large that is.
ModelOutline outline_of_safetensors(const ModelFiles& model) {
  ModelOutline outline = outline_from_config(model, DType::BFloat16);
  std::vector<int> layers = io::moe_layers(model);
  std::erase_if(layers, [&](int layer) { return layer >= outline.layers; });
  outline.experts.clear();
  outline.others.bytes = 0;
  outline.others_are_rough = false;
  for (const TensorInfo& info : model.tensors) {
    const auto has = [&](const char* part) { return info.name.find(part) != std::string::npos; };
    const bool is_extra = has("visual") || has("vision") || has("mtp.") ||
                          has(fmt::format("layers.{}.", outline.layers).c_str());
    if (has("embed_tokens") && !is_extra) outline.head.bytes = outline.embedding.bytes = info.bytes;
    if (has("layers.") && !is_extra) outline.others.bytes += info.bytes;
  }
  for (const int layer : layers) {
    const auto& [gate, up, down] =
        outline.experts.emplace_back(io::describe_layer(model, layer).experts);
    outline.others.bytes -= gate.nbytes() + up.nbytes() + down.nbytes();
  }
  outline.others.bytes = std::max<int64_t>(outline.others.bytes, 0);
  return outline;
}

ModelFiles open_config_or_model(const std::filesystem::path& path) {
  if (path.extension() != ".json" || path.string().ends_with(".index.json")) {
    const auto is_weights = [](const auto& entry) {
      return entry.path().extension() == ".safetensors" || entry.path().extension() == ".gguf";
    };
    std::error_code ignored;
    const bool has_only_config =
        std::filesystem::exists(path / "config.json", ignored) &&
        std::ranges::none_of(std::filesystem::directory_iterator(path, ignored), is_weights);
    return has_only_config ? open_config_or_model(path / "config.json")
                           : open_model_files(path, GgufData::Optional);
  }
  ModelFiles model;
  model.path = path;
  model.config = read_config(map_file(path));
  return model;
}

}  // namespace
}  // namespace io

ModelOutline outline_model(const std::string& path, std::optional<DType> format) {
  if (format && !is_weight_format(*(format = as_weight_format(*format)))) {
    fail("outline_model: {} is no weight format", dtype_name(*format));
  }
  const io::ModelFiles model = io::open_config_or_model(path);
  ModelOutline outline =
      model.is_gguf ? io::GgufOutliner(model, format).read()
      : format || model.tensors.empty()
          ? io::outline_from_config(model, format ? *format : io::configured_format(model))
          : io::outline_of_safetensors(model);
  if (outline.experts.empty()) io::fail_in(path, "the model has no experts to share out");
  return outline;
}

}  // namespace moemesh
