// The dispatch path, with a mock device whose kernels leave a mark on their results.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>

#include "api/run_kernel.h"
#include "core/memory.h"
#include "core/registry.h"
#include "moemesh/moemesh.h"

namespace moemesh {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// The card's slot is free in a build without the vendor's toolkit.
constexpr Device kCard{Backend::Ascend, 1};
constexpr float kMark = 42;

struct MockMemory : DeviceMemory {
  std::shared_ptr<std::byte> allocate(int /*index*/, int64_t bytes) override {
    return allocate_host(bytes, "a mock device");
  }
  void upload(int /*index*/, std::byte* device, const std::byte* host, int64_t bytes) override {
    std::memcpy(device, host, static_cast<size_t>(bytes));
  }
  void download(int /*index*/, std::byte* host, const std::byte* device, int64_t bytes) override {
    std::memcpy(host, device, static_cast<size_t>(bytes));
  }
  void copy(int index, std::byte* target, const std::byte* source, int64_t bytes) override {
    upload(index, target, source, bytes);
  }
};

void mock_routing(const Tensor& x, const Tensor& router, int64_t /*top_k*/,
                  const RoutingOptions& options, const Tensor& ids, const Tensor& weights) {
  for (const Tensor* tensor : {&x, &router, &options.logit_bias, &ids, &weights}) {
    EXPECT_TRUE(!tensor->defined() || tensor->device() == kCard);
  }
  std::fill_n(ids.data<int32_t>(), ids.numel(), 0);
  std::fill_n(weights.data<float>(), weights.numel(), kMark);
}

std::string decline_groups(const Tensor& /*x*/, const Tensor& /*router*/, int64_t /*top_k*/,
                           const RoutingOptions& options) {
  return options.groups > 1 ? "no groups here" : "";
}

Tensor floats(const std::vector<float>& values, const Shape& shape) {
  return Tensor::view(values.data(), shape, DType::Float32).clone();
}

std::vector<float> values_of(const Tensor& tensor) {
  const Tensor host = tensor.to(Device{}).to(DType::Float32);
  return {host.data<float>(), host.data<float>() + host.numel()};
}

class Dispatch : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    static MockMemory memory;
    register_device_memory(kCard.backend, memory);
    auto& kernels = registered_kernels<kernel::MoeRoutingTopk>();
    std::erase_if(kernels, [](const auto& kernel) { return kernel.backend == kCard.backend; });
    kernels.push_back({.backend = kCard.backend,
                       .dtypes = {DType::Float32},
                       .run = mock_routing,
                       .decline = decline_groups});
  }

  void expect_fallback(const Tensor& weights, const char* reason) const {
    EXPECT_EQ(weights.device(), kCard);
    EXPECT_THAT(values_of(weights), ElementsAre(1));
    const TraceEvent event = trace_.events().at(0);
    EXPECT_EQ(event.backend, Backend::Cpu);
    EXPECT_TRUE(event.fallback);
    EXPECT_THAT(event.fallback_reason, HasSubstr(reason));
  }

  const Tensor x_ = floats({1, 2}, {1, 2});
  const Tensor router_ = floats({1, 0, 0, 1}, {2, 2});
  Trace trace_;
};

TEST_F(Dispatch, HostInputsRunOnTheCpu) {
  const auto [ids, weights] = moe_routing_topk(x_, router_, 1, {.scale = 3});
  EXPECT_THAT(values_of(ids), ElementsAre(1));
  EXPECT_THAT(values_of(weights), ElementsAre(3));
  const TraceEvent event = trace_.events().at(0);
  EXPECT_EQ(event.op, "moe_routing_topk");
  EXPECT_EQ(event.backend, Backend::Cpu);
  EXPECT_FALSE(event.fallback);
}

TEST_F(Dispatch, OneDeviceInputTakesTheOthersAlong) {
  const Tensor weights =
      moe_routing_topk(x_.to(kCard), router_, 1, {.logit_bias = floats({0, 0}, {2})}).weights;
  EXPECT_EQ(weights.device(), kCard);
  EXPECT_THAT(values_of(weights), ElementsAre(kMark));
  EXPECT_EQ(trace_.events().at(0).backend, kCard.backend);
  EXPECT_FALSE(trace_.events().at(0).fallback);
}

TEST_F(Dispatch, ResultsGoToTheFirstInputsDevice) {
  const Tensor weights = moe_routing_topk(x_, router_.to(kCard), 1).weights;
  EXPECT_EQ(weights.device(), Device{});
  EXPECT_THAT(values_of(weights), ElementsAre(kMark));
}

TEST_F(Dispatch, ADeclinedOptionFallsBack) {
  expect_fallback(moe_routing_topk(x_.to(kCard), router_, 1, {.groups = 2}).weights,
                  "no groups here");
}

TEST_F(Dispatch, AnotherDtypeFallsBack) {
  expect_fallback(moe_routing_topk(x_.to(DType::Float16).to(kCard), router_, 1).weights,
                  "no kernel for float16 on ascend");
}

TEST_F(Dispatch, PackedWeightsFallBack) {
  expect_fallback(moe_routing_topk(x_.to(kCard), pack(router_), 1).weights, "packed");
}

TEST_F(Dispatch, AnOpWithoutADeviceKernelFallsBack) {
  expect_fallback(softmax(floats({5}, {1}).to(kCard)), "no kernel");
}

TEST_F(Dispatch, AProgramRunsItsDeviceNodesBetweenTheOthers) {
  const Compiled block = compile([&](std::span<const Tensor> given) {
    const Tensor weights = moe_routing_topk(add(given[0], given[0]).to(kCard), router_, 1).weights;
    return std::vector{weights, multiply(given[0], weights.to(Device{})), softmax(weights)};
  });
  for (const float value : {1.0F, 3.0F}) {
    const std::vector<Tensor> results = block({floats({value, 2}, {1, 2})});
    EXPECT_EQ(results[0].device(), kCard);
    EXPECT_THAT(values_of(results[1]), ElementsAre(value * kMark, 2 * kMark));
    EXPECT_THAT(values_of(results[2]), ElementsAre(1));
  }
}

TEST_F(Dispatch, AnErrorNamesTheOpAndLeavesNoEvent) {
  EXPECT_THAT([&] { add(x_, Tensor()); },
              ThrowsMessage<InvalidArgument>(
                  testing::StrEq("add: y must be float32, float16 or bfloat16; got no tensor")));
  EXPECT_THAT([&] { moe_routing_topk(x_, router_, 1, {.score = static_cast<Score>(9)}); },
              ThrowsMessage<InvalidArgument>(HasSubstr("score has no value number 9")));
  EXPECT_TRUE(trace_.events().empty());
}

TEST_F(Dispatch, AStoppedTraceRecordsNoMore) {
  silu(x_);
  trace_.stop();
  silu(x_);
  EXPECT_EQ(trace_.events().size(), 1);
}

TEST(Kernels, WriteFloat32WhenTheOutputAsksForIt) {
  const Tensor x = floats({60000, 60000}, {2}).to(DType::Float16);
  const Tensor out = Tensor::empty({}, DType::Float32);
  test::run_kernel("sum", x, std::vector<int64_t>{}, false, out);
  EXPECT_THAT(values_of(out), ElementsAre(120000));
  test::run_kernel("matmul", x, floats({2, 1}, {2}), false, false, out);
  EXPECT_THAT(values_of(out), ElementsAre(180000));
}

TEST(Ops, TakeEmptyTensorsWithNullData) {
  const auto none = [](const Shape& shape, DType dtype = DType::Float32) {
    return Tensor::view(nullptr, shape, dtype);
  };
  const Tensor weight = Tensor::zeros({2, 3, 3}, DType::Float16);
  const Tensor ids = none({0, 2}, DType::Int64);
  EXPECT_EQ(moe_routing_topk(none({0, 3}), weight.select(0, 0), 2).ids.shape(), (Shape{0, 2}));
  EXPECT_EQ(moe_expert_ffn(none({0, 3}), ids, {}, weight, weight).shape(), (Shape{0, 2, 3}));
  EXPECT_EQ(moe_combine(none({0, 2, 3}), ids, none({0, 2})).shape(), (Shape{0, 3}));
  EXPECT_EQ(moe_experts(none({0, 3}), ids, none({0, 2}), weight, weight, weight).shape(),
            (Shape{0, 3}));
  EXPECT_THAT(values_of(sum(none({0, 2}), {0})), ElementsAre(0, 0));
  EXPECT_THAT(values_of(matmul(none({1, 0}), none({0, 2}))), ElementsAre(0, 0));
}

TEST(Ops, GeneralOpsWorkThroughManyPiecesOfAStridedInput) {
  constexpr int64_t kRows = 300;
  constexpr int64_t kColumns = 128;
  const Tensor ones = floats({1}, {1}).to(DType::BFloat16).broadcast_to({kRows, kColumns});
  const Tensor shares = softmax(transpose(add(ones, ones), {1, 0}), 0);
  EXPECT_THAT(values_of(sum(reshape(shares, {-1, 4}))), ElementsAre(kRows));
  EXPECT_THAT(values_of(sum(topk(shares, 64, 0).values, {0})), testing::Each(0.5F));
  EXPECT_THAT(values_of(matmul_grad(ones, shares, matmul(ones, shares)).y_grad),
              testing::Each(kRows));
}

}  // namespace
}  // namespace moemesh
