// Layouts, reshards, bytes and memory for an op or a layer on a mesh. No ranks are started.
#include <fmt/core.h>

#include <algorithm>

#include "commands.h"
#include "mesh.h"
#include "report.h"
#include "synthetic.h"
#include "workload.h"

namespace moemesh::cli {
namespace {

/// The text up to the first `separator`, which is taken off the front of `text`.
std::string take_until(std::string& text, char separator) {
  const size_t end = text.find(separator);
  std::string head = text.substr(0, end);
  text.erase(0, end == std::string::npos ? end : end + 1);
  return head;
}

/// Nothing unless `text` is integers with commas between them.
std::optional<Shape> parse_integers(const std::string& text) {
  const Json list = Json::parse(text.starts_with('[') ? text : '[' + text + ']', nullptr, false);
  const auto is_integer = [](const Json& item) { return item.is_number_integer(); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_integer)) return std::nullopt;
  return list.get<Shape>();
}

SpmdInput parse_input(std::string text) {
  SpmdInput input;
  if (text.find('=') != std::string::npos) input.name = take_until(text, '=');
  if (text == "none") return input;
  const std::string shape = take_until(text, ':');
  std::string sizes = shape;
  std::replace(sizes.begin(), sizes.end(), 'x', ',');
  input.shape = parse_integers(sizes);
  if (!input.shape) throw InvalidArgument("expected a shape such as 64x32; got '" + shape + "'");
  const std::string placements = take_until(text, ':');
  if (!placements.empty()) input.placements = parse_placements(placements);
  if (!text.empty()) input.dtype = parse_dtype(text);
  return input;
}

SpmdAttribute parse_attribute(const std::string& text) {
  const Json value = Json::parse(text, nullptr, false);
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  if (const std::optional<Shape> integers = parse_integers(text)) return *integers;
  return text;
}

Json steps_json(const std::vector<SpmdStep>& steps) {
  Json list = Json::array();
  for (const SpmdStep& step : steps) {
    list.push_back({{"name", step.name}, {"bytes_sent", step.bytes_sent}});
  }
  return list;
}

std::string steps_text(const std::vector<SpmdStep>& steps) {
  Json parts = Json::array();
  for (const auto& [name, bytes] : steps) {
    parts.push_back(bytes == 0 ? name : name + " " + bytes_text(bytes));
  }
  return joined(parts);
}

Json tensor_json(const SpmdTensor& tensor) {
  return {{"name", tensor.name},
          {"shape", tensor.shape},
          {"dtype", dtype_name(tensor.dtype)},
          {"from", placements_text(tensor.given)},
          {"placements", placements_text(tensor.placements)},
          {"reshard", steps_json(tensor.reshard)},
          {"bytes_per_rank", tensor.local_bytes}};
}

Json tensors_json(const std::vector<SpmdTensor>& tensors) {
  Json list = Json::array();
  for (const SpmdTensor& tensor : tensors) list.push_back(tensor_json(tensor));
  return list;
}

void print_tensors(const std::vector<SpmdTensor>& tensors) {
  constexpr const char* kRow = "{:<15}{:<28}{:>9}  {}\n";
  fmt::print("\n");
  fmt::print(fmt::runtime(kRow), "tensor", "whole", "per rank", "placements");
  for (const SpmdTensor& tensor : tensors) {
    std::string placements = placements_text(tensor.placements);
    if (!tensor.reshard.empty()) {
      placements = fmt::format("{} -> {} by {}", placements_text(tensor.given), placements,
                               steps_text(tensor.reshard));
    }
    fmt::print(fmt::runtime(kRow), tensor.name,
               fmt::format("{} [{}]", dtype_name(tensor.dtype), joined(tensor.shape)),
               bytes_text(tensor.local_bytes), placements);
  }
  fmt::print("\n");
}

void explain_op(const ExplainOptions& options, const MeshShape& mesh) {
  std::vector<SpmdInput> given;
  given.reserve(options.inputs.size());
  for (const std::string& text : options.inputs) {
    given.push_back(checking("--input", [&] { return parse_input(text); }));
  }
  std::map<std::string, SpmdAttribute> attributes;
  for (std::string text : options.attributes) {
    if (text.find('=') == std::string::npos || text.ends_with('=')) {
      throw UsageError(fmt::format("--attr: expected NAME=VALUE; got '{}'", text));
    }
    const std::string name = take_until(text, '=');
    if (!attributes.emplace(name, parse_attribute(text)).second) {
      throw UsageError(fmt::format("--attr: {} is given twice", name));
    }
  }
  set_batch_invariant(options.layer.batch_invariant);
  const SpmdResult result = checking("--op", [&] {
    return infer_spmd(options.op, mesh.sizes, given, attributes, options.tie_break);
  });
  std::vector<SpmdTensor> inputs;
  for (const std::optional<SpmdTensor>& input : result.inputs) {
    if (input) inputs.push_back(*input);
  }
  std::vector<SpmdTensor> all = inputs;
  all.insert(all.end(), result.outputs.begin(), result.outputs.end());
  int64_t sent = 0;
  int64_t held = 0;
  for (const SpmdTensor& tensor : all) {
    held += tensor.local_bytes;
    for (const SpmdStep& step : tensor.reshard) sent += step.bytes_sent;
  }
  if (options.json) {
    return print_json({{"op", options.op},
                       {"mesh", mesh_json(mesh, {})},
                       {"has_rule", result.has_rule},
                       {"inputs", tensors_json(inputs)},
                       {"outputs", tensors_json(result.outputs)},
                       {"exchange_dims", result.exchange_dims},
                       {"memory_per_rank", held},
                       {"bytes_sent_per_rank", sent}});
  }
  print_field("op", options.op + (result.has_rule ? "" : ", which has no rule and replicates"));
  print_mesh(mesh, {});
  print_tensors(all);
  if (!result.exchange_dims.empty()) {
    print_field("exchange", fmt::format("tokens also travel along mesh dims [{}], as the ids say",
                                        joined(result.exchange_dims)));
  }
  print_field("memory", bytes_text(held) + " per rank");
  print_field("sent", bytes_text(sent) + " per rank, to reshard the inputs");
}

/// The shapes and formats of random_layer's result, without its data.
LayerSpec outline_of(const LayerShape& shape, DType format) {
  LayerSpec spec;
  spec.family = "random";
  spec.top_k = shape.top_k;
  spec.router = Tensor::view(nullptr, {shape.experts, shape.hidden},
                             is_float_format(format) ? format : DType::Float32);
  spec.experts.gate = Tensor::view(nullptr, {shape.experts, shape.width, shape.hidden}, format);
  spec.experts.up = spec.experts.gate;
  spec.experts.down = Tensor::view(nullptr, {shape.experts, shape.hidden, shape.width}, format);
  return spec;
}

void explain_model(const ExplainOptions& options, const MeshShape& mesh) {
  const LayerOptions& layer = options.layer;
  if (layer.model.empty() && layer.shape.empty())
    throw UsageError("name a MODEL, a --shape or an --op");
  apply_options(layer, {options.format});
  LayerPlanOptions call{.plan = layer.plan, .machine = layer.machine.over()};
  if (!layer.dtype.empty()) call.x_dtype = parse_dtype(layer.dtype);
  if (!layer.shape.empty()) call.tokens = parse_shape(layer.shape).tokens;
  call.tokens = options.tokens.value_or(call.tokens);

  LayerSpec spec;
  std::vector<LayerSpec> layers;
  if (layer.shape.empty()) {
    const Checkpoint checkpoint = Checkpoint::open(layer.model);
    spec = model_layer(checkpoint, layer.layer);
    for (const int number : moe_layers(checkpoint))
      layers.push_back(describe_layer(checkpoint, number));
  } else {
    spec = layers.emplace_back(outline_of(parse_shape(layer.shape), parse_dtype(options.format)));
  }
  const LayerPlan plan = explain_layer(spec, mesh, call);
  int64_t model_bytes = 0;
  for (const LayerSpec& each : layers) {
    model_bytes += explain_layer(each, mesh, call).weight_bytes_per_rank();
  }

  if (options.json) {
    return print_json({{"layer", layer_json(spec)},
                       {"mesh", mesh_json(mesh, plan.roles)},
                       {"weights", tensors_json(plan.weights)},
                       {"x", tensor_json(plan.x)},
                       {"exchange", steps_json(plan.exchange)},
                       {"y", tensor_json(plan.y)},
                       {"memory_per_rank", plan.weight_bytes_per_rank()},
                       {"bytes_sent_per_rank", plan.bytes_sent_per_rank()},
                       {"estimated_seconds", plan.time.seconds()},
                       {"bound", plan.time.bound()},
                       {"moe_layers", layers.size()},
                       {"all_layers_memory_per_rank", model_bytes}});
  }
  print_layer(spec);
  print_mesh(mesh, plan.roles);
  std::vector<SpmdTensor> tensors = plan.weights;
  tensors.insert(tensors.end(), {plan.x, plan.y});
  print_tensors(tensors);
  if (!plan.exchange.empty()) {
    print_field("exchange", steps_text(plan.exchange) + ", expected under uniform routing");
  }
  print_field("memory", bytes_text(plan.weight_bytes_per_rank()) + " of weights per rank");
  if (layers.size() > 1) {
    print_field("model", fmt::format("{} per rank for all {} MoE layers", bytes_text(model_bytes),
                                     layers.size()));
  }
  print_field("sent", fmt::format("{} per rank for {} tokens",
                                  bytes_text(plan.bytes_sent_per_rank()), call.tokens));
  print_field("time", fmt::format("an estimated {:.3g} ms, bound by {}", 1e3 * plan.time.seconds(),
                                  plan.time.bound()));
}

}  // namespace

int explain(const ExplainOptions& options) {
  const MeshShape mesh = checking("--mesh", [&] { return parse_mesh(options.layer.mesh); });
  if (options.op.empty()) {
    explain_model(options, mesh);
  } else {
    explain_op(options, mesh);
  }
  return 0;
}

}  // namespace moemesh::cli
