// The Ascend back end from C++, on the emulator. tests/python/test_ascend.py covers the arithmetic.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "ascend/weight_layout.h"
#include "moemesh/moemesh.h"

namespace moemesh {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Device kEmulator{Backend::AscendSim, 0};

Tensor all(float value, const Shape& shape, DType dtype) {
  return Tensor::view(&value, {}, DType::Float32).broadcast_to(shape).clone().to(dtype);
}

std::vector<float> values_of(const Tensor& tensor) {
  const Tensor host = tensor.to(Device{}).to(DType::Float32);
  return {host.data<float>(), host.data<float>() + host.numel()};
}

/// SwiGLU gives 102400, which float16 cannot hold, and the layer gives 3200.
class AscendBackend : public testing::Test {
 protected:
  AscendBackend() {
    const Tensor fused = all(10, {2, 96, 32}, DType::Float16);
    fused.slice(1, 64, 96).copy_from(all(0x1p-10F, {2, 32, 32}, DType::Float16));
    fused_ = fused.to(kEmulator);
  }

  [[nodiscard]] Tensor layer(const Tensor& x, const Tensor& fused) const {
    const auto [ids, weights] = moe_routing_topk(x, router_, 2);
    const ExpertWeights experts = split_expert_weights(fused);
    return moe_experts(x, ids, weights, experts.gate, experts.up, experts.down);
  }

  Tensor x_ = all(1, {3, 32}, DType::Float16).to(kEmulator);
  Tensor router_ = all(0, {2, 32}, DType::Float16).to(kEmulator);
  Tensor fused_;
};

TEST_F(AscendBackend, TakesDevicePointersAndAStream) {
  const auto borrowed = [](const Tensor& tensor) {
    return Tensor::view(tensor.bytes(), tensor.shape(), tensor.dtype(), {}, {}, kEmulator);
  };
  const AscendStreamScope scope(nullptr);
  const Trace trace;
  const Tensor y = layer(borrowed(x_), borrowed(fused_));
  EXPECT_EQ(y.device(), kEmulator);
  EXPECT_THAT(values_of(y), Each(3200));
  ASSERT_EQ(trace.events().size(), 2);
  for (const TraceEvent& event : trace.events()) EXPECT_EQ(event.backend, Backend::AscendSim);
}

TEST_F(AscendBackend, UsesFusedWeightsInPlace) {
  const ExpertWeights all_experts = split_expert_weights(fused_);
  const auto second = [](const Tensor& matrices) { return matrices.slice(0, 1, 2); };
  EXPECT_EQ(ascend::fused_experts({all_experts.gate, all_experts.up, all_experts.down}).bytes(),
            fused_.bytes());
  EXPECT_EQ(ascend::fused_experts(
                {second(all_experts.gate), second(all_experts.up), second(all_experts.down)})
                .bytes(),
            second(fused_).bytes());
  EXPECT_NE(ascend::fused_experts({all_experts.gate, all_experts.gate, all_experts.down}).bytes(),
            fused_.bytes());
}

TEST_F(AscendBackend, ServesSeveralThreads) {
  Tensor other;
  std::thread thread([&] { other = layer(x_, fused_); });
  const Tensor own = layer(x_, fused_);
  thread.join();
  EXPECT_THAT(values_of(own), Each(3200));
  EXPECT_THAT(values_of(other), Each(3200));
}

TEST_F(AscendBackend, EmulatesThePartThatIsAskedFor) {
  setenv("MOEMESH_ASCEND_SOC", "910B4", 1);
  EXPECT_THAT(values_of(layer(x_, fused_)), Each(3200));
  setenv("MOEMESH_ASCEND_SOC", "310P", 1);
  EXPECT_THAT([&] { return layer(x_, fused_); },
              ThrowsMessage<InvalidArgument>(HasSubstr("MOEMESH_ASCEND_SOC")));
  unsetenv("MOEMESH_ASCEND_SOC");
}

TEST(AscendDevice, LocalCardFollowsTheRankOnTheHost) {
  setenv("LOCAL_RANK", "3", 1);
  EXPECT_EQ(parse_device("ascend:local"), (Device{Backend::Ascend, 3}));
  unsetenv("LOCAL_RANK");
}

}  // namespace
}  // namespace moemesh
