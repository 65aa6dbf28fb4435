// The Ascend back end from C++, on the emulator. tests/python/test_ascend.py covers the arithmetic.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <thread>

#include "layer/wave.h"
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

TEST_F(AscendBackend, ReadsExpertsInPlaceAsEnginesHoldThem) {
  const Tensor gate = wave({2, 24, 32}).to(DType::Float16);
  const Tensor up = wave({3, 24, 32}).slice(0, 1, 3).to(DType::Float16);
  const Tensor down = wave({2, 32, 24}).to(DType::Float16);
  const auto routed = moe_routing_topk(x_, router_, 2);
  const auto run = [&](const Tensor& g, const Tensor& u, const Tensor& d) {
    return values_of(moe_experts(x_, routed.ids, routed.weights, g, u, d));
  };
  const std::vector<float> expected = run(gate, up, down);

  using Half = std::function<Tensor(const Tensor&, int64_t)>;
  const Half by_rows = [](const Tensor& all, int64_t i) {
    return all.reshaped({2, 2, 24, 32}).select(1, i);
  };
  const Half by_columns = [](const Tensor& all, int64_t i) {
    return all.reshaped({2, 32, 2, 24}).select(2, i).swap_dims(1, 2);
  };
  const Half by_alternate_rows = [](const Tensor& all, int64_t i) {
    return all.reshaped({2, 24, 2, 32}).select(2, i);
  };
  const Half by_alternate_columns = [](const Tensor& all, int64_t i) {
    return all.reshaped({2, 32, 24, 2}).select(3, i).swap_dims(1, 2);
  };
  const Tensor down_by_column = down.swap_dims(1, 2).clone().to(kEmulator).swap_dims(1, 2);
  for (const Half* half : {&by_rows, &by_columns, &by_alternate_rows, &by_alternate_columns}) {
    for (const int64_t gate_at : {0, 1}) {
      const Tensor host = Tensor::empty({2 * gate.numel()}, DType::Float16);
      (*half)(host, gate_at).copy_from(gate);
      (*half)(host, 1 - gate_at).copy_from(up);
      const Tensor held = host.to(kEmulator);
      const Trace trace;
      EXPECT_EQ(run((*half)(held, gate_at), (*half)(held, 1 - gate_at), down_by_column), expected);
      const bool is_readable = half != &by_alternate_columns || gate_at == 0;
      EXPECT_EQ(trace.events()[0].host_copy_bytes == routed.ids.nbytes(), is_readable);
    }
  }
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
