// Argument checks, tiling and number conversion.
#include <cmath>

#include "tests/layer_checks.h"

namespace ascend_test {
namespace {

Platform platform() { return ascend_sim::find_soc("910B1").platform; }

void plan_routing_of(const Shape& x, const Shape& w_gate, int64_t top_k) {
  RoutingOptions options;
  options.top_k = top_k;
  plan_routing(platform(), x, w_gate, options);
}

}  // namespace

TEST(wrong_shapes_are_named) {
  expect_rejection("MoeRoutingTopK: x must have 2 dimensions, got [8]", [] {
    plan_routing_of({8}, {8, 4}, 2);
  });
  expect_rejection("w_gate must be [8, 4], got [9, 4]", [] { plan_routing_of({1, 8}, {9, 4}, 2); });
  expect_rejection("top_k must be 1 to 4, got 5", [] { plan_routing_of({1, 8}, {8, 4}, 5); });
  expect_rejection("top_k must be 1 to 16, got 17", [] { plan_routing_of({1, 8}, {8, 64}, 17); });
  expect_rejection("1 to 512, got 513", [] { plan_routing_of({1, 8}, {8, 513}, 2); });
  expect_rejection("1 to 65535, got 65536", [] { plan_routing_of({1, 65536}, {65536, 4}, 2); });
  expect_rejection("MoeExpertFfn: expert_weights must be [4, 9, 8], got [4, 10, 8]", [] {
    plan_expert_ffn(platform(), {1, 8}, {1, 2}, {1, 2}, {4, 10, 8}, false);
  });
  expect_rejection("expert_ids must be [1, 2], got [3, 2]", [] {
    plan_expert_ffn(platform(), {1, 8}, {3, 2}, {3, 2}, {4, 9, 8}, false);
  });
  expect_rejection("MoeCombine: weights must be [1, 2], got [1, 3]", [] {
    plan_combine(platform(), {1, 2, 8}, {1, 2}, {1, 3});
  });
  expect_rejection("tokens times experts per token", [] {
    plan_combine(platform(), {1 << 20, 1 << 20, 8}, {1 << 20, 1 << 20}, {1 << 20, 1 << 20});
  });
}

TEST(wrong_dtypes_are_named) {
  Problem problem = make_problem({1, 8, 8, 2, 1}, Type::kFloat16);
  problem.weights_type = Type::kBfloat16;
  SimDevice device(soc_with(1));
  DeviceLayer layer(device, problem);
  expect_rejection("no kernel takes float16, float16, int32, bfloat16", [&] { layer.route(); });
}

TEST(invalid_cube_tilings_are_refused) {
  const auto refuses = [](const char* words, int32_t TCubeTiling::*field, int32_t value) {
    TCubeTiling tiling = make_cube_tiling(platform(), 128, 256, 2048);
    tiling.*field = value;
    expect_rejection(words, [&] { validate_cube_tiling(platform(), tiling); });
  };
  refuses("multiples of 16", &TCubeTiling::baseM, 100);
  refuses("L0A", &TCubeTiling::baseM, 272);
  refuses("L0B", &TCubeTiling::baseK, 128);
  refuses("L0C", &TCubeTiling::dbL0C, 2);
  refuses("one or two steps", &TCubeTiling::depthA1, 12);
  refuses("stepM", &TCubeTiling::stepM, 2);
  refuses("K must not be split", &TCubeTiling::singleCoreK, 1024);
}

// The emulator holds each kernel to the buffer sizes that the plan was made for.
TEST(tiling_follows_the_platform) {
  for (const uint64_t ub_kib : {144, 192, 256}) {
    ascend_sim::Soc soc = soc_with(1);
    soc.platform.ub = ub_kib * 1024;
    soc.platform.l1 = ub_kib * 2048;
    for (const Dimensions& size : {Dimensions{130, 300, 8, 512, 1}, {49, 20000, 1, 1, 1}}) {
      Problem problem = make_problem(size, Type::kFloat16);
      problem.weights_type = problem.expert_out_type = problem.y_type = Type::kFloat32;
      SimDevice device(soc);
      DeviceLayer layer(device, problem);
      layer.route();
      CHECK(count_misrouted(problem, layer.ids()) == 0);
      layer.expert_ffn();
      CHECK(device.last_report().ub > usable_ub(soc) * 2 / 3);
      layer.combine();
    }
  }
  Platform tiny = platform();
  tiny.ub = 32768;
  expect_rejection("too small", [&] {
    plan_expert_ffn(tiny, {1, 8}, {1, 1}, {1, 1}, {1, 3, 8}, false);
  });
}

TEST(float16_is_decoded_and_rounded_as_ieee_says) {
  for (uint32_t bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = static_cast<int>(bits >> 10);
    const auto mantissa = static_cast<float>(bits % 1024 + (exponent > 0 ? 1024 : 0));
    const float step = std::ldexp(1.0f, std::max(exponent, 1) - 25);
    const float halfway = (mantissa + 0.5f) * step;
    expect(decode_float16(bits) == mantissa * step &&
               encode_float16(-mantissa * step) == (bits | 0x8000) &&
               encode_float16(halfway) == bits + bits % 2 &&
               encode_float16(std::nextafter(halfway, 0.0f)) == bits &&
               encode_float16(std::nextafter(halfway, INFINITY)) == bits + 1,
           "float16 " + std::to_string(bits));
  }
  CHECK(decode_float16(0xfc00) == -INFINITY && std::isnan(decode_float16(encode_float16(NAN))));
  CHECK(encode_bfloat16(1 + 0x1p-8f) == 0x3f80 && encode_bfloat16(1 + 0x3p-8f) == 0x3f82);
  CHECK(std::isnan(decode_bfloat16(encode_bfloat16(float_from(0x7fffffff)))));
}

TEST(accuracy_check_can_fail) {
  CHECK(measure_accuracy({1, -1}, {1, -1}).passes());
  CHECK(!measure_accuracy({1, -1.06}, {1, -1}).passes());
  CHECK(!measure_accuracy({1, NAN}, {1, -1}).passes());
  const Problem problem = make_problem({1, 8, 1, 4, 2}, Type::kFloat16);
  CHECK(count_misrouted(problem, {1, 1}) == 1 && count_misrouted(problem, {0, 4}) == 1);
}

}  // namespace ascend_test
