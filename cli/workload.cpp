#include "workload.h"

#include <fmt/core.h>

#include <algorithm>

#include "mesh.h"
#include "progress.h"
#include "synthetic.h"

namespace moemesh::cli {
namespace {

void check_format(const std::string& name, const LayerShape& shape) {
  const DType format = weight_format(name);
  checking("--shape", [&] {
    Tensor::view(nullptr, {shape.experts, shape.width, shape.hidden}, format);
    Tensor::view(nullptr, {shape.experts, shape.hidden, shape.width}, format);
  });
}

void note_fast_layout(const ExpertWeights& experts) {
  double held = 0;
  double compact = 0;
  for (const Tensor& weight : {experts.gate, experts.up, experts.down}) {
    if (weight.layout() != Layout::Fast) continue;
    held += static_cast<double>(weight.nbytes());
    compact += static_cast<double>(weight.storage().in(Layout::Packed).value_bytes(weight.shape()));
  }
  if (held == 0) return;
  fmt::print(stderr,
             "moemesh: the fast layout takes {:.1f} MiB where --pack compact takes {:.1f}\n",
             held / (1 << 20), compact / (1 << 20));
}

}  // namespace

// By its name, since "int8" parses as plain integers.
DType weight_format(const std::string& name) {
  const DType parsed = checking("--format", [&] { return parse_dtype(name); });
  for (const KernelChoice& kernel : cpu_info().kernels) {
    if (dtype_name(kernel.format) == dtype_name(parsed)) return kernel.format;
  }
  throw UsageError(fmt::format("--format: {} is no weight format; see `moemesh info`", name));
}

void apply_options(const LayerOptions& options, const std::vector<std::string>& formats) {
  if (options.model.empty() && options.shape.empty()) {
    throw UsageError("name a MODEL, or ask for random weights with --shape small");
  }
  checking("--device", [&] { parse_device(options.device); });
  checking("--threads", [&] { set_num_threads(options.threads); });
  set_exact_activations(options.exact);
  set_batch_invariant(options.batch_invariant);
  if (options.shape.empty()) return;
  for (const std::string& format : formats) check_format(format, parse_shape(options.shape));
}

LayerSpec choose_layer(const LayerOptions& options, const std::string& format) {
  if (options.shape.empty()) return model_layer(Checkpoint::open(options.model), options.layer);
  return random_layer(parse_shape(options.shape), weight_format(format), options.seed);
}

LayerSpec model_layer(const Checkpoint& checkpoint, std::optional<int> number) {
  if (number) return describe_layer(checkpoint, *number);
  const std::vector<int> layers = moe_layers(checkpoint);
  for (const int layer : layers) {
    // The command has no token ids to route by.
    LayerSpec spec = describe_layer(checkpoint, layer);
    if (!spec.token_experts.defined()) return spec;
  }
  return describe_layer(checkpoint, layers.empty() ? 0 : layers.front());
}

MoeLayer load_layer(const LayerSpec& spec, const LayerOptions& options) {
  Progress progress("loading the layer");
  LoadOptions load;
  load.pack = options.pack != "off";
  if (options.pack == "fast") load.layout = Layout::Fast;
  if (options.pack == "auto") load.layout.reset();
  load.device = parse_device(options.device);
  load.mesh = mesh_of(options);
  load.plan = options.plan;
  load.machine = options.machine.over();
  if (reports(options)) {
    load.progress = [&progress](int64_t done, int64_t total) { progress.update(done, total); };
  }
  MoeLayer layer(spec, load);
  if (reports(options)) note_fast_layout(layer.spec().experts);
  return layer;
}

DType input_dtype(const LayerOptions& options, const LayerSpec& spec) {
  if (!options.dtype.empty()) return parse_dtype(options.dtype);
  // Ascend's cube unit multiplies operands of one dtype.
  const DType weights = spec.experts.up.dtype();
  const bool on_cpu = parse_device(options.device).backend == Backend::Cpu;
  return !on_cpu && is_float_format(weights) ? weights : DType::Float32;
}

std::string placement_text(const LayerOptions& options) {
  if (parse_device(options.device).backend != Backend::Cpu) return options.device;
  return fmt::format("cpu ({}), {} thread{}, {}", cpu_info().isa, num_threads(),
                     num_threads() == 1 ? "" : "s", options.pack == "off" ? "in place" : "packed");
}

}  // namespace moemesh::cli
