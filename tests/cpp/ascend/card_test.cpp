// The device `ascend` as a serving engine uses it, on the test runtime.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <thread>

#include "acl_test.h"
#include "core/memory.h"
#include "layer/wave.h"
#include "moemesh/moemesh.h"

namespace moemesh {
namespace {

constexpr Device kCard{Backend::Ascend, 1};
constexpr int64_t kTokens = 5, kHidden = 64, kWidth = 40, kExperts = 8;

Tensor noise(const Shape& shape, float reach, DType dtype = DType::BFloat16) {
  static std::mt19937 random(1);
  const Tensor values = Tensor::empty(shape, DType::Float32);
  std::generate_n(values.data<float>(), values.numel(),
                  [reach] { return std::uniform_real_distribution(-reach, reach)(random); });
  return values.to(dtype);
}

ExpertWeights noisy_experts(int64_t count, bool int8) {
  const auto stack = [&](int64_t rows, int64_t columns) {
    if (!int8) return noise({count, rows, columns}, 0.3F);
    const Tensor codes = Tensor::empty({count, rows, columns}, DType::INT8_SCALED);
    const std::vector<float> values = floats_of(noise(codes.shape(), 127, DType::Float32));
    std::ranges::transform(values, reinterpret_cast<int8_t*>(codes.bytes()),
                           [](float value) { return static_cast<int8_t>(value); });
    return codes.with_scales(noise({count, rows, 1}, 0.004F), {1, columns});
  };
  return {stack(kWidth, kHidden), stack(kWidth, kHidden), stack(kHidden, kWidth)};
}

LayerSpec plain_layer(bool int8) {
  LayerSpec spec;
  spec.router = noise({kExperts, kHidden}, 0.3F);
  spec.top_k = 2;
  spec.experts = noisy_experts(kExperts, int8);
  return spec;
}

LayerSpec like_deepseek(bool int8) {
  LayerSpec spec = plain_layer(int8);
  spec.routing = {.score = Score::Sigmoid,
                  .scale = 2.5F,
                  .select_bias = noise({kExperts}, 0.2F),
                  .groups = 4,
                  .top_groups = 2};
  spec.shared = noisy_experts(1, int8);
  return spec;
}

LayerSpec like_gpt_oss(bool int8) {
  LayerSpec spec = plain_layer(int8);
  spec.routing.logit_bias = noise({kExperts}, 0.5F);
  spec.expert_options = {.alpha = 1.702F,
                         .clamp = 2.0F,
                         .up_offset = 1,
                         .gate_bias = noise({kExperts, kWidth}, 0.5F),
                         .up_bias = noise({kExperts, kWidth}, 0.5F),
                         .down_bias = noise({kExperts, kHidden}, 0.5F)};
  return spec;
}

std::vector<float> read_back(const Tensor& y) {
  return floats_of(y.to(Device{}).to(DType::Float32));
}

double error_from_exact_cpu(const LayerSpec& spec, const Tensor& x, const std::vector<float>& y) {
  set_exact_activations(true);
  const std::vector<float> exact = floats_of(MoeLayer(spec)(x.to(DType::Float32)));
  set_exact_activations(false);
  double error = 0, energy = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(y[i] - exact[i], 2);
    energy += std::pow(exact[i], 2);
  }
  return std::sqrt(error / energy);
}

class AscendCard : public testing::Test {
 protected:
  AscendCard() {
    aclrtSetDevice(kCard.index);
    aclrtCreateStream(&stream_);
  }

  ~AscendCard() override {
    aclrtSynchronizeStream(stream_);
    aclrtDestroyStream(stream_);
    aclrtResetDevice(kCard.index);
    EXPECT_STREQ(acl_test_take_faults(), "");
  }

  void check_captured(const LayerSpec& spec, double bound) {
    const MoeLayer layer(spec, {.device = kCard});
    const Tensor next_x = noise(x_.shape(), 1);
    std::vector<float> expected;
    int64_t workspace_bytes = 0;
    {
      const Tensor on_card = next_x.to(kCard);
      const AscendStreamScope sizing(stream_);
      layer.forward_out(y_, on_card);
      workspace_bytes = sizing.workspace_bytes();
      expected = read_back(y_);
    }
    EXPECT_LT(error_from_exact_cpu(spec, next_x, expected), bound);
    layer.forward_out(y_, x_);
    const Tensor workspace = Tensor::empty({workspace_bytes}, DType::UInt8, kCard);

    const AclTestCounts before = acl_test_counts();
    aclmdlRI graph = nullptr;
    aclmdlRICaptureBegin(stream_, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL);
    {
      const AscendStreamScope queued(stream_, workspace);
      const Trace trace;
      layer.forward_out(y_, x_);
      for (const TraceEvent& event : trace.events()) EXPECT_EQ(event.backend, Backend::Ascend);
    }
    aclmdlRICaptureEnd(stream_, &graph);
    const AclTestCounts after = acl_test_counts();
    EXPECT_EQ(after.allocations, before.allocations);
    EXPECT_EQ(after.synchronizations, before.synchronizations);
    EXPECT_EQ(after.host_copies, before.host_copies);
    EXPECT_EQ(after.live_objects, before.live_objects + 1);

    EXPECT_NE(read_back(y_), expected);
    aclrtMemcpy(x_.bytes(), x_.nbytes(), next_x.bytes(), x_.nbytes(), ACL_MEMCPY_HOST_TO_DEVICE);
    aclmdlRIExecuteAsync(graph, stream_);
    aclrtSynchronizeStream(stream_);
    aclmdlRIDestroy(graph);
    EXPECT_EQ(read_back(y_), expected);
  }

  /// Puts a copy into x_ on the stream, and expects a layer in a scope to see it.
  void check_runs_behind_the_caller(aclrtStream stream, bool queued) {
    const MoeLayer layer(plain_layer(false), {.device = kCard});
    const Tensor next_x = noise(x_.shape(), 1).to(kCard);
    const std::vector<float> expected = read_back(layer(next_x));
    aclrtContext before = nullptr, after = nullptr;
    aclrtGetCurrentContext(&before);
    aclrtMemcpyAsync(x_.bytes(), x_.nbytes(), next_x.bytes(), x_.nbytes(),
                     ACL_MEMCPY_DEVICE_TO_DEVICE, stream);
    {
      const auto scope = queued ? AscendStreamScope(stream, workspace_) : AscendStreamScope(stream);
      EXPECT_NO_THROW(layer.forward_out(y_, x_));
    }
    aclrtGetCurrentContext(&after);
    EXPECT_EQ(after, before);
    aclrtSynchronizeStream(stream);
    EXPECT_EQ(read_back(y_), expected);
  }

  Tensor x_ = noise({kTokens, kHidden}, 1).to(kCard);
  Tensor y_ = Tensor::empty(x_.shape(), x_.dtype(), kCard);
  Tensor workspace_ = Tensor::empty({20 << 20}, DType::UInt8, kCard);
  aclrtStream stream_ = nullptr;
};

TEST_F(AscendCard, WholeLayersAreCapturedAndReplayed) {
  for (const auto make : {like_deepseek, like_gpt_oss}) {
    check_captured(make(false), 5e-3);
    check_captured(make(true), 1.5e-2);
  }
}

TEST_F(AscendCard, ANullStreamIsTheDefaultStream) {
  for (const bool queued : {false, true}) check_runs_behind_the_caller(nullptr, queued);
}

TEST_F(AscendCard, AScopeKeepsACreatedContext) {
  aclrtContext original = nullptr, created = nullptr;
  aclrtStream stream = nullptr;
  aclrtGetCurrentContext(&original);
  aclrtCreateContext(&created, kCard.index);
  aclrtCreateStream(&stream);
  for (const bool queued : {false, true}) {
    check_runs_behind_the_caller(stream, queued);
    check_runs_behind_the_caller(nullptr, queued);
  }
  aclrtDestroyStream(stream);
  aclrtDestroyContext(created);
  aclrtSetCurrentContext(original);
}

TEST_F(AscendCard, AThreadWithNoContextOnTheCardGetsItsDefault) {
  for (const bool on_other_card : {false, true}) {
    std::thread([&] {
      if (on_other_card) aclrtSetDevice(0);
      const AscendStreamScope scope(stream_);
      EXPECT_NO_THROW((void)read_back(x_));
      if (on_other_card) aclrtResetDevice(0);
    }).join();
  }
}

TEST_F(AscendCard, AWorkspaceIsAlignedTo64Bytes) {
  const auto from = [&](int64_t offset) { return workspace_.slice(0, offset, workspace_.size(0)); };
  EXPECT_THAT([&] { const AscendStreamScope queued(stream_, from(32)); },
              testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("aligned to 64 bytes")));
  workspace_ = from(64);
  check_runs_behind_the_caller(stream_, true);
}

TEST_F(AscendCard, PiecesOfAWorkspaceHaveTheSpareBytesOfAnAllocation) {
  const AscendStreamScope queued(stream_, workspace_);
  const Tensor first = Tensor::empty({512}, DType::UInt8, kCard);
  const Tensor second = Tensor::empty({512}, DType::UInt8, kCard);
  EXPECT_GE(second.bytes() - first.bytes(), 512 + 32);
}

TEST_F(AscendCard, ACopyBetweenUnalignedAddressesGoesThroughTheHost) {
  const Tensor values = noise({64}, 1);
  const Tensor source = values.to(kCard);
  const Tensor target = Tensor::empty({64}, values.dtype(), kCard);
  const auto part = [](const Tensor& all, int64_t begin) { return all.slice(0, begin, begin + 9); };
  for (const auto& [to, from] : {std::pair(0, 16), std::pair(1, 32)}) {
    EXPECT_NO_THROW(overwrite(part(target, to), part(source, from)));
    EXPECT_EQ(read_back(part(target, to)), read_back(part(values, from)));
  }
  const AscendStreamScope queued(stream_, workspace_);
  overwrite(part(target, 0), part(source, 32));
  EXPECT_THAT([&] { overwrite(part(target, 16), part(source, 0)); },
              testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("aligned to 64 bytes")));
  aclrtSynchronizeStream(stream_);
}

TEST_F(AscendCard, BlockingCallsLeakNothing) {
  const LayerSpec spec = like_deepseek(true);
  const auto run = [&] { return read_back(MoeLayer(spec, {.device = kCard})(x_)); };
  const std::vector<float> first = run();  // The stream keeps its workspace.
  const int64_t live = acl_test_counts().live_objects;
  EXPECT_EQ(run(), first);
  EXPECT_EQ(acl_test_counts().live_objects, live);
}

TEST_F(AscendCard, AQueuedCallSaysWhatWouldMakeItWait) {
  const MoeLayer layer(like_gpt_oss(false), {.device = kCard});
  const auto refuses = [&](const Tensor& workspace, const char* words, auto call) {
    const AscendStreamScope queued(stream_, workspace);
    EXPECT_THAT(call, testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(words)));
  };
  refuses(workspace_, "through the host", [&] { layer.forward_out(y_, noise(x_.shape(), 1)); });
  refuses(workspace_, "cannot fall back", [&] { return silu(x_); });
  refuses(workspace_.slice(0, 0, 4096), "needs at least", [&] { layer.forward_out(y_, x_); });
  EXPECT_THROW(AscendStreamScope(stream_, wave({8})), InvalidArgument);
}

TEST_F(AscendCard, AQueuedBadIdGivesNan) {
  const MoeLayer layer(like_gpt_oss(false), {.device = kCard});
  const auto routed = layer.route(x_);
  const Tensor ids = routed.first.to(Device{});
  ids.data<int32_t>()[2] = kExperts;
  const Tensor bad_ids = ids.to(kCard);
  EXPECT_THROW((void)layer.experts(x_, bad_ids, routed.second), InvalidArgument);
  Tensor y;
  {
    const AscendStreamScope queued(stream_, workspace_);
    y = layer.experts(x_, bad_ids, routed.second);
  }
  aclrtSynchronizeStream(stream_);
  const std::vector<float> values = read_back(y);
  for (size_t i = 0; i < values.size(); ++i) EXPECT_EQ(std::isnan(values[i]), i / kHidden == 1);
}

}  // namespace
}  // namespace moemesh
