#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <set>

#include "commands.h"
#include "mesh.h"
#include "progress.h"
#include "report.h"
#include "synthetic.h"
#include "workload.h"

namespace moemesh::cli {
namespace {

constexpr size_t kLeastCalls = 3;
constexpr int64_t kInputPoolTokens = 1024;

struct Timing {
  int64_t tokens = 0;
  size_t calls = 0;
  double seconds = 0;
  double spread = 0;
  double bytes = 0;
  double operations = 0;
  int64_t bytes_sent = 0;

  [[nodiscard]] double share_of(const Roofline& limits) const {
    return std::max(bytes / limits.bytes_per_second, operations / limits.ops_per_second) / seconds;
  }
};

double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  const double place = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(place);
  const double above = values[std::min(below + 1, values.size() - 1)];
  return values[below] + (place - static_cast<double>(below)) * (above - values[below]);
}

/// The sum of `measure` over an expert's matrices, for one of the experts that `weights` hold.
double per_expert(const ExpertWeights& weights, int64_t (Tensor::*measure)() const) {
  int64_t total = 0;
  for (const Tensor& weight : {weights.gate, weights.up, weights.down}) {
    if (weight.defined()) total += (weight.*measure)() / weight.size(0);
  }
  return static_cast<double>(total);
}

/// The bytes of the experts that x touches.
double bytes_touched(const MoeLayer& layer, const Tensor& x) {
  const Tensor ids = layer.route(x).first.to(Device{}).contiguous();
  const std::set<int32_t> experts(ids.data<int32_t>(), ids.data<int32_t>() + ids.numel());
  return static_cast<double>(experts.size()) * per_expert(layer.spec().experts, &Tensor::nbytes) +
         per_expert(layer.spec().shared, &Tensor::nbytes);
}

Timing time_layer(const MoeLayer& layer, int64_t tokens, DType dtype, const BenchOptions& options) {
  const LayerSpec& spec = layer.spec();
  const int64_t batches = std::max<int64_t>(kInputPoolTokens / tokens, 1);
  const Tensor inputs = random_input(batches * tokens, spec.hidden_size(), options.layer.seed);
  Progress progress(fmt::format("timing T = {}", tokens));
  std::vector<double> seconds;
  std::vector<double> bytes;
  int64_t bytes_sent = 0;
  const std::optional<ProcessMesh> mesh = mesh_of(options.layer);
  // The slowest rank counts, and all ranks must stop after the same call.
  const auto longest = [&](double own) { return std::ranges::max(from_all_ranks(mesh, own)); };
  const Stopwatch row_clock;
  // Call 0 warms up. Fresh tokens choose other experts, so that decode reads memory, not the cache.
  for (int64_t call = 0;
       longest(row_clock.seconds()) < options.seconds || seconds.size() < kLeastCalls; ++call) {
    const int64_t first = call % batches * tokens;
    const Tensor x = inputs.slice(0, first, first + tokens).to(dtype).to(spec.router.device());
    if (call == 0) {
      const Trace trace;
      layer(x);
      bytes_sent = trace.bytes_sent();
      continue;
    }
    const Stopwatch clock;
    const Tensor y = layer(x).to(Device{});
    const double elapsed = longest(clock.seconds());
    seconds.push_back(elapsed);
    if (call <= batches) bytes.push_back(bytes_touched(layer, x));
    if (!reports(options.layer)) continue;
    progress.update(
        static_cast<int64_t>(1e3 * row_clock.seconds()),
        static_cast<int64_t>(1e3 * std::max(options.seconds, (kLeastCalls + 1) * elapsed)));
  }
  const double median = quantile(seconds, 0.5);
  const double products =
      static_cast<double>(spec.top_k) * per_expert(spec.experts, &Tensor::numel) +
      per_expert(spec.shared, &Tensor::numel);
  return {.tokens = tokens,
          .calls = seconds.size(),
          .seconds = median,
          .spread = (quantile(seconds, 0.75) - quantile(seconds, 0.25)) / (2 * median),
          .bytes = quantile(bytes, 0.5),
          .operations = 2 * products * static_cast<double>(tokens),
          .bytes_sent = bytes_sent};
}

Json timing_json(const Timing& timing, const std::optional<Roofline>& limits) {
  return {{"tokens", timing.tokens},
          {"calls", timing.calls},
          {"ms", 1e3 * timing.seconds},
          {"spread", timing.spread},
          {"gb_per_second", timing.bytes / timing.seconds / 1e9},
          {"gflop_per_second", timing.operations / timing.seconds / 1e9},
          {"bytes_sent", timing.bytes_sent},
          {"roofline_share", limits ? Json(timing.share_of(*limits)) : Json()}};
}

void print_heading(const MoeLayer& layer, DType dtype, const LayerOptions& options,
                   const std::optional<Roofline>& limits) {
  print_layer(layer.spec());
  print_field("input", dtype_name(dtype));
  print_field("device", placement_text(options));
  if (!options.mesh.empty()) print_mesh(parse_mesh(options.mesh), layer.plan());
  if (limits) {
    print_field("limits",
                fmt::format("{:.1f} GB/s read, {:.0f} GFLOP/s peak", limits->bytes_per_second / 1e9,
                            limits->ops_per_second / 1e9));
  }
  fmt::print("\n{:>8}{:>12}{:>8}{:>9}{:>10}{:>10}\n", "T", "ms", "spread", "GB/s", "GFLOP/s",
             "roofline");
  std::fflush(stdout);
}

void print_timing(const Timing& timing, const std::optional<Roofline>& limits) {
  const double share = limits ? timing.share_of(*limits) : 0;
  const bool cached = limits && timing.bytes / timing.seconds > 1.1 * limits->bytes_per_second;
  fmt::print("{:>8}{:>12.3f}{:>7.0f}%{:>9.1f}{:>10.1f}{:>10}{}\n", timing.tokens,
             1e3 * timing.seconds, 100 * timing.spread, timing.bytes / timing.seconds / 1e9,
             timing.operations / timing.seconds / 1e9,
             limits ? fmt::format("{:.0f}%", 100 * share) : "-",
             cached ? "  (from the cache)" : "");
  std::fflush(stdout);
}

bool prints_text(const BenchOptions& options) { return !options.json && reports(options.layer); }

/// Times one format, printing as it goes unless the report is JSON.
Json bench_format(const BenchOptions& options, const std::string& format) {
  const MoeLayer layer = load_layer(choose_layer(options.layer, format), options.layer);
  const LayerSpec& spec = layer.spec();
  const DType dtype = input_dtype(options.layer, spec);
  Json result = {{"layer", layer_json(spec)}, {"dtype", dtype_name(dtype)}, {"limits", nullptr}};
  std::optional<Roofline> limits;
  if (spec.router.device().backend == Backend::Cpu) {
    limits = measure_roofline(spec.experts.up.dtype(), dtype);
    for (double* limit : {&limits->bytes_per_second, &limits->ops_per_second}) {
      const std::vector<double> each = from_all_ranks(mesh_of(options.layer), *limit);
      *limit = std::accumulate(each.begin(), each.end(), 0.0);
    }
    result["limits"] = {{"gb_per_second", limits->bytes_per_second / 1e9},
                        {"gflop_per_second", limits->ops_per_second / 1e9}};
  }
  if (!options.layer.mesh.empty()) {
    result["mesh"] = mesh_json(parse_mesh(options.layer.mesh), layer.plan());
  }
  if (prints_text(options)) print_heading(layer, dtype, options.layer, limits);
  for (const int64_t tokens : options.tokens) {
    const Timing timing = time_layer(layer, tokens, dtype, options);
    result["rows"].push_back(timing_json(timing, limits));
    if (prints_text(options)) print_timing(timing, limits);
  }
  return result;
}

}  // namespace

int bench(const BenchOptions& options) {
  apply_options(options.layer, options.formats);
  join_ranks(options.layer);
  Json results = Json::array();
  for (const std::string& format : options.formats) {
    if (prints_text(options) && !results.empty()) fmt::print("\n");
    results.push_back(bench_format(options, format));
  }
  if (options.json && reports(options.layer)) {
    print_json({{"device", options.layer.device},
                {"isa", cpu_info().isa},
                {"threads", num_threads()},
                {"packed", options.layer.pack != "off"},
                {"results", results}});
  }
  return 0;
}

}  // namespace moemesh::cli
