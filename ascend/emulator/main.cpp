// Runs routing, FFN and combine on the emulator, and prints what a card would be asked to do.
#include <thread>

#include "emulator/costs.h"
#include "emulator/sim_device.h"
#include "host/program.h"
#include "host/reference.h"

namespace ascend_sim {
namespace {

using namespace moe_ascend;

constexpr const char* kUsage =
    "usage: moe_cpu_sim [SHAPE...] [--soc 910B1|910B2|910B3|910B4] [--dtype DTYPE]\n"
    "                   [--layer plain|deepseek|gpt-oss] [--threads N]\n"
    "SHAPE is small (the default), base, qwen3-30b or T,H,I,E,K.\n"
    "DTYPE is f16, bf16, int8, int8-nz, q4_0, q8_0, awq or act-order. After the last four, -cube "
    "or\n"
    "-vector chooses the cores that multiply.\n";

// The targets for `base`, which is bound by memory bandwidth.
constexpr double kMostWeightReads = 1.05;
constexpr double kMostImbalance = 1.15;

double kib(uint64_t bytes) { return static_cast<double>(bytes) / 1024; }

void print_cube_tiling(const char* name, const TCubeTiling& t) {
  std::printf("  %s: base %d x %d x %d, K = %d in L1 steps of %d\n", name, t.baseM, t.baseN,
              t.baseK, t.Ka, t.stepKa * t.baseK);
}

void print_launch(const char* name, const SimDevice& device) {
  const Report& use = device.last_report();
  const Platform& all = device.soc().platform;
  std::printf("\n%s: %d of %d Cube cores, %d of %d vector cores, a workspace of %.0f KiB\n", name,
              use.cube_cores, all.cube_cores, use.vector_cores, all.vector_cores,
              kib(device.last_workspace_bytes()));
  std::printf(
      "  KiB: UB %.1f of %.1f, L1 %.1f of %.1f, L0A %.0f of %.0f, L0B %.0f of %.0f, L0C %.0f of "
      "%.0f\n",
      kib(use.ub), kib(usable_ub(device.soc())), kib(use.l1), kib(all.l1), kib(use.l0a),
      kib(all.l0a), kib(use.l0b), kib(all.l0b), kib(use.l0c), kib(all.l0c));
}

void print_routing(const SimDevice& device) {
  const auto tiling = device.last_tiling<MoeRoutingTilingData>();
  print_launch("Routing", device);
  std::printf("  tiles of %d tokens, %d in UB at a time\n", tiling.tile_rows, tiling.step_rows);
  print_cube_tiling("logits", tiling.cube);
}

void print_ffn(const SimDevice& device) {
  const auto tiling = device.last_tiling<MoeExpertFfnTilingData>();
  print_launch("FFN", device);
  std::printf("  blocks of up to %d x %d, %d rows in UB at a time\n", tiling.tile_rows,
              kMaxBlockColumns, tiling.step_rows);
  if (tiling.expand_rows > 0) {
    std::printf("  weights expanded %d x %d at a time, and multiplied by the %s cores\n",
                tiling.expand_rows, kExpandColumns, tiling.vector_rows > 0 ? "vector" : "Cube");
  }
  print_cube_tiling("gate, up", tiling.first_cube);
  print_cube_tiling("down", tiling.second_cube);
}

void print_combine(const SimDevice& device) {
  print_launch("Combine", device);
  std::printf("  pieces of %d columns\n", device.last_tiling<MoeCombineTilingData>().tile_columns);
}

struct FfnRun {
  FfnCosts costs;
  double seconds;
  std::vector<double> expert_out;
};

FfnRun run_ffn(SimDevice& device, DeviceLayer& layer, const Problem& problem, Schedule schedule) {
  device.set_schedule(schedule);
  const double seconds = seconds_of([&] { layer.expert_ffn(); });
  return {ffn_costs(device.soc(), device.last_report(), problem, layer.ids()), seconds,
          layer.expert_out()};
}

void print_costs(const char* name, const FfnCosts& costs) {
  std::printf("  %-34s %6.3f %8.3f %8.3f %8.2f %8.0f %10.4f\n", name, costs.weight_reads,
              costs.byte_imbalance, costs.cycle_imbalance, costs.moved_bytes / 1e6,
              costs.vector_cycles, 1e3 * costs.roofline_seconds);
}

bool meets_targets(const FfnCosts& costs) {
  return costs.weight_reads <= kMostWeightReads && costs.byte_imbalance <= kMostImbalance &&
         costs.cycle_imbalance <= kMostImbalance;
}

bool check_shape(const std::string& shape, const Flags& flags) {
  LaunchOptions options;
  options.threads = parse_count(flags, "--threads", 1);
  SimDevice device(find_soc(flags.at("--soc")), options);
  const Problem problem = problem_of(shape, flags);
  const Dimensions& size = problem.size;
  std::printf("== %s on an emulated %s, %s: T %ld, H %ld, I %ld, E %ld, K %ld\n", shape.c_str(),
              device.soc().name.c_str(), problem.format.c_str(), size.tokens, size.hidden,
              size.width, size.experts, size.top_k);
  DeviceLayer layer(device, problem);
  const double routing_seconds = seconds_of([&] { layer.route(); });
  print_routing(device);
  const FfnRun tasks = run_ffn(device, layer, problem, Schedule::kTaskPerExpert);
  const FfnRun blocks = run_ffn(device, layer, problem, Schedule::kBlocks);
  print_ffn(device);
  const double combine_seconds = seconds_of([&] { layer.combine(); });
  print_combine(device);

  bool passed = false;
  const double naive_seconds = seconds_of([&] { passed = print_layer_check(problem, layer); });
  std::vector<int32_t> ids = layer.ids();
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    ids[slot] = static_cast<int32_t>(slot % static_cast<size_t>(size.top_k));
  }
  layer.set_ids(ids);
  const FfnRun same_blocks = run_ffn(device, layer, problem, Schedule::kBlocks);
  const FfnRun same_tasks = run_ffn(device, layer, problem, Schedule::kTaskPerExpert);
  passed &= print_accuracy("same experts", same_blocks.expert_out,
                           reference_expert_out(problem, ids, layer.weights()));
  const bool agree =
      blocks.expert_out == tasks.expert_out && same_blocks.expert_out == same_tasks.expert_out;
  std::printf("  the two schedules %s\n", agree ? "agree bit for bit" : "DIFFER");

  std::printf(
      "\nThe FFN, counted                     weight    busiest core /     MB   vector   roofline "
      "ms\n"
      "                                      reads    mean: bytes, cycles  moved cycles (lower "
      "bound)\n");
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
  return moe_ascend::run_program({argv + 1, argv + argc}, ascend_sim::kUsage, {"small"},
                                 {{"--soc", "910B1"},
                                  {"--dtype", "f16"},
                                  {"--layer", "plain"},
                                  {"--threads", std::to_string(cores)}},
                                 ascend_sim::check_shape);
}
