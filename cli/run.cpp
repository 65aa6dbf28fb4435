#include <fmt/core.h>
#include <moemesh/weights.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <set>
#include <utility>

#include "check.h"
#include "commands.h"
#include "mesh.h"
#include "progress.h"
#include "report.h"
#include "synthetic.h"
#include "workload.h"

namespace moemesh::cli {
namespace {

constexpr int64_t kModelTokens = 8;

volatile std::sig_atomic_t held_signal = 0;

/// Holds back Ctrl-C and SIGTERM while it lives, so that neither leaves a temporary file behind.
class HeldSignals {
 public:
  HeldSignals() : interrupt_(std::signal(SIGINT, hold)), terminate_(std::signal(SIGTERM, hold)) {}
  ~HeldSignals() {
    std::signal(SIGINT, interrupt_);
    std::signal(SIGTERM, terminate_);
    if (held_signal != 0) std::raise(held_signal);
  }
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;

 private:
  static void hold(int number) { held_signal = number; }

  void (*interrupt_)(int);
  void (*terminate_)(int);
};

void write_output(const std::string& path, const Tensor& y) {
  // A pipe has no temporary file, and may keep its writer waiting for ever.
  std::error_code ignored;
  std::optional<HeldSignals> held;
  if (!std::filesystem::is_other(path, ignored)) held.emplace();
  save_npy(path, y);
}

Tensor choose_input(const RunOptions& options, const LayerSpec& spec) {
  const LayerOptions& layer = options.layer;
  if (options.input.empty()) {
    const int64_t usual = layer.shape.empty() ? kModelTokens : parse_shape(layer.shape).tokens;
    return random_input(options.tokens.value_or(usual), spec.hidden_size(), layer.seed)
        .to(input_dtype(layer, spec));
  }
  const Tensor x = load_npy(options.input);
  const bool is_float = is_float_format(x.dtype()) || x.dtype() == DType::Float64;
  if (!is_float || x.ndim() == 0 || x.size(-1) != spec.hidden_size()) {
    throw InvalidArgument(fmt::format("{}: expected floats [..., {}]; got {} [{}]", options.input,
                                      spec.hidden_size(), dtype_name(x.dtype()),
                                      joined(x.shape())));
  }
  if (!layer.dtype.empty()) return x.to(parse_dtype(layer.dtype));
  return x.dtype() == DType::Float64 ? x.to(DType::Float32) : x;
}

/// Why work that was meant for a device ran on the CPU.
std::set<std::string> fallbacks(const Trace& trace) {
  std::set<std::string> reasons;
  for (const TraceEvent& event : trace.events()) {
    if (event.fallback) reasons.insert(event.op + ": " + event.fallback_reason);
  }
  return reasons;
}

/// A device rounds the router to 16 bits, and x too unless it hands the routing to the CPU. Either
/// may change a token's experts, so the reference must start from the same values.
std::pair<LayerSpec, Tensor> as_routed(LayerSpec spec, const Tensor& x, const MoeLayer& layer,
                                       const Trace& trace) {
  const Tensor& router = layer.spec().router;
  if (router.device() == Device{}) return {spec, x};
  spec.router = dequantize(spec.router).to(router.dtype());
  const bool on_cpu = std::ranges::any_of(trace.events(), [](const TraceEvent& event) {
    return event.op == "moe_routing_topk" && event.fallback;
  });
  return {spec, on_cpu ? x : x.to(router.dtype())};
}

}  // namespace

int run(const RunOptions& options) {
  apply_options(options.layer, {options.format});
  join_ranks(options.layer);
  for (const std::string& path : {options.output, options.trace}) {
    if (!path.empty() && reports(options.layer)) require_writable(path);
  }
  const LayerSpec spec = choose_layer(options.layer, options.format);
  const Tensor x = choose_input(options, spec);
  const Stopwatch load_clock;
  const MoeLayer layer = load_layer(spec, options.layer);
  const double load_ms = 1e3 * load_clock.seconds();

  const Tensor placed = x.to(parse_device(options.layer.device));
  Trace trace;
  const Stopwatch clock;
  const Tensor y = layer(placed).to(Device{});
  const double ms = 1e3 * clock.seconds();
  trace.stop();
  // All ranks route together.
  const Tensor ids = options.check ? layer.route(placed).first.to(Device{}) : Tensor();
  if (!reports(options.layer)) return 0;

  if (!options.output.empty()) write_output(options.output, y);
  if (!options.trace.empty()) trace.save(options.trace);
  std::optional<Check> check;
  if (options.check) {
    const auto [routed_spec, routed_x] = as_routed(spec, x, layer, trace);
    check = check_result(routed_spec, routed_x, ids, y,
                         options.tolerance.value_or(promised_error(layer.spec(), x.dtype())));
  }

  if (options.json) {
    Json report = {{"layer", layer_json(spec)},
                   {"shape", x.shape()},
                   {"dtype", dtype_name(x.dtype())},
                   {"device", options.layer.device},
                   {"isa", cpu_info().isa},
                   {"threads", num_threads()},
                   {"packed", options.layer.pack != "off"},
                   {"fallbacks", fallbacks(trace)},
                   {"load_ms", load_ms},
                   {"ms", ms}};
    if (!options.layer.mesh.empty()) {
      report["mesh"] = mesh_json(parse_mesh(options.layer.mesh), layer.plan());
      report["bytes_sent"] = trace.bytes_sent();
    }
    if (check) report["check"] = check_json(*check);
    print_json(report);
  } else {
    print_layer(spec);
    print_field("input", fmt::format("{} [{}]", dtype_name(x.dtype()), joined(x.shape())));
    print_field("device", placement_text(options.layer));
    if (!options.layer.mesh.empty()) {
      print_mesh(parse_mesh(options.layer.mesh), layer.plan());
      print_field("sent", bytes_text(trace.bytes_sent()) + " by rank 0");
    }
    for (const std::string& reason : fallbacks(trace)) print_field("on the CPU", reason);
    print_field("time", fmt::format("{:.3f} ms, after {:.1f} ms of loading", ms, load_ms));
    if (!options.output.empty()) print_field("output", options.output);
    if (check) print_check(*check);
  }
  return check && !check->passed() ? 1 : 0;
}

}  // namespace moemesh::cli
