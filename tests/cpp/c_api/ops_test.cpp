// The C functions give the bits of the C++ ones, which have the tests against float64.
#include <gmock/gmock.h>

#include "c_api/arrays.h"
#include "cpu/random_tensors.h"
#include "moemesh/moemesh.h"

extern "C" int engine_example();

namespace moemesh::test {
namespace {

using ::testing::HasSubstr;

// Programs that were compiled against a release rely on these places.
static_assert(offsetof(moemesh_moe_experts_options, weight_input) == 88 &&
              offsetof(moemesh_moe_experts_options, down_scale) == 80 &&
              offsetof(moemesh_moe_expert_ffn_options, down_scale) == 80 &&
              offsetof(moemesh_moe_routing_topk_options, renormalize_epsilon) == 72 &&
              offsetof(moemesh_matmul_options, transpose_y) == 16 &&
              offsetof(moemesh_context_options, user) == 48 && sizeof(moemesh_array) == 80);

class COps : public ::testing::Test {
 protected:
  moemesh_status experts(const moemesh_moe_experts_options* options,
                         moemesh_context* context = nullptr) const {
    return moemesh_moe_experts(context, CArray(x_), CArray(ids_), CArray(weights_), c_w_, c_w_,
                               c_w_, options, CArray(y_));
  }
  static void expect_refusal(moemesh_status status, const char* message) {
    EXPECT_EQ(status, MOEMESH_INVALID_ARGUMENT);
    EXPECT_THAT(moemesh_last_error(), HasSubstr(message));
  }

  std::mt19937 random_{4};
  const Tensor x_ = random_floats({9, 64}, random_);
  const Tensor w_ = random_weights({4, 64, 64}, DType::Q4_0, random_);
  const Tensor bias_ = random_floats({4, 64}, random_);
  const Tensor ids_ = moe_routing_topk(x_, bias_, 2).ids;
  const Tensor weights_ = random_floats({9, 2}, random_);
  const Tensor y_ = Tensor::zeros({9, 70}, DType::Float32).slice(1, 3, 67);
  const CWeights c_w_ = borrowed(w_);
};

TEST_F(COps, RoutingTakesEveryOption) {
  const Tensor router = random_floats({8, 64}, random_);
  const Tensor biases = random_floats({2, 8}, random_);
  const CArray logit_bias(biases.select(0, 0));
  const CArray select_bias(biases.select(0, 1));
  const moemesh_moe_routing_topk_options options{sizeof options,
                                                 MOEMESH_SCORE_SIGMOID,
                                                 1,
                                                 2.5,
                                                 logit_bias,
                                                 select_bias,
                                                 4,
                                                 2,
                                                 MOEMESH_GROUP_SCORE_MAX,
                                                 0.5};
  const auto expected = moe_routing_topk(x_, router, 2,
                                         {Score::Sigmoid, true, 2.5, biases.select(0, 0),
                                          biases.select(0, 1), 4, 2, GroupScore::Max, 0.5});
  ASSERT_EQ(moemesh_moe_routing_topk(nullptr, CArray(x_), borrowed(router), 2, &options,
                                     CArray(ids_), CArray(weights_)),
            MOEMESH_OK);
  EXPECT_TRUE(same_bits(ids_, expected.ids) && same_bits(weights_, expected.weights));
}

TEST_F(COps, ExpertsTakeEveryOption) {
  const Tensor b = random_floats({3, 4, 64}, random_);
  const auto bias = [&](int index) { return b.select(0, index); };
  const auto scale = [&](int index) { return bias_.select(1, index); };
  const CArray arrays[] = {bias(0), bias(1), bias(2), scale(0), scale(1), scale(2)};
  moemesh_moe_experts_options options{sizeof options,
                                      MOEMESH_ACTIVATION_SILU,
                                      1.7,
                                      2,
                                      1,
                                      arrays[0],
                                      arrays[1],
                                      arrays[2],
                                      arrays[3],
                                      arrays[4],
                                      arrays[5],
                                      1};
  const ExpertOptions same{Activation::Silu, 1.7F,    2,        1,        bias(0),
                           bias(1),          bias(2), scale(0), scale(1), scale(2)};
  ASSERT_EQ(experts(&options), MOEMESH_OK);
  EXPECT_TRUE(same_bits(y_, moe_experts(x_, ids_, weights_, w_, w_, w_, same, true)));

  options = moemesh_moe_experts_options_default();
  ASSERT_EQ(experts(&options), MOEMESH_OK);
  EXPECT_TRUE(same_bits(y_, moe_experts(x_, ids_, weights_, w_, w_, w_)));
}

TEST_F(COps, EveryFormatIsBorrowedAndPackedInEitherLayout) {
  const Tensor x = random_floats({9, 256}, random_);
  const Tensor y = Tensor::empty({9, 2, 40}, DType::Float32);
  for (const DType format : weight_formats()) {
    const Tensor w = random_weights({4, 40, 256}, format, random_);
    const CWeights stored = borrowed(w);
    auto options = moemesh_pack_options_default();
    ASSERT_EQ(moemesh_weights_affordable_layout(stored, INT64_MAX, 0, &options.layout), MOEMESH_OK);
    EXPECT_EQ(options.layout, MOEMESH_LAYOUT_COMPACT);
    ASSERT_EQ(moemesh_weights_affordable_layout(stored, w.nbytes(), 0, &options.layout),
              MOEMESH_OK);
    EXPECT_EQ(options.layout == MOEMESH_LAYOUT_FAST, format_of(format).fast_bytes != 0);
    int64_t bytes = 0;
    ASSERT_EQ(moemesh_weights_packed_bytes(stored, &options, &bytes), MOEMESH_OK);
    EXPECT_EQ(bytes, packed_bytes(w, {.layout = Layout::Fast}));
    const CWeights packed(
        [&](auto** made) { return moemesh_weights_pack(nullptr, stored, &options, made); });
    ASSERT_EQ(moemesh_grouped_matmul(nullptr, CArray(x), CArray(ids_), packed, nullptr, CArray(y)),
              MOEMESH_OK);
    EXPECT_TRUE(same_bits(y, grouped_matmul(x, ids_, pack(w)))) << dtype_name(format);
  }
}

TEST_F(COps, ProductsTakeStackedSlicedAndPackedWeights) {
  const Tensor fp8 = random_weights({2, 96, 64}, DType::FP8_E4M3, random_);
  const CWeights first = borrowed(fp8.select(0, 0));
  const CWeights second = borrowed(fp8.select(0, 1));
  const moemesh_weights* parts[] = {first, second, first, second};
  const CWeights stack([&](auto** made) { return moemesh_weights_stack(parts, 4, made); });
  const CWeights half([&](auto** made) { return moemesh_weights_slice(stack, 1, 48, 96, made); });
  const CWeights packed(
      [&](auto** made) { return moemesh_weights_pack(nullptr, half, nullptr, made); });
  const Tensor y = Tensor::empty({9, 2, 48}, DType::Float32);
  ASSERT_EQ(moemesh_grouped_matmul(nullptr, CArray(x_), CArray(ids_), packed, nullptr, CArray(y)),
            MOEMESH_OK);
  const Tensor w = fp8.slice(1, 48, 96);
  const Tensor listed =
      Tensor::from_list({w.select(0, 0), w.select(0, 1), w.select(0, 0), w.select(0, 1)});
  EXPECT_TRUE(same_bits(y, grouped_matmul(x_, ids_, listed)));

  const moemesh_matmul_options options{sizeof options, 0, 1};
  ASSERT_EQ(moemesh_matmul(nullptr, CArray(x_), borrowed(w_.select(0, 1)), &options, CArray(y_)),
            MOEMESH_OK);
  EXPECT_TRUE(same_bits(y_, matmul(x_, w_.select(0, 1), false, true)));
}

TEST_F(COps, AContextGivesItsSettingsAndMayStopACall) {
  int32_t stop = 0;
  auto options = moemesh_context_options_default();
  options.exact_activations = 1;
  options.should_stop = [](void* user) { return *static_cast<int32_t*>(user); };
  options.user = &stop;
  const CContext context = context_of(options);
  ASSERT_EQ(moemesh_context_set_threads(context, 3), MOEMESH_OK);
  ASSERT_EQ(experts(nullptr, context), MOEMESH_OK);
  EXPECT_FALSE(same_bits(y_, moe_experts(x_, ids_, weights_, w_, w_, w_)));
  const ContextScope exact(Context({.exact_activations = true}));
  EXPECT_TRUE(same_bits(y_, moe_experts(x_, ids_, weights_, w_, w_, w_)));
  stop = 1;
  EXPECT_EQ(experts(nullptr, context), MOEMESH_INTERRUPTED);
}

TEST_F(COps, NameEachMistakeAndWriteNothing) {
  auto options = moemesh_moe_experts_options_default();
  options.activation = 256;
  expect_refusal(experts(&options), "moe_experts: activation must be from 0 to 4; got 256");
  for (const size_t size : {size_t{0}, sizeof options - 8, sizeof options + 8}) {
    options.size = size;
    expect_refusal(experts(&options), "_default(), and compile with this release's header");
  }
  ids_.data<int32_t>()[17] = 4;
  expect_refusal(experts(nullptr), "ids[8, 1] must be -1 or in 0..3; got 4");
  EXPECT_TRUE(same_bits(y_, Tensor::zeros({9, 64}, DType::Float32)));

  const auto multiply = [&](const moemesh_array* x, const moemesh_weights* w) {
    return moemesh_matmul(nullptr, x, w, nullptr, CArray(y_));
  };
  CArray x(x_);
  expect_refusal(multiply(nullptr, c_w_), "matmul: x is null");
  expect_refusal(multiply(x, borrowed(Tensor::view(nullptr, {64, 64}, DType::Float32))),
                 "matmul: y has no data");
  expect_refusal(multiply(x, borrowed(bias_.swap_dims(0, 1))), "out must be float32 [9, 4]");
  x.shape[0] = -1;
  expect_refusal(multiply(x, c_w_), "x: shape [-1, 64] has a negative size");
  x.dtype = 200;
  expect_refusal(multiply(x, c_w_), "x has the unknown dtype 200");
  x.ndim = 5;
  expect_refusal(multiply(x, c_w_), "x must have 0 to 4 dims");

  moemesh_weights* made = c_w_;
  const Tensor codes = Tensor::zeros({2, 32}, DType::FP8_E4M3);
  expect_refusal(moemesh_weights_borrow(CArray(codes), nullptr, &made), "scales is null");
  EXPECT_EQ(made, nullptr);
  expect_refusal(moemesh_weights_read(nullptr, c_w_, 0, y_.bytes(), 4), "must be packed");
  moemesh_dtype dtype = 0;
  expect_refusal(moemesh_dtype_from_gguf(-1, &dtype), "no format");
  EXPECT_EQ(moemesh_dtype_from_gguf(12, &dtype), MOEMESH_OK);
  EXPECT_EQ(static_cast<DType>(dtype), DType::Q4_K);
}

TEST(CApi, TheEngineExampleRuns) { EXPECT_EQ(engine_example(), 0); }

}  // namespace
}  // namespace moemesh::test
