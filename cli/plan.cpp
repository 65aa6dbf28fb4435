// Whether a model fits on some ranks, and how fast `moemesh llama` would serve it there.
#include <fmt/core.h>

#include "commands.h"
#include "report.h"
#include "workload.h"

namespace moemesh::cli {
namespace {

/// What is not given is this machine's, as if each rank had one like it.
Machine machine_for(const PlanOptions& options, DType format) {
  // Of the peak rate, as docs/performance.md measures it for a prompt.
  constexpr double kSustainedShare = 0.58;
  const MachineOptions& given = options.machine;
  Machine machine = given.over({.latency = 1e-6});
  if (given.flops && given.bandwidth) return machine;
  checking("--threads", [&] { set_num_threads(options.threads); });
  const Roofline limits = measure_roofline(format);
  machine.flops = given.flops.value_or(kSustainedShare * limits.ops_per_second);
  machine.bandwidth = given.bandwidth.value_or(limits.bytes_per_second);
  return machine;
}

Json estimate_json(const Estimate& time) {
  return {{"compute", time.compute},
          {"memory", time.memory},
          {"link", time.link},
          {"latency", time.latency}};
}

std::string speed_text(const Estimate& full, const Estimate& empty, int64_t tokens) {
  const auto speed = [&](const Estimate& time) {
    const double rate = static_cast<double>(tokens) / time.seconds();
    return fmt::format("{:.{}f}", rate, rate < 10 ? 2 : rate < 100 ? 1 : 0);
  };
  return fmt::format("about {} tokens/s with the context full, bound by {}; {} with it empty",
                     speed(full), full.bound(), speed(empty));
}

std::string fit_text(const ModelPlan& plan) {
  if (plan.least_ranks == 0) return plan.fits ? "yes" : "no, on no number of such ranks";
  return fmt::format("{}; it needs {} such rank{}", plan.fits ? "yes" : "no", plan.least_ranks,
                     plan.least_ranks == 1 ? "" : "s");
}

/// Ranks that need the same share a line.
void print_ranks(const ModelPlan& plan) {
  constexpr int kMostLines = 8;
  int lines = 0;
  for (size_t first = 0, last = 0; first < plan.bytes.size(); first = ++last) {
    if (++lines > kMostLines) return print_field("...", "--json lists every rank");
    while (last + 1 < plan.bytes.size() && plan.bytes[last + 1] == plan.bytes[first]) ++last;
    print_field(
        first == last ? fmt::format("rank {}", first) : fmt::format("ranks {}-{}", first, last),
        fmt::format("{}, with {} of experts", bytes_text(plan.bytes[first]),
                    bytes_text(plan.expert_bytes[first])));
  }
}

}  // namespace

int plan(const PlanOptions& options) {
  if (!options.format.empty()) checking("--format", [&] { check_model_format(options.format); });
  const ModelOutline model = outline_model(options.model, options.format);
  const Tensor& up = model.experts.front().up;
  const int64_t memory = options.memory ? std::llround(*options.memory) : available_memory();
  ModelPlanOptions asked{.memory = Shape(options.ranks, memory),
                         .plan = options.plan,
                         .context = options.context,
                         .slots = options.slots,
                         .cache = parse_dtype(options.cache),
                         .machine = machine_for(options, up.dtype())};
  if (options.pack != "auto") asked.layout = options.pack == "fast" ? Layout::Fast : Layout::Packed;
  const ModelPlan plan = plan_model(model, asked);
  const Machine& machine = asked.machine;
  const auto slots = static_cast<double>(options.slots);

  if (options.json) {
    print_json(
        {{"fits", plan.fits},
         {"plan", plan.name},
         {"format", dtype_name(up.dtype())},
         {"memory", memory},
         {"bytes_per_rank", plan.bytes},
         {"expert_bytes_per_rank", plan.expert_bytes},
         {"other_weight_bytes", model.embedding.bytes + model.head.bytes + model.others.bytes},
         {"cache_bytes", plan.cache_bytes},
         {"least_ranks", plan.least_ranks == 0 ? Json() : Json(plan.least_ranks)},
         {"tokens_per_second", slots / plan.full.token.seconds()},
         {"bound", plan.full.token.bound()},
         {"seconds_per_token", estimate_json(plan.full.token)},
         {"prompt_tokens_per_second", ModelPlan::kPromptTokens / plan.full.prompt.seconds()},
         {"prompt_bound", plan.full.prompt.bound()},
         {"empty_tokens_per_second", slots / plan.empty.token.seconds()},
         {"empty_prompt_tokens_per_second", ModelPlan::kPromptTokens / plan.empty.prompt.seconds()},
         {"machine",
          {{"flops", machine.flops},
           {"bandwidth", machine.bandwidth},
           {"link", machine.link},
           {"latency", machine.latency}}},
         {"warnings", plan.warnings}});
    return 0;
  }
  print_field("model",
              fmt::format("{}: {} layers, {} with experts; H {}, I {}, E {}, K {}; {}", model.type,
                          model.layers, model.experts.size(), model.hidden_size, up.size(1),
                          up.size(0), model.top_k, dtype_name(up.dtype())));
  print_field("each rank",
              fmt::format("{} of memory at {}/s, {:.0f} GFLOP/s, a link of {}/s and {:.3g} us",
                          bytes_text(memory), bytes_text(std::llround(machine.bandwidth)),
                          machine.flops / 1e9, bytes_text(std::llround(machine.link)),
                          1e6 * machine.latency));
  print_field("plan", options.ranks == 1 ? "one rank"
                                         : fmt::format("{} on {} ranks", plan.name, options.ranks));
  print_ranks(plan);
  print_field("cache", fmt::format("{} for {} tokens in {}{}", bytes_text(plan.cache_bytes),
                                   options.context, options.cache,
                                   slots > 1 ? fmt::format(", shared by {} slots", slots) : ""));
  print_field("fits", fit_text(plan));
  print_field("generation", speed_text(plan.full.token, plan.empty.token, options.slots));
  print_field("prompt", speed_text(plan.full.prompt, plan.empty.prompt, ModelPlan::kPromptTokens));
  for (const std::string& warning : plan.warnings) print_field("warning", warning);
  fmt::print("These figures are estimates.\n");
  return 0;
}

}  // namespace moemesh::cli
