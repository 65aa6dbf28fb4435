// Routing against float64.
#include "tests/layer_checks.h"

namespace ascend_test {
namespace {

std::vector<int32_t> check_route(const Problem& problem) {
  SimDevice device(soc_with(1));
  DeviceLayer layer(device, problem);
  check_routing(layer, problem);
  return layer.ids();
}

}  // namespace

TEST(routing_for_every_count_of_runs) {
  int round = 0;
  for (const int64_t experts :
       {1, 16, 17, 32, 33, 64, 65, 129, 200, 257, 321, 385, 512, 513, 900, 1024}) {
    for (const int64_t top_k : {1, 3, 9, 32}) {
      Problem problem =
          make_problem({37, 24, 1, experts, std::min(top_k, experts)}, kHalves[round % 2]);
      problem.routing.score = static_cast<Score>(round % 3);
      problem.routing.renormalize = round % 4 < 2;
      problem.routing.epsilon = round % 8 == 0 ? 0.5f : 0.0f;
      problem.routing.scale = 2.5f;
      if (round++ % 7 != 0) problem.weights_type = Type::kFloat32;
      check_route(problem);
    }
  }
}

TEST(scores_of_large_logits) {
  for (const Score score : {Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus}) {
    Problem problem = make_problem({9, 16, 1, 70, 3}, Type::kFloat16);
    problem.routing.renormalize = false;
    problem.routing.score = score;
    scale(problem, problem.x, 0, 9 * int64_t{16}, 64);
    check_route(problem);
  }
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
  CHECK(check_route(problem) == expected);
}

TEST(groups_of_any_size_with_either_bias) {
  struct Groups {
    int64_t experts, all, kept, top_k;
  };
  int round = 0;
  for (const Groups& groups : {Groups{256, 8, 4, 8},
                               {160, 8, 3, 6},
                               {21, 3, 1, 7},
                               {6, 6, 2, 2},
                               {1024, 16, 5, 32},
                               {1024, 512, 9, 8},
                               {384, 1, 1, 8}}) {
    for (int biases = 0; biases < 4; ++biases) {
      Problem problem = problem_held(Holding::kApart, {19, 24, 1, groups.experts, groups.top_k},
                                     kHalves[biases % 2]);
      problem.routing.groups = groups.all;
      problem.routing.top_groups = groups.kept;
      problem.routing.score = static_cast<Score>(round % 3);
      problem.routing.group_score = round++ % 5 < 2 ? GroupScore::kMax : GroupScore::kTop2;
      if (biases % 2 == 1) problem.logit_bias = random_floats(groups.experts, 0, 1);
      // All keys are negative then, so that 0 is no way to shut a group.
      if (biases >= 2) problem.select_bias = random_floats(groups.experts, -4, 0.3f, 2);
      check_route(problem);
    }
  }
}

TEST(ties_go_to_the_lower_group) {
  Problem problem = problem_like("deepseek", {1, 8, 1, 16, 2}, Type::kBfloat16);
  fill(problem, problem.x, 0, 8, 0);
  problem.routing.top_groups = 1;
  problem.select_bias.assign(16, 0);
  problem.select_bias[5] = problem.select_bias[12] = 1;
  CHECK(check_route(problem) == std::vector<int32_t>({5, 4}));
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
      .launch(MoeRoutingTopKCall{{rows.data(), Type::kFloat16, {1, 1}},
                                 {rows.data(), Type::kFloat16, {3, 1}},
                                 options,
                                 {ids.data(), Type::kInt32, {1, 2}},
                                 {weights.data(), Type::kFloat32, {1, 2}}},
              nullptr, {});
  CHECK(ids == std::vector<int32_t>({2, 1}));
}

}  // namespace ascend_test
