#include "io/samples.h"

#include <fmt/core.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace moemesh::samples {
namespace {

std::string data_of(const Stored& tensor) {
  if (!tensor.bytes.empty()) return tensor.bytes;
  int64_t count = 1;
  for (const int64_t size : tensor.shape) count *= size;
  auto state = static_cast<uint32_t>(std::hash<std::string>{}(tensor.name));
  std::string data;
  for (int64_t index = 0; index < count; ++index) {
    state = state * 1664525 + 1013904223;
    const float value = static_cast<float>(state >> 16) / 131072 - 0.25F;
    if (tensor.type == "Q8_0" && index % 32 == 0) data += bytes_of<uint16_t>(0x1800);
    if (tensor.type == "F32" || tensor.type == "I32") {
      data += bytes_of(value);
    } else if (tensor.type == "BF16") {
      data += bytes_of(value).substr(2);
    } else {
      // As an exponent or as FP8, a modest number.
      data += static_cast<char>(tensor.type == "F8_E4M3" ? state >> 26 : 120 + (state >> 30));
    }
  }
  return data;
}

void add_ffn(Tensors& tensors, const std::string& prefix, bool gated = true) {
  if (gated) tensors.push_back({prefix + "gate_proj.weight", {2, 32}});
  tensors.push_back({prefix + "up_proj.weight", {2, 32}});
  tensors.push_back({prefix + "down_proj.weight", {32, 2}});
}

std::string config_of(std::string_view type, std::string_view more = "") {
  return fmt::format(R"({{"model_type":"{}","hidden_size":32,"num_experts_per_tok":1{}}})", type,
                     more);
}

const std::string kMlp = "model.layers.0.mlp.";

/// `store` gives the tensors of one matrix, by the name of its weight.
template <class Store>
Tensors deepseek_tensors(const Store& store) {
  Tensors tensors = {{kMlp + "gate.weight", {2, 32}}, {kMlp + "gate.e_score_correction_bias", {2}}};
  for (const int expert : {0, 1}) {
    for (const char* matrix : {"gate", "up", "down"}) {
      const Tensors parts = store(fmt::format("{}experts.{}.{}_proj.weight", kMlp, expert, matrix));
      tensors.insert(tensors.end(), parts.begin(), parts.end());
    }
  }
  return tensors;
}

}  // namespace

std::string safetensors(const std::string& header, const std::string& data) {
  return bytes_of<uint64_t>(header.size()) + header + data;
}

std::string safetensors(const Tensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const Stored& tensor : tensors) {
    std::string sizes;
    for (const int64_t size : tensor.shape)
      sizes += (sizes.empty() ? "" : ",") + std::to_string(size);
    const size_t begin = data.size();
    data += data_of(tensor);
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          tensor.name, tensor.type, sizes, begin, data.size());
  }
  // An odd length, so that the data is never aligned.
  return safetensors(header + (header.size() % 2 == 0 ? "}" : "} "), data);
}

std::string gguf_string(std::string_view text) {
  return bytes_of<uint64_t>(text.size()).append(text);
}

std::string gguf_key(std::string_view name, uint32_t type, const std::string& value) {
  return gguf_string(name) + bytes_of(type) + value;
}

std::string gguf(const std::vector<std::string>& keys, const Tensors& tensors) {
  std::string file = "GGUF" + bytes_of<uint32_t>(3) + bytes_of<uint64_t>(tensors.size()) +
                     bytes_of<uint64_t>(keys.size());
  for (const std::string& key : keys) file += key;
  const auto align = [](std::string& bytes) { bytes.resize((bytes.size() + 31) / 32 * 32); };
  std::string data;
  for (const Stored& tensor : tensors) {
    align(data);
    file += gguf_string(tensor.name) + bytes_of<uint32_t>(tensor.shape.size());
    for (size_t dim = tensor.shape.size(); dim-- > 0;) file += bytes_of(tensor.shape[dim]);
    const uint32_t quantised_type = tensor.type == "Q8_0" ? 8 : 35;
    file += bytes_of(tensor.type == "F32" ? 0 : quantised_type) + bytes_of<uint64_t>(data.size());
    data += data_of(tensor);
  }
  align(file);
  return file + data;
}

std::string npy(const std::string& header, const std::string& data) {
  return "\x93NUMPY" + bytes_of<uint16_t>(1) + bytes_of<uint16_t>(header.size()) + header + data;
}

Model qwen2_moe() {
  Tensors tensors = {{kMlp + "gate.weight", {2, 32}},
                     {kMlp + "shared_expert_gate.weight", {1, 32}}};
  for (const char* ffn : {"experts.0.", "experts.1.", "shared_expert."})
    add_ffn(tensors, kMlp + ffn);
  return {config_of("qwen2_moe", R"(,"num_experts":2,"norm_topk_prob":false,"hidden_act":"silu")"),
          tensors};
}

Model deepseek_v3_fp8() {
  return {config_of("deepseek_v3", R"(,"n_group":1,"topk_group":1,"routed_scaling_factor":2.5,)"
                                   R"("quantization_config":{"weight_block_size":[16,32]})"),
          deepseek_tensors([](const std::string& name) {
            return Tensors{{name, {32, 32}, "F8_E4M3"}, {name + "_scale_inv", {2, 1}}};
          })};
}

Model kimi_int4() {
  const std::string text =
      config_of("kimi_k2", R"(,"n_group":1,"topk_group":1,"quantization_config":{"config_groups":)"
                           R"({"group_0":{"weights":{"num_bits":4,"symmetric":true}}}})");
  return {R"({"model_type":"kimi_k25","text_config":)" + text + "}",
          deepseek_tensors([](const std::string& name) {
            return Tensors{{name + "_packed", {32, 4}, "I32"},
                           {name + "_scale", {32, 1}, "BF16"},
                           {name + "_shape", {2}, "I32", bytes_of(32) + bytes_of(32)}};
          })};
}

namespace {

/// `pieces` are those of one 32 x 32 matrix, by their names within its module.
Model quantised_deepseek(std::string_view scheme, const Tensors& pieces) {
  return {
      config_of(
          "deepseek_v3",
          fmt::format(
              R"(,"n_group":1,"topk_group":1,"routed_scaling_factor":1,"quantization_config":{{{}}})",
              scheme)),
      deepseek_tensors([&](const std::string& name) {
        Tensors named = pieces;
        for (Stored& piece : named) piece.name.insert(0, name.substr(0, name.rfind('.') + 1));
        return named;
      })};
}

std::vector<Model> low_bit_models() {
  std::string groups;
  for (int column = 0; column < 32; ++column) groups += bytes_of(column % 2);
  const Stored fp4_scales{"weight_scale", {32, 2}, "F8_E4M3"};
  return {
      quantised_deepseek(R"("group_size":16,"desc_act":true,"checkpoint_format":"gptq")",
                         {{"qweight", {4, 32}, "I32"},
                          {"qzeros", {2, 4}, "I32"},
                          {"scales", {2, 32}, "BF16"},
                          {"g_idx", {32}, "I32", groups}}),
      quantised_deepseek(
          R"("quant_method":"awq","version":"gemm","group_size":32)",
          {{"qweight", {32, 4}, "I32"}, {"qzeros", {1, 4}, "I32"}, {"scales", {1, 32}, "BF16"}}),
      quantised_deepseek("", {{"weight_packed", {32, 4}, "I32"},
                              {"weight_scale", {32, 1}},
                              {"weight_zero_point", {4, 1}, "I32"}}),
      quantised_deepseek(
          "",
          {{"weight", {32, 16}, "U8"}, fp4_scales, {"weight_scale_2", {}, "F32", bytes_of(0.5F)}}),
      quantised_deepseek("", {{"weight_packed", {32, 16}, "U8"},
                              fp4_scales,
                              {"weight_global_scale", {1}, "F32", bytes_of(2.0F)}}),
      quantised_deepseek("", {{"weight", {32, 32}, "I8"}, {"weight_scale", {32, 1}}})};
}

}  // namespace

Model gpt_oss_mxfp4() {
  return {config_of("gpt_oss", R"(,"swiglu_limit":7.0,"limits":[Infinity,NaN,null])"),
          {{kMlp + "router.weight", {2, 32}},
           {kMlp + "router.bias", {2}},
           {kMlp + "experts.gate_up_proj_blocks", {2, 64, 1, 16}, "U8"},
           {kMlp + "experts.gate_up_proj_scales", {2, 64, 1}, "U8"},
           {kMlp + "experts.gate_up_proj_bias", {2, 64}, "BF16"},
           {kMlp + "experts.down_proj_blocks", {2, 32, 1, 16}, "U8"},
           {kMlp + "experts.down_proj_scales", {2, 32, 1}, "U8"},
           {kMlp + "experts.down_proj_bias", {2, 32}, "BF16"}}};
}

Model llama4() {
  const std::string block = "language_model.model.layers.0.feed_forward.";
  Tensors tensors = {{block + "router.weight", {2, 32}},
                     {block + "experts.gate_up_proj", {2, 32, 4}, "BF16"},
                     {block + "experts.down_proj", {2, 2, 32}, "BF16"}};
  add_ffn(tensors, block + "shared_expert.");
  return {config_of("llama4_text", R"(,"intermediate_size":2)"), tensors};
}

Model nemotron_h() {
  const std::string block = "backbone.layers.0.mixer.";
  Tensors tensors = {{block + "gate.weight", {2, 32}},
                     {block + "gate.e_score_correction_bias", {2}},
                     {block + "fc1_latent_proj.weight", {4, 32}},
                     {block + "fc2_latent_proj.weight", {32, 4}},
                     {block + "experts.up_proj", {2, 3, 4}},
                     {block + "experts.down_proj", {2, 4, 3}}};
  add_ffn(tensors, block + "shared_experts.", false);
  return {config_of("nemotron_h", R"(,"moe_latent_size":4,"mlp_hidden_act":"relu2")"), tensors};
}

std::vector<Model> all_models() {
  std::vector<Model> models = {qwen2_moe(),     deepseek_v3_fp8(), kimi_int4(),
                               gpt_oss_mxfp4(), llama4(),          nemotron_h()};
  for (const Model& model : low_bit_models()) models.push_back(model);
  return models;
}

std::string gguf_model(std::string_view architecture) {
  const auto key = [&](std::string_view name, uint32_t type, auto value) {
    return gguf_key(fmt::format("{}.{}", architecture, name), type, bytes_of(value));
  };
  Tensors tensors = {{"blk.0.ffn_gate_inp.weight", {2, 32}},
                     {"blk.0.exp_probs_b.bias", {2}},
                     {"blk.0.ffn_gate_exps.weight", {2, 2, 32}, "Q8_0"},
                     {"blk.0.ffn_up_exps.weight", {2, 2, 32}, "Q8_0"},
                     {"blk.0.ffn_up_exps.scale", {2}},
                     {"blk.0.ffn_down_exps.weight", {2, 32, 2}}};
  if (architecture == "gpt-oss") {
    tensors.insert(tensors.end(), {{"blk.0.ffn_gate_inp.bias", {2}},
                                   {"blk.0.ffn_gate_exps.bias", {2, 2}},
                                   {"blk.0.ffn_up_exps.bias", {2, 2}},
                                   {"blk.0.ffn_down_exps.bias", {2, 32}}});
  }
  const std::string tokens =
      bytes_of<uint32_t>(8) + bytes_of<uint64_t>(2) + gguf_string("a") + gguf_string("b");
  return gguf(
      {gguf_key("general.architecture", 8, gguf_string(architecture)),
       gguf_key("general.alignment", 4, bytes_of(32)), gguf_key("tokenizer.ggml.tokens", 9, tokens),
       key("expert_count", 4, 2), key("expert_used_count", 4, 1), key("expert_gating_func", 4, 2),
       key("expert_group_count", 4, 1), key("expert_weights_scale", 6, 2.5F),
       key("expert_weights_norm", 7, true)},
      tensors);
}

Folder::Folder() : path_(std::filesystem::temp_directory_path() / "moemesh tést XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
}

Folder::Folder(const Model& model) : Folder() {
  write("config.json", model.config);
  write("model.safetensors", safetensors(model.tensors));
}

Folder::~Folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string Folder::write(const std::string& name, const std::string& bytes) const {
  std::string path = path_ + "/" + name;
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

}  // namespace moemesh::samples
