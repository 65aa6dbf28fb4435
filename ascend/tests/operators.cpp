// Whole layers against float64, on ordinary, odd and hostile inputs.
#include <cmath>
#include <random>
#include <set>

#include "tests/layer_checks.h"

namespace ascend_test {

TEST(small_on_every_part) {
  for (const char* name : {"910B1", "910B2", "910B3", "Ascend910B4"}) {
    for (const Type type : kMatrixTypes) {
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
    for (const Type type : kMatrixTypes) check_layer(soc_with(3), make_problem(size, type));
  }
}

TEST(seeded_random_shapes) {
  std::mt19937 random(7);
  const auto up_to = [&random](int64_t most) { return 1 + static_cast<int64_t>(random()) % most; };
  for (uint64_t round = 0; round < 60; ++round) {
    const int64_t experts = up_to(12);
    Problem problem = make_problem(
        {up_to(70), up_to(300), up_to(300), experts, up_to(std::min<int64_t>(experts, 4))},
        kMatrixTypes[round % 3], round);
    if (round % 5 != 0) hold(problem, static_cast<Holding>(round % 5));
    problem.weight_input = round % 4 == 0;
    problem.routing.transpose_gate = round % 7 == 0;
    check_layer(soc_with(static_cast<int>(up_to(6))), problem);
  }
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
      SimDevice device(soc_with(2));
      DeviceLayer layer(device, problem);
      layer.route();
      for (const double weight : layer.weights()) CHECK(std::isfinite(weight));
      const std::vector<int32_t> ids = layer.ids();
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

TEST(models_in_every_type) {
  for (const char* style : {"deepseek", "gpt-oss"}) {
    for (const Type type : kMatrixTypes) {
      check_layer(soc_with(3), problem_like(style, {21, 136, 300, 32, 4}, type));
    }
  }
}

TEST(the_holding_changes_no_bit) {
  for (const Type type : kMatrixTypes) {
    Problem problem = make_problem({19, 270, 301, 3, 2}, type);
    problem.weights_type = Type::kFloat32;
    const std::vector<double> expected = run_layer(soc_with(2), problem);
    for (const Holding holding :
         {Holding::kApart, Holding::kFusedRows, Holding::kFusedColumns, Holding::kInterleaved}) {
      hold(problem, holding);
      expect(run_layer(soc_with(2), problem) == expected, text_of(problem));
    }
  }
}

// The blocks are 96 columns wide, where 80 would be best without the strips.
TEST(int8_in_fractals_changes_no_bit) {
  Problem problem = make_problem({19, 320, 160, 1, 1}, "int8-nz");
  const std::vector<double> y = run_layer(soc_with(4), problem);
  problem.in_fractals = false;
  CHECK(run_layer(soc_with(4), problem) == y);
  expect_refusal("up in FRACTAL_NZ must be int8, with sides that are multiples of 32", [] {
    run_layer(soc_with(1), make_problem({1, 64, 48, 1, 1}, "int8-nz"));
  });
}

TEST(every_option_of_the_ffn) {
  for (const Type type : kMatrixTypes) {
    for (const auto activation : kActivations) {
      for (int variant = 0; variant < 4; ++variant) {
        Problem problem = problem_like(variant < 2 ? "gpt-oss" : "plain", {7, 72, 90, 3, 2}, type);
        hold(problem, variant % 3 == 0 ? Holding::kApart : Holding::kFusedColumns);
        problem.ffn.activation = activation;
        problem.gated = variant % 2 == 0;
        if (variant % 3 == 0) add_expert_scales(problem);
        problem.weight_input = variant == 0;
        check_layer(soc_with(2), problem);
      }
    }
  }
}

TEST(int8_takes_float16_tokens_and_rows_of_zeros) {
  Problem problem = make_problem({3, 40, 24, 2, 2}, Type::kInt8);
  const Problem halves = make_problem(problem.size, Type::kFloat16);
  problem.type = problem.expert_out_type = problem.y_type = halves.type;
  problem.x = halves.x;
  problem.w_gate = halves.w_gate;
  fill(problem, problem.x, 40, 40, 0);
  check_layer(soc_with(2), problem);
}

// Integers have no NaN, so it must travel in the token's scale.
TEST(int8_hides_neither_nan_nor_infinity) {
  for (const float poison : {NAN, INFINITY}) {
    Problem problem = make_problem({2, 200, 24, 2, 2}, Type::kInt8);
    const std::vector<double> clean = run_layer(soc_with(2), problem);
    fill(problem, problem.x, 270, 1, poison);
    const std::vector<double> y = run_layer(soc_with(2), problem);
    CHECK(std::equal(y.begin(), y.begin() + 200, clean.begin()));
    CHECK(std::none_of(y.begin() + 200, y.end(), [](double v) { return std::isfinite(v); }));
  }
}

TEST(a_bad_id_gives_nan_for_its_token_alone) {
  const Problem problem = problem_held(Holding::kApart, {4, 8, 8, 2, 2}, Type::kBfloat16);
  SimDevice device(soc_with(2));
  DeviceLayer layer(device, problem);
  layer.route();
  layer.set_ids({0, 2, 1, -1, -2, 0, 0, 1});
  layer.expert_ffn();
  layer.combine();
  const std::vector<double> y = layer.y();
  for (size_t i = 0; i < y.size(); ++i) CHECK(std::isnan(y[i]) == (i / 8 % 2 == 0));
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

TEST(activations_of_one_row_far_apart) {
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
  for (const Type type : kMatrixTypes) {
    Problem problem = make_problem({150, 48, 300, 4, 2}, type);
    const std::vector<double> all = run_layer(soc_with(2), problem);
    CHECK(run_layer(ascend_sim::find_soc("910B3"), problem, 3) == all);
    problem.x.erase(problem.x.begin(), problem.x.end() - 48);
    problem.size.tokens = 1;
    CHECK(run_layer(soc_with(5), problem) == std::vector<double>(all.end() - 48, all.end()));
  }
}

}  // namespace ascend_test
