// MoeLayer. tests/python/test_families.py checks values against transformers.
#include "moemesh/layer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "io/samples.h"
#include "layer/wave.h"
#include "moemesh/error.h"

namespace moemesh {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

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

}  // namespace
}  // namespace moemesh
