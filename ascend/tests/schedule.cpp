// What the FFN asks of memory, and how evenly it loads the cores.
#include "emulator/costs.h"
#include "tests/layer_checks.h"

namespace ascend_test {
namespace {

ascend_sim::FfnCosts costs_of(const Problem& problem) {
  SimDevice device(ascend_sim::find_soc("910B1"));
  DeviceLayer layer(device, problem);
  layer.route();
  layer.expert_ffn();
  return ffn_costs(device.soc(), device.last_report(), problem, layer.ids());
}

}  // namespace

// The columns of `base`, with a short K so that it runs at once.
TEST(two_busy_experts_are_read_once_by_all_cores) {
  for (const Dimensions& size : {Dimensions{128, 2048, 16, 2, 2}, {128, 16, 8192, 2, 2}}) {
    const Problem problem = make_problem(size, Type::kBfloat16);
    for (const char* name : {"910B1", "910B3"}) {
      SimDevice device(ascend_sim::find_soc(name));
      DeviceLayer layer(device, problem);
      layer.route();
      layer.expert_ffn();
      ascend_sim::Report report = device.last_report();
      CHECK(ffn_costs(device.soc(), report, problem, layer.ids()).weight_reads == 1);
      report.phases = {report.phases.at(size.hidden == 2048 ? 2 : 1)};
      CHECK(ffn_costs(device.soc(), report, problem, layer.ids()).byte_imbalance < 1.15);
    }
  }
}

TEST(baseline_rereads_weights_and_idles_cores) {
  const Problem problem = make_problem({128, 64, 64, 2, 2}, Type::kFloat16);
  SimDevice device(ascend_sim::find_soc("910B1"));
  device.set_schedule(ascend_sim::Schedule::kTaskPerExpert);
  DeviceLayer layer(device, problem);
  layer.route();
  layer.expert_ffn();
  const auto costs = ffn_costs(device.soc(), device.last_report(), problem, layer.ids());
  CHECK(costs.weight_reads == 8 && costs.byte_imbalance == 12);
}

// qwen3-30b without the experts that the token leaves idle.
TEST(one_token_loads_all_cores_evenly) {
  const auto costs = costs_of(make_problem({1, 2048, 768, 8, 8}, Type::kInt8));
  CHECK(costs.byte_imbalance < 1.1 && costs.cycle_imbalance < 1.1);
}

TEST(int8_halves_the_bytes_in_any_holding) {
  const Dimensions size{2, 512, 512, 2, 2};
  const double in_halves = costs_of(make_problem(size, Type::kBfloat16)).roofline_seconds;
  for (const Holding holding : {Holding::kApart, Holding::kFusedColumns, Holding::kInterleaved}) {
    const auto costs = costs_of(problem_held(holding, size, Type::kInt8));
    CHECK(costs.weight_reads == 1 && costs.roofline_seconds < 0.51 * in_halves);
  }
}

}  // namespace ascend_test
