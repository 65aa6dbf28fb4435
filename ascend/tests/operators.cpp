// The three operators against float64, on ordinary, odd and hostile inputs.
#include <cmath>
#include <random>
#include <set>

#include "emulator/costs.h"
#include "tests/layer_checks.h"

namespace ascend_test {
namespace {

constexpr Type kHalves[] = {Type::kFloat16, Type::kBfloat16};

std::string text_of(const Problem& p) {
  std::string text = name_of(p.type);
  for (const int64_t n :
       {p.size.tokens, p.size.hidden, p.size.width, p.size.experts, p.size.top_k}) {
    text += " " + std::to_string(n);
  }
  return text;
}

// Weights are small when there are many, so they are held to a relative bound.
std::vector<double> check_routing(DeviceLayer& layer, const Problem& problem) {
  layer.route();
  expect(count_misrouted(problem, layer.ids()) == 0, "misrouted: " + text_of(problem));
  std::vector<double> reference = reference_weights(problem, layer.ids());
  const std::vector<double> weights = layer.weights();
  const double bound = problem.weights_type == Type::kFloat32   ? 1e-4
                       : problem.weights_type == Type::kFloat16 ? 1e-3
                                                                : 5e-3;
  for (size_t i = 0; i < weights.size(); ++i) {
    expect(std::fabs(weights[i] - reference[i]) <= bound * reference[i] + 1e-7,
           "weights: " + text_of(problem));
  }
  return reference;
}

// `ids`, if any, replace the router's.
void check_layer(const ascend_sim::Soc& soc, const Problem& problem,
                 const std::vector<int32_t>& ids = {}) {
  SimDevice device(soc);
  DeviceLayer layer(device, problem);
  const std::vector<double> weights = check_routing(layer, problem);
  if (!ids.empty()) layer.set_ids(ids);
  layer.expert_ffn();
  layer.combine();
  const std::vector<double> expert_out = reference_expert_out(problem, layer.ids(), weights);
  expect_close("expert_out: " + text_of(problem), layer.expert_out(), expert_out);
  expect_close("y: " + text_of(problem), layer.y(), reference_y(problem, expert_out, weights));
}

std::vector<double> run_layer(const ascend_sim::Soc& soc, const Problem& problem, int threads = 1) {
  ascend_sim::LaunchOptions options;
  options.threads = threads;
  SimDevice device(soc, options);
  DeviceLayer layer(device, problem);
  layer.route();
  layer.expert_ffn();
  layer.combine();
  return layer.y();
}

std::vector<int32_t> route_only(const Problem& problem) {
  SimDevice device(soc_with(2));
  DeviceLayer layer(device, problem);
  layer.route();
  for (const double weight : layer.weights()) CHECK(std::isfinite(weight));
  return layer.ids();
}

}  // namespace

TEST(small_on_every_part) {
  for (const char* name : {"910B1", "910B2", "910B3", "Ascend910B4"}) {
    for (const Type type : kHalves) {
      check_layer(ascend_sim::find_soc(name), make_problem(parse_dimensions("small"), type));
    }
  }
}

TEST(every_dtype_variant) {
  constexpr Type kFloat = Type::kFloat32;
  for (const Type t : kHalves) {
    for (const auto& [expert_out, y] : {std::pair{t, t}, {kFloat, t}, {kFloat, kFloat}}) {
      Problem problem = make_problem({5, 40, 70, 3, 2}, t);
      problem.weights_type = kFloat;
      problem.expert_out_type = expert_out;
      problem.y_type = y;
      check_layer(soc_with(2), problem);
    }
  }
}

TEST(widths_off_the_tile) {
  const Dimensions sizes[] = {{1, 7, 1, 1, 1},     {3, 96, 33, 60, 4},  {2, 7, 704, 1, 1},
                              {2, 96, 1408, 2, 2}, {2, 2880, 33, 2, 1}, {17, 17, 1856, 3, 2},
                              {2, 8200, 8, 2, 2},  {2, 8, 65535, 1, 1}, {300, 24, 40, 2, 2}};
  for (const Dimensions& size : sizes) {
    for (const Type type : kHalves) check_layer(soc_with(3), make_problem(size, type));
  }
}

TEST(seeded_random_shapes) {
  std::mt19937 random(7);
  const auto up_to = [&random](int64_t most) { return 1 + static_cast<int64_t>(random()) % most; };
  for (uint64_t round = 0; round < 40; ++round) {
    const int64_t experts = up_to(12);
    Problem problem = make_problem(
        {up_to(70), up_to(300), up_to(300), experts, up_to(std::min<int64_t>(experts, 4))},
        kHalves[round % 2], round);
    problem.weight_input = round % 3 == 0;
    problem.routing.transpose_gate = round % 5 == 0;
    check_layer(soc_with(static_cast<int>(up_to(6))), problem);
  }
}

TEST(routing_for_every_count_of_runs) {
  int round = 0;
  for (const int64_t experts : {1, 16, 17, 32, 33, 64, 65, 129, 200, 257, 321, 385, 511, 512}) {
    for (const int64_t top_k : {1, 3, 8, 9, 16}) {
      Problem problem =
          make_problem({37, 24, 1, experts, std::min(top_k, experts)}, kHalves[round % 2]);
      problem.routing.score = round % 3 == 0 ? Score::kSigmoid : Score::kSoftmax;
      problem.routing.renormalize = round % 4 < 2;
      problem.routing.epsilon = round % 8 == 0 ? 0.5f : 0.0f;
      problem.routing.scale = 2.5f;
      if (round++ % 7 != 0) problem.weights_type = Type::kFloat32;
      SimDevice device(soc_with(1));
      DeviceLayer layer(device, problem);
      check_routing(layer, problem);
    }
  }
}

TEST(softmax_of_large_logits) {
  Problem problem = make_problem({9, 16, 1, 70, 3}, Type::kFloat16);
  problem.routing.renormalize = false;
  scale(problem, problem.x, 0, 9 * int64_t{16}, 64);
  SimDevice device(soc_with(1));
  DeviceLayer layer(device, problem);
  check_routing(layer, problem);
}

TEST(ties_go_to_the_lower_id) {
  Problem problem = make_problem({2, 1, 1, 512, 16}, Type::kFloat16);
  fill(problem, problem.w_gate, 0, 512, 0);
  fill(problem, problem.x, 0, 1, 0);
  fill(problem, problem.x, 1, 1, 1);
  std::vector<int32_t> expected(32);
  for (int32_t k = 0; k < 16; ++k) expected[static_cast<size_t>(k)] = k;
  // The second token ties across every run of 32.
  for (int32_t expert = 5; expert < 512; expert += 25) {
    fill(problem, problem.w_gate, expert, 1, 1);
    if (expert / 25 < 16) expected[16 + static_cast<size_t>(expert) / 25] = expert;
  }
  CHECK(route_only(problem) == expected);
}

TEST(nan_and_infinity_disturb_no_other_row) {
  for (const float poison : {NAN, INFINITY, -INFINITY}) {
    for (const int64_t experts : {5, 70}) {
      Problem problem = make_problem({3, 8, 300, experts, 5}, Type::kFloat16);
      // With one sign throughout, an infinite input makes all the logits that same infinity.
      if (experts == 5)
        std::for_each(problem.w_gate.begin(), problem.w_gate.end(),
                      [](uint16_t& w) { w &= 0x7fff; });
      std::vector<double> clean = run_layer(soc_with(2), problem);
      fill(problem, problem.x, 8, 1, poison);
      const std::vector<int32_t> ids = route_only(problem);
      const std::set<int32_t> middle(ids.begin() + 5, ids.begin() + 10);
      CHECK(middle.size() == 5 && *middle.begin() >= 0 && *middle.rbegin() < experts);
      std::vector<double> y = run_layer(soc_with(2), problem);
      CHECK(!std::isfinite(y[8]));
      y.erase(y.begin() + 8, y.begin() + 16);
      clean.erase(clean.begin() + 8, clean.begin() + 16);
      CHECK(y == clean);
    }
  }
}

TEST(skipped_and_repeated_ids) {
  const Problem problem = make_problem({3, 40, 24, 4, 2}, Type::kFloat16);
  check_layer(soc_with(2), problem, {1, -1, -1, -1, 3, 3});
  check_layer(soc_with(2), problem, {-1, -1, -1, -1, -1, -1});
  check_layer(soc_with(2), problem, {4, 0, -2, INT32_MAX, INT32_MIN, 2});
  // More rows for one expert than there are tokens, and so than a tile holds.
  check_layer(soc_with(2), make_problem({16, 40, 24, 4, 3}, Type::kFloat16),
              std::vector<int32_t>(48, 2));
}

TEST(idle_experts_are_never_read) {
  Problem problem = make_problem({4, 32, 48, 8, 1}, Type::kFloat16);
  const int64_t expert = int64_t{3} * 48 * 32;
  fill(problem, problem.expert_weights, 0, 3 * expert, NAN);
  fill(problem, problem.expert_weights, 5 * expert, 3 * expert, NAN);
  check_layer(soc_with(2), problem, {3, 4, 4, 3});
}

TEST(inputs_may_be_views_of_one_array) {
  std::vector<uint16_t> rows;
  for (const float value : {1.0f, 2.0f, 3.0f}) {
    rows.push_back(static_cast<uint16_t>(encode_float16(value)));
  }
  std::vector<int32_t> ids(2);
  std::vector<float> weights(2);
  RoutingOptions options;
  options.transpose_gate = true;
  SimDevice(soc_with(1))
      .route({{rows.data(), Type::kFloat16, {1, 1}},
              {rows.data(), Type::kFloat16, {3, 1}},
              {ids.data(), Type::kInt32, {1, 2}},
              {weights.data(), Type::kFloat32, {1, 2}},
              options},
             nullptr);
  CHECK(ids == std::vector<int32_t>({2, 1}));
}

TEST(no_tokens) {
  CHECK(run_layer(soc_with(2), make_problem({0, 8, 8, 4, 2}, kHalves[0])).empty());
}

TEST(swiglu_past_the_range_of_float16) {
  constexpr int64_t kMatrix = int64_t{32} * 32;
  for (const auto& [weight, expected] : {std::pair{10.0f, 3200.0}, {2.0f, 128.0}}) {
    Problem problem = make_problem({1, 32, 32, 1, 1}, Type::kFloat16);
    fill(problem, problem.x, 0, 32, 1);
    fill(problem, problem.expert_weights, 0, 2 * kMatrix, weight);
    fill(problem, problem.expert_weights, 2 * kMatrix, kMatrix, 0x1p-10f);
    CHECK(run_layer(soc_with(2), problem) == std::vector<double>(32, expected));
  }
}

TEST(tiles_of_one_row_with_different_scales) {
  constexpr int64_t kHidden = 24, kWidth = 700;
  Problem problem = make_problem({40, kHidden, kWidth, 1, 1}, Type::kFloat16);
  // Two stretches of activations grow by 2^16 and 2^18; their rows of down undo most of it.
  for (const auto& [first, factor] : {std::pair{int64_t{100}, 256.0f}, {int64_t{600}, 512.0f}}) {
    for (int64_t matrix = 0; matrix < 3; ++matrix) {
      scale(problem, problem.expert_weights, (matrix * kWidth + first) * kHidden, 2 * kHidden,
            matrix < 2 ? factor : 4 / (factor * factor));
    }
  }
  check_layer(soc_with(3), problem);
}

TEST(result_depends_on_neither_batch_nor_cores_nor_threads) {
  Problem problem = make_problem({150, 48, 300, 4, 2}, Type::kFloat16);
  const std::vector<double> all = run_layer(soc_with(2), problem);
  CHECK(run_layer(ascend_sim::find_soc("910B3"), problem, 3) == all);
  problem.x.erase(problem.x.begin(), problem.x.end() - 48);
  problem.size.tokens = 1;
  CHECK(run_layer(soc_with(5), problem) == std::vector<double>(all.end() - 48, all.end()));
}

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
      CHECK(ffn_costs(device.soc(), report, size, layer.ids()).weight_reads == 1);
      report.phases = {report.phases.at(size.hidden == 2048 ? 2 : 1)};
      CHECK(ffn_costs(device.soc(), report, size, layer.ids()).byte_imbalance < 1.15);
    }
  }
}

TEST(baseline_rereads_weights_and_idles_cores) {
  const Problem problem = make_problem({128, 64, 64, 2, 2}, Type::kFloat16);
  SimDevice device(ascend_sim::find_soc("910B1"));
  device.set_schedule(Schedule::kTaskPerExpert);
  DeviceLayer layer(device, problem);
  layer.route();
  layer.expert_ffn();
  const auto costs = ffn_costs(device.soc(), device.last_report(), problem.size, layer.ids());
  CHECK(costs.weight_reads == 8 && costs.byte_imbalance == 12);
}

}  // namespace ascend_test
