// MoemeshQuantFfn: weights with a scale for each group, on both kinds of core.
#include <random>

#include "emulator/costs.h"
#include "host/group_formats.h"
#include "tests/layer_checks.h"

namespace ascend_test {
namespace {

Problem on(Cores cores, Problem problem) {
  problem.cores = cores;
  return problem;
}

void check_on_both(int cube_cores, const Problem& problem, const std::vector<int32_t>& ids = {}) {
  for (const Cores cores : {Cores::kCube, Cores::kVector}) {
    check_layer(soc_with(cube_cores), on(cores, problem), ids);
  }
}

struct Counts {
  ascend_sim::FfnCosts costs;
  MoeExpertFfnTilingData tiling;
};

Counts counts_of(const Problem& problem) {
  SimDevice device(ascend_sim::find_soc("910B1"));
  DeviceLayer layer(device, problem);
  layer.route();
  layer.expert_ffn();
  return {ffn_costs(device.soc(), device.last_report(), problem, layer.ids()),
          device.last_tiling<MoeExpertFfnTilingData>()};
}

// A call that has shapes but no memory.
QuantFfnCall<> outline(const Dimensions& size) {
  const auto projection = [&size](int64_t out, int64_t in) {
    const int64_t groups = (in + 31) / 32;
    return ProjectionArrays<>{{nullptr, Type::kUint8, {size.experts * out * in / 2}},
                              {nullptr, Type::kFloat16, {size.experts * out * groups}},
                              {},
                              {},
                              {out * in / 2, in / 2, 1, out * groups, out},
                              {},
                              {},
                              4,
                              32};
  };
  const ProjectionArrays<> up = projection(size.width, size.hidden);
  return {{{nullptr, Type::kFloat16, {size.tokens, size.hidden}},
           {nullptr, Type::kInt32, {size.tokens, size.top_k}},
           {},
           up,
           up,
           projection(size.hidden, size.width),
           size.experts,
           size.width,
           {},
           {nullptr, Type::kFloat16, {size.tokens, size.top_k, size.hidden}}},
          Cores::kByTokens};
}

ascend_sim::PreparedCall prepared(const QuantFfnCall<>& call) {
  ascend_sim::PreparedCall result;
  spell_out(call, [&result](const char* op, const auto&... arguments) {
    result = prepare(ascend_sim::find_soc("910B1"), op, {ascend_sim::Argument(arguments)...});
  });
  return result;
}

}  // namespace

TEST(quantised_models_agree_with_float64) {
  for (const char* format : kGroupFormats) {
    for (const char* style : {"plain", "gpt-oss"}) {
      Problem problem = make_problem({5, 128, 96, 4, 2}, format);
      apply_style(problem, style);
      problem.expert_out_type = Type::kFloat32;
      check_on_both(3, problem);
    }
  }
}

// Rows that end within a group, a tile or a piece; more rows than a block holds; narrow panels.
TEST(quantised_shapes_off_the_tile) {
  check_on_both(2, make_problem({1, 8, 8, 1, 1}, "q4_0"));
  check_on_both(2, make_problem({2, 1031, 7, 2, 1}, "q8_0"));
  check_on_both(1, make_problem({1, 2080, 288, 1, 1}, "act-order"));
  check_on_both(2, make_problem({140, 32, 40, 2, 2}, "awq"));
  check_on_both(2, make_problem({1, 56, 8200, 1, 1}, "q4_0"));
}

TEST(quantised_seeded_shapes_and_mixed_formats) {
  std::mt19937 random(29);
  const auto up_to = [&random](int64_t most) { return 1 + static_cast<int64_t>(random()) % most; };
  for (int round = 0; round < 16; ++round) {
    const int64_t experts = up_to(4);
    // Only whole groups can be scattered.
    const auto side = [&] { return round % 2 == 0 ? 128 : 8 * up_to(30); };
    Problem problem = make_problem({up_to(10), side(), side(), experts, up_to(experts)}, "q4_0");
    for (int i = 0; i < kProjections; ++i) {
      fill_groups(problem, i, kGroupFormats[up_to(4 - round % 2) - 1], int64_t{16} << up_to(3));
    }
    problem.gated = round % 3 != 0;
    problem.weight_input = round % 4 == 0;
    if (round % 5 == 0) add_expert_scales(problem);
    check_on_both(static_cast<int>(up_to(4)), problem);
  }
}

TEST(quantised_skipped_and_repeated_ids) {
  const Problem problem = make_problem({2, 64, 32, 4, 3}, "act-order");
  check_on_both(2, problem, {1, 1, 1, -1, 1, 1});
  check_on_both(2, problem, std::vector<int32_t>(6, -1));
  CHECK(run_layer(soc_with(2), make_problem({0, 64, 32, 4, 3}, "act-order")).empty());
}

TEST(quantised_takes_tokens_beyond_float16) {
  Problem problem = make_problem({2, 64, 32, 2, 1}, "q4_0");
  const Problem wide = make_problem(problem.size, Type::kBfloat16);
  problem.type = problem.expert_out_type = problem.y_type = wide.type;
  problem.x = wide.x;
  problem.w_gate = wide.w_gate;
  scale(problem, problem.x, 0, 64, 1e9f);
  scale(problem, problem.x, 64, 64, 1e-9f);
  check_on_both(2, problem);
}

TEST(quantised_result_depends_on_neither_batch_nor_cores) {
  for (const Cores cores : {Cores::kCube, Cores::kVector}) {
    Problem problem = on(cores, make_problem({11, 64, 160, 3, 2}, "awq"));
    const std::vector<double> all = run_layer(soc_with(2), problem);
    problem.x.erase(problem.x.begin(), problem.x.end() - 64);
    problem.size.tokens = 1;
    CHECK(run_layer(soc_with(5), problem) == std::vector<double>(all.end() - 64, all.end()));
  }
}

TEST(quantised_weights_are_read_once) {
  for (const char* format : kGroupFormats) {
    for (const int64_t tokens : {8, 128}) {
      const Counts counts = counts_of(make_problem({tokens, 64, 96, 8, 2}, format));
      CHECK(counts.costs.weight_reads == 1);
      CHECK((counts.tiling.vector_rows > 0) == (tokens == 8));
    }
  }
}

// qwen3-30b without the experts that the token leaves idle. All of q4_0's traffic, the workspace's
// too, is held against float16's weights alone.
TEST(one_token_in_q4_0_moves_at_most_0_32_of_float16) {
  const Problem problem = make_problem({1, 2048, 768, 8, 8}, "q4_0");
  const ascend_sim::FfnCosts costs = counts_of(problem).costs;
  CHECK(costs.weight_reads == 1);
  CHECK(costs.moved_bytes <= 0.32 * 2 * static_cast<double>(problem.expert_weights.size()));
}

TEST(the_room_for_expanded_weights_is_bounded) {
  for (const Dimensions& size :
       {Dimensions{16, 7168, 2048, 256, 8}, {16, 6144, 32768, 8, 2}, {16, 2048, 768, 2048, 8}}) {
    QuantFfnCall<> call = outline(size);
    call.cores = Cores::kVector;
    const size_t without_panels = prepared(call).workspace_bytes;
    call.cores = Cores::kCube;
    CHECK(prepared(call).workspace_bytes - without_panels <= size_t{48} << 20U);
  }
}

TEST(quantised_calls_that_do_not_fit_are_named) {
  using Ffn = FfnCall<>;
  const auto refuses = [](const char* words, const std::function<void(Ffn&)>& fault) {
    QuantFfnCall<> call = outline({1, 64, 40, 2, 1});
    prepared(call);
    fault(call.ffn);
    expect_refusal(words, [&] { prepared(call); });
  };
  const auto array = [](Type type, const Shape& shape) { return Array{nullptr, type, shape}; };
  refuses("up must have 4 or 8 bits; got 3", [](Ffn& c) { c.up.bits = 3; });
  refuses("down must have groups of 32, 64 or 128; got 0", [](Ffn& c) { c.down.group_size = 0; });
  refuses("down must have a multiple of 8 inputs for 4 bits; got 36", [](Ffn& c) { c.width = 36; });
  refuses("down must lie by row", [](Ffn& c) { c.down.strides = {1280, 1, 64, 128, 64}; });
  refuses("gate_group_scales must be given", [](Ffn& c) { c.gate.scales = {}; });
  refuses("up_group_scales, for its strides, must be [160]",
          [](Ffn& c) { c.up.scales.shape = {159}; });
  refuses("up, for its strides, must be [2560]", [](Ffn& c) { c.up.matrices.shape = {2559}; });
  refuses("up_zero_points, for its strides, must be [160]",
          [&](Ffn& c) { c.up.zero_points = array(Type::kInt8, {80}); });
  refuses("up must have 4 bits for zero points", [&](Ffn& c) {
    c.up.zero_points = array(Type::kInt8, {160});
    c.up.bits = 8;
    c.up.strides[kOutStride] = 64;
  });
  refuses("up_order must be [2, 64]", [&](Ffn& c) { c.up.order = array(Type::kInt32, {64}); });
  refuses("down must have whole groups in a row for an order; got 40", [&](Ffn& c) {
    c.down.order = array(Type::kInt32, {2, 40});
  });
  refuses("need a gate", [&](Ffn& c) {
    c.gate = {};
    c.gate.order = array(Type::kInt32, {2, 64});
  });
  refuses("no kernel takes", [](Ffn& c) { c.up.scales.type = Type::kBfloat16; });
}

}  // namespace ascend_test
