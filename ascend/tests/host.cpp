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

Experts experts_by_row(int64_t count, int64_t width, int64_t hidden) {
  const Matrices up{count, width, hidden, width * hidden, hidden, 1};
  return {up,     up, {count, hidden, width, width * hidden, width, 1}, true, Element::kFloat16,
          nullptr};
}

}  // namespace

TEST(wrong_shapes_are_named) {
  expect_rejection("x must have 2 dimensions, got [8]", [] { plan_routing_of({8}, {8, 4}, 2); });
  expect_rejection("w_gate must be [8, 4], got [9, 4]", [] { plan_routing_of({1, 8}, {9, 4}, 2); });
  expect_rejection("top_k must be 1 to 4, got 5", [] { plan_routing_of({1, 8}, {8, 4}, 5); });
  expect_rejection("top_k must be 1 to 32, got 33", [] { plan_routing_of({1, 8}, {8, 64}, 33); });
  expect_rejection("1 to 1024, got 1025", [] { plan_routing_of({1, 8}, {8, 1025}, 2); });
  expect_rejection("1 to 65535, got 65536", [] { plan_routing_of({1, 65536}, {65536, 4}, 2); });
  expect_rejection("expert_ids must be [1, 2], got [3, 2]", [] {
    plan_expert_ffn(platform(), {1, 8}, {3, 2}, experts_by_row(4, 3, 8), {});
  });
  expect_rejection("down must lie by row or by column", [] {
    Experts experts = experts_by_row(4, 3, 8);
    experts.down.in_stride = 2;
    plan_expert_ffn(platform(), {1, 8}, {1, 2}, experts, {});
  });
  expect_rejection("tokens times experts per token", [] {
    plan_combine(platform(), {1 << 20, 1 << 20, 8});
  });
}

// Each call has one fault, after which a kernel would read past an array or misread it.
TEST(definitions_refuse_arrays_that_do_not_fit) {
  const auto array = [](Type type, const Shape& shape) { return Array{nullptr, type, shape}; };
  const auto is_accepted = [](const Call& call) {
    try {
      spell_out(call, [](const char* op, const auto&... arguments) {
        ascend_sim::prepare(soc_with(1), op, {ascend_sim::Argument(arguments)...});
      });
    } catch (const std::invalid_argument&) {
      return false;
    }
    return true;
  };
  const Array x = array(Type::kFloat16, {1, 8});
  const Array ids = array(Type::kInt32, {1, 2});
  const Array terms = array(Type::kFloat16, {1, 2, 8});
  const ProjectionArrays<> square{array(Type::kFloat16, {256}), {}, {}, {}, {64, 8, 1, 8, 8}};
  const FfnCall<> right{x, ids, {}, square, square, square, 4, 8, {}, terms};
  CHECK(is_accepted(right));
  const std::function<void(FfnCall<>&)> faults[] = {
      [](FfnCall<>& c) { c.down.matrices.shape = {255}; },
      [](FfnCall<>& c) { c.gate.strides[kExpertStride] = 65; },
      [&](FfnCall<>& c) { c.up.bias = array(Type::kFloat32, {31}); },
      [&](FfnCall<>& c) { c.up.scale = array(Type::kFloat32, {3}); },
      [&](FfnCall<>& c) { c.up.scales = array(Type::kFloat32, {32}); },
      [&](FfnCall<>& c) {
        c.input_weights = array(Type::kFloat32, {1, 1});
      },
      [](FfnCall<>& c) {
        c.gate.matrices.type = c.up.matrices.type = c.down.matrices.type = Type::kInt8;
      },
      [](FfnCall<>& c) { c.options.clamp = NAN; },
      [](FfnCall<>& c) {
        c.expert_out.shape = {1, 2, 7};
      }};
  for (const auto& fault : faults) {
    FfnCall<> wrong = right;
    fault(wrong);
    CHECK(!is_accepted(wrong));
  }
  const Array weights = array(Type::kFloat16, {1, 2});
  for (const int64_t rows : {9, 10}) {
    const Array stack = array(Type::kFloat16, {4, rows, 8});
    CHECK(is_accepted(MoeExpertFfnCall{x, ids, weights, stack, false, terms}) == (rows == 9));
  }
  CHECK(is_accepted(MoeCombineCall{terms, ids, weights, x}));
  CHECK(!is_accepted(MoeCombineCall{terms, ids, array(Type::kFloat16, {1, 3}), x}));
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
  tiny.ub = 16384;
  expect_rejection("too small", [&] {
    plan_expert_ffn(tiny, {1, 8}, {1, 1}, experts_by_row(1, 1, 8), {});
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

}  // namespace ascend_test
