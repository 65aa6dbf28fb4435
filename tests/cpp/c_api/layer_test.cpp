#include "moemesh/layer.h"

#include <gmock/gmock.h>

#include <thread>

#include "io/samples.h"
#include "layer/wave.h"
#include "moemesh/c_api.h"

extern "C" int run_layer_example(int argc, const char** argv);

namespace moemesh {
namespace {

using ::testing::HasSubstr;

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
  EXPECT_EQ(moemesh_layer_load(folder.path().c_str(), 0, 4, &layer), MOEMESH_INVALID_ARGUMENT);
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
