#include "targets.h"

#include <stdexcept>

#include "io/gguf.h"
#include "io/npy.h"
#include "io/safetensors.h"
#include "io/samples.h"
#include "layer/place.h"
#include "models/describe_layer.h"
#include "models/stored_weights.h"
#include "moemesh/error.h"

namespace moemesh::fuzz {
namespace {

using Layers = std::vector<LayerSpec>;

io::InputFile as_file(std::string_view bytes) { return {"fuzzed", bytes, nullptr}; }

/// A refusal must name the file, and be safe to print.
template <class Body>
void allow_refusal(const Body& body) {
  try {
    body();
  } catch (const InvalidArgument& error) {
    const std::string_view message = error.what();
    if (!message.starts_with("fuzzed: ") || printable(message) != message) {
      throw std::logic_error("bad message: " + printable(message));
    }
  }
}

/// Copying a view lets AddressSanitizer see whether it lies inside the file.
void read_values(const Tensor& tensor) {
  if (tensor.numel() > 0) static_cast<void>(tensor.clone());
}

io::ModelFiles model_of(const io::InputFile& file, std::vector<TensorInfo> tensors) {
  io::ModelFiles model;
  model.path = file.path;
  model.add(file, std::move(tensors));
  model.finish();
  return model;
}

void read_tensors(const io::ModelFiles& model) {
  for (const std::string& name : io::list_weights(model)) {
    allow_refusal([&] { read_values(io::view_weight(model, name)); });
  }
}

void read_layer(const io::ModelFiles& model, Layers& layers) {
  allow_refusal([&] {
    const std::vector<int> numbers = io::moe_layers(model);
    const LayerSpec spec = io::describe_layer(model, numbers.empty() ? 0 : numbers.back());
    for (const Tensor* matrix : layer::matrices_of(spec)) read_values(*matrix);
    for (const Tensor* bias : layer::biases_of(spec)) read_values(*bias);
    layers.push_back(spec);
  });
}

/// The sample models, opened once.
const std::vector<io::ModelFiles>& sample_models() {
  static const std::vector<io::ModelFiles> models = [] {
    std::vector<io::ModelFiles> opened;
    for (const samples::Model& sample : samples::all_models()) {
      const auto bytes = std::make_shared<std::string>(samples::safetensors(sample.tensors));
      const io::InputFile file = {"fuzzed", *bytes, bytes};
      opened.push_back(model_of(file, io::read_safetensors(file)));
      opened.back().config = io::read_config(as_file(sample.config));
    }
    return opened;
  }();
  return models;
}

Layers read_safetensors(std::string_view bytes) {
  Layers layers;
  allow_refusal([&] {
    io::ModelFiles model = model_of(as_file(bytes), io::read_safetensors(as_file(bytes)));
    read_tensors(model);
    for (const io::ModelFiles& sample : sample_models()) {
      model.config = sample.config;
      read_layer(model, layers);
    }
  });
  return layers;
}

Layers read_gguf(std::string_view bytes) {
  Layers layers;
  allow_refusal([&] {
    io::GgufHeader header = io::read_gguf(as_file(bytes));
    static_cast<void>(io::read_gguf(as_file(bytes), io::GgufBulk::Keep).keys.to_json());
    io::ModelFiles model = model_of(as_file(bytes), std::move(header.tensors));
    model.is_gguf = true;
    model.config = header.keys;
    read_tensors(model);
    read_layer(model, layers);
  });
  return layers;
}

Layers read_npy(std::string_view bytes) {
  allow_refusal([&] { io::read_npy(as_file(bytes)); });
  return {};
}

/// Both JSON files of a folder: config.json and the shard index.
Layers read_config(std::string_view bytes) {
  allow_refusal([&] {
    for (const io::ShardEntry& entry : io::read_shard_index(as_file(bytes))) {
      if (entry.file.starts_with('/') || entry.file.starts_with("../") || entry.file == ".." ||
          entry.file.find("/../") != std::string::npos) {
        throw std::logic_error("leaves the folder: " + printable(entry.file));
      }
    }
  });
  Layers layers;
  allow_refusal([&] {
    const io::Config config = io::read_config(as_file(bytes));
    static_cast<void>(config.to_json());
    for (io::ModelFiles model : sample_models()) {
      model.config = config;
      read_layer(model, layers);
    }
  });
  return layers;
}

std::vector<std::string> safetensors_seeds() {
  std::vector<std::string> seeds = {
      samples::safetensors({{"a.weight", {1, 16}, "F8_E4M3"}, {"a.weight_scale", {}}}),
      samples::safetensors({{"empty", {0, 3}}})};
  for (const samples::Model& model : samples::all_models()) {
    seeds.push_back(samples::safetensors(model.tensors));
  }
  return seeds;
}

std::vector<std::string> gguf_seeds() {
  return {samples::gguf_model("llama"), samples::gguf_model("deepseek2"),
          samples::gguf_model("gpt-oss")};
}

std::vector<std::string> npy_seeds() {
  const std::string data(48, '\1');
  return {samples::npy("{'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }\n", data),
          samples::npy("{'descr': '>f8', 'fortran_order': True, 'shape': (1, 2, 3)}", data),
          samples::npy(R"({"shape": (), "descr": "|u1", "fortran_order": False})", data)};
}

std::vector<std::string> config_seeds() {
  std::vector<std::string> seeds = {
      "\xef\xbb\xbf{\r\n\"weight_map\": {\"a\": \"./x/model.safetensors\", \"b\": \"y\"}}"};
  for (const samples::Model& model : samples::all_models()) seeds.push_back(model.config);
  return seeds;
}

}  // namespace

const std::array<Target, 4>& targets() {
  static constexpr std::array<Target, 4> kTargets = {{
      {"safetensors", read_safetensors, safetensors_seeds},
      {"gguf", read_gguf, gguf_seeds},
      {"npy", read_npy, npy_seeds},
      {"config", read_config, config_seeds},
  }};
  return kTargets;
}

}  // namespace moemesh::fuzz
