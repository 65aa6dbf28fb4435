// Times by the method of bench/README.md, so that a row here agrees with one of bench/compare.py.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>
#include <set>
#include <span>
#include <utility>

#include "commands.h"
#include "mesh.h"
#include "progress.h"
#include "report.h"
#include "synthetic.h"
#include "workload.h"

namespace moemesh::cli {
namespace {

constexpr size_t kLeastRounds = 3;
constexpr int64_t kTokensPerTurn = 24;
constexpr int64_t kInputPoolTokens = 1024;

struct Timing {
  int64_t tokens = 0;
  size_t calls = 0;
  size_t rounds = 0;
  double seconds = 0;
  double spread = 0;
  double bytes = 0;
  double operations = 0;
  int64_t bytes_sent = 0;

  [[nodiscard]] double share_of(const Roofline& limits) const {
    return std::max(bytes / limits.bytes_per_second, operations / limits.ops_per_second) / seconds;
  }
  [[nodiscard]] bool exceeds(const std::optional<Roofline>& limits) const {
    return limits && share_of(*limits) > 1;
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

/// One batch of random tokens after another.
class Batches {
 public:
  Batches(const MoeLayer& layer, int64_t tokens, DType dtype, uint64_t seed)
      : spec_(layer.spec()),
        tokens_(tokens),
        count_(std::max<int64_t>(kInputPoolTokens / tokens, 1)),
        inputs_(random_input(count_ * tokens, spec_.hidden_size(), seed).to(dtype)),
        ids_(layer.route(inputs_.to(spec_.router.device())).first.to(Device{}).contiguous()) {}

  /// A copy, which is in the cache as the result of a model's previous op would be.
  Tensor next() {
    before_ = std::exchange(current_, tokens_ == 1 ? least_recent() : (current_ + 1) % count_);
    const int64_t first = current_ * tokens_;
    return inputs_.slice(0, first, first + tokens_).clone().to(spec_.router.device());
  }

  /// Of the experts that the last batch touches.
  [[nodiscard]] double bytes() const {
    const std::set<int32_t> experts(ids_of(current_).begin(), ids_of(current_).end());
    return static_cast<double>(experts.size()) * per_expert(spec_.experts, &Tensor::nbytes) +
           per_expert(spec_.shared, &Tensor::nbytes);
  }

 private:
  [[nodiscard]] std::span<const int32_t> ids_of(int64_t batch) const {
    const int64_t length = ids_.numel() / count_;
    return {ids_.data<int32_t>() + batch * length, static_cast<size_t>(length)};
  }

  /// One token's experts may fit in the cache, so the next avoids those of the last two.
  [[nodiscard]] int64_t least_recent() const {
    std::set<int32_t> recent(ids_of(current_).begin(), ids_of(current_).end());
    recent.insert(ids_of(before_).begin(), ids_of(before_).end());
    std::array<int64_t, 32> candidates{};
    std::iota(candidates.begin(), candidates.end(), current_ + 1);
    const auto shared = [&](int64_t batch) {
      return std::ranges::count_if(ids_of(batch % count_),
                                   [&](int32_t id) { return recent.contains(id); });
    };
    return std::ranges::min(candidates, {}, shared) % count_;
  }

  const LayerSpec& spec_;
  int64_t tokens_;
  int64_t count_;
  Tensor inputs_;
  Tensor ids_;
  int64_t current_ = 0;
  int64_t before_ = 0;
};

/// The limits of all ranks together, from probes between the rounds. Only a CPU has them.
class Probes {
 public:
  Probes(const LayerSpec& spec, DType dtype, std::optional<ProcessMesh> mesh)
      : spec_(spec), dtype_(dtype), mesh_(std::move(mesh)) {}

  void take() {
    if (spec_.router.device().backend != Backend::Cpu) return;
    const Roofline own = measure_roofline(spec_.experts.up.dtype(), dtype_);
    bandwidths_.push_back(total(own.bytes_per_second));
    peaks_.push_back(total(own.ops_per_second));
  }

  [[nodiscard]] std::optional<Roofline> medians() const {
    if (peaks_.empty()) return std::nullopt;
    return Roofline{quantile(bandwidths_, 0.5), quantile(peaks_, 0.5)};
  }

 private:
  [[nodiscard]] double total(double own) const {
    const std::vector<double> each = from_all_ranks(mesh_, own);
    return std::accumulate(each.begin(), each.end(), 0.0);
  }

  const LayerSpec& spec_;
  DType dtype_;
  std::optional<ProcessMesh> mesh_;
  std::vector<double> bandwidths_;
  std::vector<double> peaks_;
};

int64_t bytes_sent_by(const MoeLayer& layer, const Tensor& x) {
  const Trace trace;
  layer(x);
  return trace.bytes_sent();
}

Timing time_layer(const MoeLayer& layer, int64_t tokens, DType dtype, const BenchOptions& options,
                  Probes& probes) {
  Progress progress(fmt::format("timing T = {}", tokens));
  Batches batches(layer, tokens, dtype, options.layer.seed);
  const std::optional<ProcessMesh> mesh = mesh_of(options.layer);
  // The slowest rank counts, and all ranks must stop after the same call.
  const auto longest = [&](double own) { return std::ranges::max(from_all_ranks(mesh, own)); };
  const int64_t bytes_sent = bytes_sent_by(layer, batches.next());  // also the warm-up
  const auto calls_per_turn = static_cast<size_t>(std::max<int64_t>(kTokensPerTurn / tokens, 1));
  std::vector<double> turns;
  std::vector<double> bytes;
  const Stopwatch row_clock;
  while (longest(row_clock.seconds()) < options.seconds || turns.size() < kLeastRounds) {
    std::vector<double> calls;
    double spent = 0;
    // A simulated device may need the whole row's time for one call.
    while (calls.size() < calls_per_turn && spent <= options.seconds) {
      const Tensor x = batches.next();
      const Stopwatch clock;
      const Tensor y = layer(x).to(Device{});
      spent += calls.emplace_back(longest(clock.seconds()));
      bytes.push_back(batches.bytes());
    }
    turns.push_back(quantile(calls, 0.5));
    probes.take();
    if (!reports(options.layer)) continue;
    progress.update(static_cast<int64_t>(1e3 * row_clock.seconds()),
                    static_cast<int64_t>(1e3 * std::max(options.seconds, kLeastRounds * spent)));
  }
  const LayerSpec& spec = layer.spec();
  const double median = quantile(turns, 0.5);
  const double products =
      static_cast<double>(spec.top_k) * per_expert(spec.experts, &Tensor::numel) +
      per_expert(spec.shared, &Tensor::numel);
  return {.tokens = tokens,
          .calls = bytes.size(),
          .rounds = turns.size(),
          .seconds = median,
          .spread = (quantile(turns, 0.75) - quantile(turns, 0.25)) / (2 * median),
          .bytes = quantile(bytes, 0.5),
          .operations = 2 * products * static_cast<double>(tokens),
          .bytes_sent = bytes_sent};
}

Json timing_json(const Timing& timing, const std::optional<Roofline>& limits) {
  return {{"tokens", timing.tokens},
          {"calls", timing.calls},
          {"rounds", timing.rounds},
          {"ms", 1e3 * timing.seconds},
          {"spread", timing.spread},
          {"gb_per_second", timing.bytes / timing.seconds / 1e9},
          {"gflop_per_second", timing.operations / timing.seconds / 1e9},
          {"bytes_sent", timing.bytes_sent},
          {"roofline_share", limits ? Json(timing.share_of(*limits)) : Json()},
          {"mismeasured", timing.exceeds(limits)}};
}

void print_heading(const MoeLayer& layer, DType dtype, const LayerOptions& options) {
  print_layer(layer.spec());
  print_field("input", dtype_name(dtype));
  print_field("device", placement_text(options));
  if (!options.mesh.empty()) print_mesh(parse_mesh(options.mesh), layer.plan());
  fmt::print("\n{:>8}{:>12}{:>8}{:>9}{:>10}{:>10}\n", "T", "ms", "spread", "GB/s", "GFLOP/s",
             "roofline");
  std::fflush(stdout);
}

void print_timings(const std::vector<Timing>& timings, const std::optional<Roofline>& limits) {
  for (const Timing& timing : timings) {
    fmt::print("{:>8}{:>12.3f}{:>7.0f}%{:>9.1f}{:>10.1f}{:>10}{}\n", timing.tokens,
               1e3 * timing.seconds, 100 * timing.spread, timing.bytes / timing.seconds / 1e9,
               timing.operations / timing.seconds / 1e9,
               limits ? fmt::format("{:.0f}%", 100 * timing.share_of(*limits)) : "-",
               timing.exceeds(limits) ? "  (mismeasured, or from the cache)" : "");
  }
  if (limits) {
    fmt::print("\n");
    print_field("limits",
                fmt::format("{:.1f} GB/s read, {:.0f} GFLOP/s peak", limits->bytes_per_second / 1e9,
                            limits->ops_per_second / 1e9));
  }
  std::fflush(stdout);
}

bool prints_text(const BenchOptions& options) { return !options.json && reports(options.layer); }

/// Times one format, and prints it unless the report is JSON.
Json bench_format(const BenchOptions& options, const std::string& format) {
  const MoeLayer layer = load_layer(choose_layer(options.layer, format), options.layer);
  const LayerSpec& spec = layer.spec();
  const DType dtype = input_dtype(options.layer, spec);
  Json result = {{"layer", layer_json(spec)}, {"dtype", dtype_name(dtype)}, {"limits", nullptr}};
  if (!options.layer.mesh.empty()) {
    result["mesh"] = mesh_json(parse_mesh(options.layer.mesh), layer.plan());
  }
  if (prints_text(options)) print_heading(layer, dtype, options.layer);
  Probes probes(spec, dtype, mesh_of(options.layer));
  std::vector<Timing> timings;
  timings.reserve(options.tokens.size());
  for (const int64_t tokens : options.tokens) {
    timings.push_back(time_layer(layer, tokens, dtype, options, probes));
  }
  const std::optional<Roofline> limits = probes.medians();
  if (limits) {
    result["limits"] = {{"gb_per_second", limits->bytes_per_second / 1e9},
                        {"gflop_per_second", limits->ops_per_second / 1e9}};
  }
  for (const Timing& timing : timings) result["rows"].push_back(timing_json(timing, limits));
  if (prints_text(options)) print_timings(timings, limits);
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
