// After one call to warm up, a C or C++ call with `out` allocates nothing.
#include <gtest/gtest.h>

#include "c_api/arrays.h"
#include "c_api/count_allocations.h"
#include "cpu/random_tensors.h"
#include "moemesh/moemesh.h"

namespace moemesh::test {
namespace {

template <class Call>
int64_t allocations_once_warm(const Call& call) {
  call();
  return allocations_of([&] {
    for (int turn = 0; turn < 3; ++turn) call();
  });
}

/// Rows that lie apart, which most kernels write in place and the others through the workspace.
Tensor spaced_like(const Tensor& result) {
  Shape shape = result.shape();
  shape.back() += 3;
  return Tensor::empty(shape, result.dtype()).slice(-1, 0, result.size(-1));
}

#define EXPECT_NO_ALLOCATION(op, ...)                                                \
  {                                                                                  \
    const Tensor out = spaced_like(op(__VA_ARGS__));                                 \
    EXPECT_EQ(allocations_once_warm([&] { op##_out(out, __VA_ARGS__); }), 0) << #op; \
  }

#define EXPECT_NO_ALLOCATION_IN_ANY(op, ...)                                         \
  {                                                                                  \
    const auto out = op(__VA_ARGS__);                                                \
    EXPECT_EQ(allocations_once_warm([&] { op##_out(out, __VA_ARGS__); }), 0) << #op; \
  }

class Allocations : public ::testing::TestWithParam<int> {
 protected:
  ContextScope scope_{Context({.threads = GetParam()})};
  std::mt19937 random_{11};
  const Tensor x_ = random_floats({20, 256}, random_);
  const Tensor router_ = random_floats({4, 256}, random_);
  const MoeRoutingTopkResult routed_ = moe_routing_topk(x_, router_, 2);
};

TEST_P(Allocations, AreSeenByTheCounter) {
  EXPECT_GT(allocations_once_warm([&] { static_cast<void>(silu(x_)); }), 0);
}

TEST_P(Allocations, NoneInTheMoeOps) {
  const Tensor& ids = routed_.ids;
  const Tensor bias = random_floats({4, 256}, random_).to(DType::BFloat16);
  const ExpertOptions options{.up_bias = bias, .down_bias = bias, .gate_scale = bias.select(1, 0)};
  for (const DType format : {DType::Float16, DType::Q4_K, DType::FP8_E4M3}) {
    const Tensor stored = random_weights({4, 256, 256}, format, random_);
    const Tensor one = stored.select(0, 0);
    for (const Tensor& w : {stored, pack(stored), Tensor::from_list({one, one, one, one})}) {
      SCOPED_TRACE(describe(w));
      EXPECT_NO_ALLOCATION(moe_experts, x_, ids, routed_.weights, w, w, w, options, true);
      EXPECT_NO_ALLOCATION(grouped_matmul, x_, ids, w);
      EXPECT_NO_ALLOCATION(matmul, x_.slice(0, 0, 2), w, false, true);
    }
  }
  const Tensor w = random_floats({4, 256, 256}, random_);
  EXPECT_NO_ALLOCATION(moe_expert_ffn, x_, ids, w, w, w);
  const Tensor expert_out = moe_expert_ffn(x_, ids, w, w, w);
  EXPECT_NO_ALLOCATION(moe_combine, expert_out, ids, routed_.weights);

  const RoutingOptions routing{.select_bias = bias.select(1, 0), .groups = 2};
  const MoeRoutingTopkResult out{spaced_like(ids), spaced_like(routed_.weights)};
  EXPECT_EQ(allocations_once_warm([&] { moe_routing_topk_out(out, x_, router_, 2, routing); }), 0);
}

TEST_P(Allocations, NoneInTheGradients) {
  const Tensor w = pack(random_weights({4, 256, 256}, DType::Float16, random_));
  const Tensor slots = grouped_matmul(x_, routed_.ids, w);
  EXPECT_NO_ALLOCATION_IN_ANY(moe_experts_grad, x_, routed_.ids, routed_.weights, w, w, w, x_);
  EXPECT_NO_ALLOCATION_IN_ANY(moe_expert_ffn_grad, x_, routed_.ids, w, w, w, slots);
  EXPECT_NO_ALLOCATION_IN_ANY(grouped_matmul_grad, x_, routed_.ids, w, slots);
  EXPECT_NO_ALLOCATION_IN_ANY(moe_routing_topk_grad, x_, router_, routed_.weights, 2);
  EXPECT_NO_ALLOCATION_IN_ANY(rms_norm_grad, x_, x_.select(0, 0), x_);
}

TEST_P(Allocations, NoneInTheGeneralOps) {
  const Tensor x = random_floats({3, 90, 200}, random_).to(DType::Float16).swap_dims(0, 1);
  const Tensor y = x.select(0, 0);
  const std::vector<int64_t> axes{1};
  const std::vector<int64_t> order{2, 0, 1};
  const std::vector<int64_t> flat{-1, 100};
  EXPECT_NO_ALLOCATION(add, x, y);
  EXPECT_NO_ALLOCATION(multiply, x, y);
  EXPECT_NO_ALLOCATION(swiglu, x, y);
  EXPECT_NO_ALLOCATION(silu, x);
  EXPECT_NO_ALLOCATION(softmax, x, 0);
  EXPECT_NO_ALLOCATION(sum, x, axes);
  EXPECT_NO_ALLOCATION(transpose, x, order);
  EXPECT_NO_ALLOCATION(reshape, x, flat);
  EXPECT_NO_ALLOCATION(matmul, x, y, false, true);
  EXPECT_EQ(allocations_once_warm([&] { add_out(x, x, y); }), 0);
  EXPECT_NO_ALLOCATION_IN_ANY(topk, x, 2);
  const Tensor product = matmul(x, y, false, true);
  EXPECT_NO_ALLOCATION_IN_ANY(matmul_grad, x, y, product, false, true);
}

TEST_P(Allocations, NoneInAProgramThatWritesItsArguments) {
  const Tensor w = pack(random_weights({4, 256, 256}, DType::Q4_K, random_));
  const Compiled layer = compile([&](std::span<const Tensor> given) {
    const Tensor normed = rms_norm(given[0]);
    const auto [ids, weights] = moe_routing_topk(normed, router_, 2);
    const Tensor halves = reshape(moe_experts(normed, ids, weights, w, w, w), {20, 2, 128});
    add_out(given[0], given[0], reshape(transpose(halves, {0, 2, 1}), {20, 256}));
    return std::vector<Tensor>();
  });
  const Tensor other = random_floats({20, 256}, random_);
  EXPECT_EQ(allocations_once_warm([&] { layer({x_}); }), 0);
  EXPECT_EQ(allocations_of([&] { layer({other}); }), 0);
}

TEST_P(Allocations, NoneFromCWhateverTheRouting) {
  auto options = moemesh_context_options_default();
  options.threads = GetParam();
  options.should_stop = [](void*) { return 0; };
  const CContext context = context_of(options);
  const Tensor stored = random_weights({4, 256, 256}, DType::Q4_0, random_);
  const CWeights w = borrowed(stored);
  const Tensor y = spaced_like(x_);
  const auto run = [&](const Tensor& ids) {
    EXPECT_EQ(moemesh_moe_experts(context, CArray(x_), CArray(ids), CArray(routed_.weights), w, w,
                                  w, nullptr, CArray(y)),
              MOEMESH_OK);
  };
  const Tensor skewed = Tensor::zeros({20, 2}, DType::Int32);
  run(routed_.ids);
  EXPECT_EQ(allocations_of([&] { run(routed_.ids); }), 0);
  EXPECT_EQ(allocations_of([&] { run(skewed); }), 0);
}

INSTANTIATE_TEST_SUITE_P(Threads, Allocations, ::testing::Values(1, 3));

}  // namespace
}  // namespace moemesh::test
