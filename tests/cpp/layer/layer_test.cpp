// MoeLayer and its C interface. tests/python/test_families.py checks values against transformers.
#include "moemesh/layer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "io/samples.h"
#include "moemesh/c_api.h"
#include "moemesh/error.h"

extern "C" int run_layer_example(int argc, const char** argv);

namespace moemesh {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

Tensor wave(const Shape& shape) {
  Tensor x = Tensor::empty(shape, DType::Float32);
  for (int64_t at = 0; at < x.numel(); ++at) x.data<float>()[at] = std::sin(static_cast<float>(at));
  return x;
}

std::vector<float> floats_of(const Tensor& y) {
  return {y.data<float>(), y.data<float>() + y.numel()};
}

TEST(MoeLayer, PackedAndInPlaceAgreeAndOutliveTheirFiles) {
  const Tensor x = wave({2, 3, 32});
  for (const samples::Model& model : samples::all_models()) {
    SCOPED_TRACE(model.config);
    const auto load = [&](bool pack) {
      return MoeLayer::load(samples::Folder(model).path(), {.pack = pack});
    };
    const MoeLayer packed = load(true);
    const MoeLayer in_place = load(false);
    EXPECT_EQ(packed.spec().router.layout(), Layout::Packed);
    EXPECT_FALSE(is_mapped(packed.spec().experts.down));
    EXPECT_TRUE(is_mapped(in_place.spec().experts.down));

    const std::vector<float> y = floats_of(packed(x));
    const float largest = *std::ranges::max_element(y);
    EXPECT_GT(largest, 0);
    EXPECT_THAT(floats_of(in_place(x)), Pointwise(FloatNear(largest * 1e-4F), y));
    EXPECT_EQ(packed(wave({0, 32})).shape(), (Shape{0, 32}));
  }
}

TEST(MoeLayer, ProgressRisesToItsTotalAndMayStopTheLoad) {
  const samples::Folder folder(samples::qwen2_moe());
  std::vector<int64_t> remaining;
  MoeLayer::load(folder.path(), {.progress = [&](int64_t done, int64_t total) {
                   remaining.push_back(total - done);
                 }});
  EXPECT_GT(remaining.size(), 5);
  EXPECT_TRUE(std::is_sorted(remaining.rbegin(), remaining.rend()));
  EXPECT_EQ(remaining.back(), 0);

  const auto stop = [](int64_t done, int64_t /*total*/) {
    if (done > 0) throw std::domain_error("stop");
  };
  EXPECT_THROW(MoeLayer::load(folder.path(), {.progress = stop}), std::domain_error);
}

TEST(MoeLayer, ServesThreadsAndSubmittedCalls) {
  const MoeLayer layer = MoeLayer::load(samples::Folder(samples::qwen2_moe()).path());
  const Tensor x = wave({5, 32});
  const std::vector<float> expected = floats_of(layer(x));
  const Pending pending = layer.submit(x);
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] { EXPECT_EQ(floats_of(layer(x)), expected); });
  }
  EXPECT_EQ(floats_of(pending.result()), expected);
}

TEST(MoeLayer, NamesWhatIsWrongWithASpecOrAnInput) {
  LayerSpec spec;
  spec.router = wave({2, 8});
  spec.experts = {.gate = {}, .up = wave({2, 4, 8}), .down = wave({2, 8, 4})};
  EXPECT_THAT(
      [&] {
        MoeLayer{spec}(wave({3, 7}));
      },
      ThrowsMessage<InvalidArgument>(HasSubstr("[..., 8]; got float32 [3, 7]")));
  spec.experts.down = spec.experts.up;
  EXPECT_THAT([&] { MoeLayer{spec}; }, ThrowsMessage<InvalidArgument>(HasSubstr("down [2, H, I]")));
}

TEST(CApi, MatchesTheClass) {
  const samples::Folder folder(samples::qwen2_moe());
  const MoeLayer expected = MoeLayer::load(folder.path());
  moemesh_layer* layer = nullptr;
  ASSERT_EQ(moemesh_layer_load(folder.path().c_str(), 0, 0, &layer), MOEMESH_OK);
  EXPECT_EQ(moemesh_layer_hidden_size(layer), 32);
  EXPECT_EQ(moemesh_layer_num_experts(layer), 2);
  EXPECT_EQ(moemesh_layer_top_k(layer), 1);

  const Tensor x = wave({3, 32});
  std::vector<float> y(96);
  EXPECT_EQ(moemesh_layer_run(layer, MOEMESH_FLOAT32, 3, x.bytes(), y.data()), MOEMESH_OK);
  EXPECT_EQ(y, floats_of(expected(x)));
  EXPECT_EQ(moemesh_layer_run(layer, MOEMESH_BFLOAT16, 0, nullptr, nullptr), MOEMESH_OK);

  const auto [ids, weights] = expected.route(x);
  const auto run_experts = [&, shares = weights.data<float>()](const int32_t* chosen) {
    return moemesh_layer_run_experts(layer, MOEMESH_FLOAT32, 3, x.bytes(), 1, chosen, shares,
                                     y.data());
  };
  EXPECT_EQ(run_experts(ids.data<int32_t>()), MOEMESH_OK);
  const std::vector<float> routed = floats_of(expected.experts(x, ids, weights));
  EXPECT_EQ(y, routed);

  EXPECT_EQ(run_experts(std::array{0, 1, 2}.data()), MOEMESH_INVALID_ARGUMENT);
  EXPECT_EQ(y, routed);
  EXPECT_EQ(run_experts(nullptr), MOEMESH_INVALID_ARGUMENT);
  EXPECT_STREQ(moemesh_last_error(), "moemesh_layer_run_experts: ids is null");
  EXPECT_EQ(moemesh_layer_run(layer, 3, 3, x.bytes(), y.data()), MOEMESH_INVALID_ARGUMENT);
  EXPECT_EQ(moemesh_layer_run(layer, 0, -1, x.bytes(), y.data()), MOEMESH_INVALID_ARGUMENT);
  moemesh_layer_free(layer);
}

TEST(CApi, TellsItsFailuresApart) {
  const samples::Folder folder(samples::qwen2_moe());
  moemesh_layer* layer = nullptr;
  EXPECT_EQ(moemesh_layer_load((folder.path() + "/none").c_str(), 0, 0, &layer),
            MOEMESH_FILE_ERROR);
  EXPECT_EQ(moemesh_layer_load(nullptr, 0, 0, &layer), MOEMESH_INVALID_ARGUMENT);
  EXPECT_EQ(moemesh_layer_load(folder.path().c_str(), 0, 2, &layer), MOEMESH_INVALID_ARGUMENT);
  EXPECT_EQ(moemesh_layer_load(folder.path().c_str(), 7, 0, &layer), MOEMESH_INVALID_ARGUMENT);
  EXPECT_THAT(moemesh_last_error(), HasSubstr("layer 7 is out of range"));
  EXPECT_EQ(moemesh_layer_run(layer, MOEMESH_FLOAT32, 0, nullptr, nullptr),
            MOEMESH_INVALID_ARGUMENT);
  std::thread([] { EXPECT_STREQ(moemesh_last_error(), ""); }).join();
}

TEST(CApi, TheExampleRuns) {
  const samples::Folder folder(samples::qwen2_moe());
  EXPECT_EQ(run_layer_example(3, std::array{"run_layer", folder.path().c_str(), "0"}.data()), 0);
  EXPECT_EQ(run_layer_example(3, std::array{"run_layer", folder.path().c_str(), "1"}.data()), 1);
  EXPECT_EQ(run_layer_example(3, std::array{"run_layer", folder.path().c_str(), "x"}.data()), 2);
}

}  // namespace
}  // namespace moemesh
