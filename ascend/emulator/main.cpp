// Runs the three operators on the emulator, and prints what a card would be asked to do.
#include <thread>

#include "emulator/costs.h"
#include "emulator/sim_device.h"
#include "host/program.h"
#include "host/reference.h"

namespace ascend_sim {
namespace {

using namespace moe_ascend;

constexpr const char* kUsage =
    "usage: moe_cpu_sim [SHAPE...] [--soc 910B1|910B2|910B3|910B4] [--dtype f16|bf16]\n"
    "                   [--threads N]\n"
    "SHAPE is small (the default), base, qwen3-30b or T,H,I,E,K.\n";

// The targets for `base`, which is bound by memory bandwidth.
constexpr double kMostWeightReads = 1.05;
constexpr double kMostImbalance = 1.15;

double kib(uint64_t bytes) { return static_cast<double>(bytes) / 1024; }

void print_cube_tiling(const char* name, const TCubeTiling& t) {
  std::printf("  %-8s matmul: base %d x %d x %d, K = %d in L1 steps of %d\n", name, t.baseM,
              t.baseN, t.baseK, t.Ka, t.stepKa * t.baseK);
}

void print_tiling(const Soc& soc, const Dimensions& size) {
  const Shape x{size.tokens, size.hidden};
  const Shape slots{size.tokens, size.top_k};
  RoutingOptions options;
  options.top_k = size.top_k;
  const auto routing = plan_routing(soc.platform, x, {size.hidden, size.experts}, options);
  const auto ffn = plan_expert_ffn(soc.platform, x, slots, slots,
                                   {size.experts, 3 * size.width, size.hidden}, false);
  const auto combine =
      plan_combine(soc.platform, {size.tokens, size.top_k, size.hidden}, slots, slots);
  std::printf("\nTiling\n  routing: tiles of %d tokens, %d in UB at a time; workspace %.0f KiB\n",
              routing.tiling.tile_rows, routing.tiling.step_rows, kib(routing.workspace_bytes));
  std::printf("  FFN: blocks of up to %d x %d, %d rows in UB at a time; workspace %.0f KiB\n",
              ffn.tiling.tile_rows, kMaxBlockColumns, ffn.tiling.step_rows,
              kib(ffn.workspace_bytes));
  std::printf("  combine: pieces of %d columns\n", combine.tiling.tile_columns);
  print_cube_tiling("logits", routing.tiling.cube);
  print_cube_tiling("gate, up", ffn.tiling.gate_up);
  print_cube_tiling("down", ffn.tiling.down);
}

void print_use(const char* name, const Report& use) {
  std::printf("  %-14s %5d %6d %7.1f %7.1f %5.0f %5.0f %5.0f\n", name, use.cube_cores,
              use.vector_cores, kib(use.ub), kib(use.l1), kib(use.l0a), kib(use.l0b), kib(use.l0c));
}

void print_capacity(const Soc& soc) {
  Report all;
  all.cube_cores = soc.platform.cube_cores;
  all.vector_cores = soc.platform.vector_cores;
  all.ub = usable_ub(soc);
  all.l1 = usable_l1(soc);
  all.l0a = soc.platform.l0a;
  all.l0b = soc.platform.l0b;
  all.l0c = soc.platform.l0c;
  std::printf("\nCores, and KiB     Cube vector      UB      L1   L0A   L0B   L0C\n");
  print_use("available", all);
}

struct FfnRun {
  FfnCosts costs;
  double seconds;
  std::vector<double> expert_out;
};

FfnRun run_ffn(SimDevice& device, DeviceLayer& layer, const Dimensions& size, Schedule schedule) {
  device.set_schedule(schedule);
  const double seconds = seconds_of([&] { layer.expert_ffn(); });
  return {ffn_costs(device.soc(), device.last_report(), size, layer.ids()), seconds,
          layer.expert_out()};
}

void print_costs(const char* name, const FfnCosts& costs) {
  std::printf("  %-34s %6.3f %8.3f %8.3f %10.4f\n", name, costs.weight_reads, costs.byte_imbalance,
              costs.cycle_imbalance, 1e3 * costs.roofline_seconds);
}

bool meets_targets(const FfnCosts& costs) {
  return costs.weight_reads <= kMostWeightReads && costs.byte_imbalance <= kMostImbalance &&
         costs.cycle_imbalance <= kMostImbalance;
}

bool check_shape(const std::string& shape, const Flags& flags) {
  const Dimensions size = parse_dimensions(shape);
  const Type type = parse_type(flags.at("--dtype"));
  LaunchOptions options;
  options.threads = parse_count(flags, "--threads", 1);
  SimDevice device(find_soc(flags.at("--soc")), options);
  std::printf("== %s on an emulated %s, %s: T %ld, H %ld, I %ld, E %ld, K %ld\n", shape.c_str(),
              device.soc().name.c_str(), name_of(type), size.tokens, size.hidden, size.width,
              size.experts, size.top_k);
  print_tiling(device.soc(), size);
  const Problem problem = make_problem(size, type);
  DeviceLayer layer(device, problem);

  print_capacity(device.soc());
  const double routing_seconds = seconds_of([&] { layer.route(); });
  print_use("MoeRoutingTopK", device.last_report());
  const FfnRun blocks = run_ffn(device, layer, size, Schedule::kBlocks);
  print_use("MoeExpertFfn", device.last_report());
  const double combine_seconds = seconds_of([&] { layer.combine(); });
  print_use("MoeCombine", device.last_report());
  const FfnRun tasks = run_ffn(device, layer, size, Schedule::kTaskPerExpert);

  std::vector<int32_t> ids = layer.ids();
  if (!print_routing_check(problem, ids)) return false;
  Reference reference;
  const double naive_seconds = seconds_of([&] { reference = reference_layer(problem, ids); });
  bool passed = print_accuracy("weights", layer.weights(), reference.weights);
  passed &= print_accuracy("expert_out", blocks.expert_out, reference.expert_out);
  passed &= print_accuracy("y", layer.y(), reference.y);

  for (size_t slot = 0; slot < ids.size(); ++slot) {
    ids[slot] = static_cast<int32_t>(slot % static_cast<size_t>(size.top_k));
  }
  layer.set_ids(ids);
  const FfnRun same_blocks = run_ffn(device, layer, size, Schedule::kBlocks);
  const FfnRun same_tasks = run_ffn(device, layer, size, Schedule::kTaskPerExpert);
  passed &= print_accuracy("expert_out, same experts", same_blocks.expert_out,
                           reference_expert_out(problem, ids, reference.weights));
  const bool agree =
      blocks.expert_out == tasks.expert_out && same_blocks.expert_out == same_tasks.expert_out;
  std::printf("  %-24s %s\n", "the two schedules", agree ? "agree bit for bit" : "DIFFER");

  std::printf(
      "\nMoeExpertFfn, counted                weight    busiest core /   roofline ms\n"
      "                                      reads    mean: bytes, cycles  (estimate)\n");
  print_costs("as routed: blocks", blocks.costs);
  print_costs("as routed: task per expert", tasks.costs);
  print_costs("same experts: blocks", same_blocks.costs);
  print_costs("same experts: task per expert", same_tasks.costs);
  const bool efficient =
      shape != "base" || (meets_targets(blocks.costs) && meets_targets(same_blocks.costs));
  if (!efficient)
    std::printf("  FAILED: the targets are %.2f and %.2f\n", kMostWeightReads, kMostImbalance);

  std::printf("\nTime on this CPU, which says nothing of a card\n");
  std::printf("  naive loops, float64, one thread: %.3f s\n", naive_seconds);
  std::printf("  tiled kernels, emulated: %.3f s (routing %.3f, FFN %.3f, combine %.3f)\n\n",
              routing_seconds + blocks.seconds + combine_seconds, routing_seconds, blocks.seconds,
              combine_seconds);
  return passed && agree && efficient;
}

}  // namespace
}  // namespace ascend_sim

int main(int argc, char** argv) {
  const unsigned cores = std::max(std::thread::hardware_concurrency(), 1U);
  return moe_ascend::run_program(
      {argv + 1, argv + argc}, ascend_sim::kUsage, {"small"},
      {{"--soc", "910B1"}, {"--dtype", "f16"}, {"--threads", std::to_string(cores)}},
      ascend_sim::check_shape);
}
