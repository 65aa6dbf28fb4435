// A model's sizes from its headers, where it has any, and else from its config.
#include <filesystem>

#include "core/formats.h"
#include "io/messages.h"
#include "models/describe_layer.h"
#include "models/outline_caches.h"
#include "models/outline_config.h"
#include "models/outline_formats.h"
#include "moemesh/gguf_names.h"

namespace moemesh {
namespace io {
namespace {

MatrixKind kind_of(const gguf::Name& name) {
  const auto is = [&](std::string_view stem) { return name.stem.starts_with(stem); };
  if (is(gguf::kRouter) || !name.suffix.ends_with(".weight")) return MatrixKind::Router;
  if (is(gguf::kDense.gate) || is(gguf::kDense.up)) return MatrixKind::Gate;
  if (is(gguf::kDense.down)) return MatrixKind::Down;
  if (is(gguf::kValue) || is(gguf::kQueryKeyValue)) return MatrixKind::Value;
  return is(gguf::kAttentionOutput) ? MatrixKind::Output : MatrixKind::Other;
}

/// Names alone tell what each tensor is for, so this needs no family.
class GgufOutliner {
 public:
  GgufOutliner(const ModelFiles& model, std::optional<Quantisation> format)
      : model_(model), format_(std::move(format)) {}

  ModelOutline read() {
    const Config config = model_.text_config();
    outline_.type = model_.model_type();
    const TensorInfo& table = model_.at(gguf::Name{.stem = gguf::kEmbedding}.text());
    const Tensor embedding = outline(table, MatrixKind::Embedding);
    outline_.vocabulary = embedding.size(0);
    outline_.hidden_size = embedding.size(-1);
    // Where they are tied, one matrix serves as both.
    const TensorInfo* head = model_.find(gguf::Name{.stem = gguf::kHead}.text());
    if (head != nullptr) add_weights(outline_.embedding, embedding);
    add_weights(outline_.head, outline(head != nullptr ? *head : table, MatrixKind::Head));
    // llama.cpp leaves out the layers that predict further tokens.
    layers_ = config.count({"block_count"}).value_or(0) -
              config.count({"nextn_predict_layers"}).value_or(0);
    if (layers_ > kMostLayers) fail_in(model_.path, "has more than {} layers", kMostLayers);
    for (; outline_.layers < layers_; ++outline_.layers) {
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
    if (format_ && info.shape.size() > 1)
      return format_->outline({kind, outline_.layers, layers_}, info.shape);
    if (!info.supported) {
      fail_in(model_.path_of(info), "tensor {} has the type {}, which moemesh lacks",
              quote(info.name), quote(info.type));
    }
    return Tensor::view(nullptr, info.shape, info.dtype);
  }

  [[nodiscard]] Tensor stack(const gguf::Name& name) const {
    const TensorInfo* info = model_.find(name.text());
    return info != nullptr && info->shape.size() == 3 ? outline(*info, kind_of(name)) : Tensor();
  }

  void add_experts(const gguf::Name& name, const gguf::FfnStems& stems) {
    ExpertWeights experts{stack(name.with(stems.gate)), stack(name.with(stems.up)), stack(name)};
    if (const Tensor both = stack(name.with(stems.gate_up)); both.defined()) {
      experts.gate = experts.up =
          outline_in(both.dtype(), {both.size(0), both.size(1) / 2, both.size(2)});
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
        const Tensor weights = outline(*info, kind_of(name));
        add_weights(outline_.others, weights);
        if (name.role() == MOEMESH_ROLE_AS_NEEDED) add_weights(outline_.repeated, weights);
      } else if (network == nullptr) {
        outline_.experts.push_back({.up = outline(*info, kind_of(name))});
      } else if (name.stem == network->down) {
        add_experts(name, *network);
      }
    }
    outline_gguf_caches(model_, static_cast<int>(outline_.layers), outline_);
  }

  const ModelFiles& model_;
  std::optional<Quantisation> format_;
  int64_t layers_ = 1;
  ModelOutline outline_;
};

Quantisation configured_format(const ModelFiles& model) {
  const Config text = model.text_config();
  for (const Config& config : {model.config, text}) {
    const auto method = config.child({"quantization_config"}).text({"quant_method"});
    if (method == "fp8") return Quantisation("fp8_e4m3");
    if (method == "mxfp4") return Quantisation("mxfp4");
    if (method)
      fail_in(config.path(), "says only that it is quantised by {}; give a format", quote(*method));
  }
  const Config::Keys keys = {"dtype", "torch_dtype"};
  return Quantisation(text.text(keys).value_or(model.config.text(keys).value_or("bfloat16")));
}

/// The config says what a token meets, and the headers say how large that is.
ModelOutline outline_of_safetensors(const ModelFiles& model) {
  ModelOutline outline = outline_from_config(model, Quantisation("bf16"));
  std::vector<int> layers = io::moe_layers(model);
  std::erase_if(layers, [&](int layer) { return layer >= outline.layers; });
  outline.experts.clear();
  outline.others.bytes = 0;
  outline.warnings.clear();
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
  outline.repeated.bytes = std::min(outline.repeated.bytes, outline.others.bytes);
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

void check_model_format(std::string_view format) { static_cast<void>(io::Quantisation(format)); }

ModelOutline outline_model(const std::string& path, std::string_view format) {
  std::optional<io::Quantisation> asked;
  if (!format.empty()) asked.emplace(format);
  const io::ModelFiles model = io::open_config_or_model(path);
  ModelOutline outline =
      model.is_gguf ? io::GgufOutliner(model, asked).read()
      : asked || model.tensors.empty()
          ? io::outline_from_config(model, asked ? *asked : io::configured_format(model))
          : io::outline_of_safetensors(model);
  if (asked && !asked->warning().empty()) outline.warnings.push_back(asked->warning());
  if (outline.experts.empty()) io::fail_in(path, "the model has no experts to share out");
  return outline;
}

}  // namespace moemesh
