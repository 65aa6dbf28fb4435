#include "moemesh/tensor.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "core/half.h"
#include "moemesh/error.h"
#include "moemesh/weights.h"

namespace moemesh {
namespace {

Tensor counting(const Shape& shape) {
  Tensor tensor = Tensor::empty(shape, DType::Float32);
  std::iota(tensor.data<float>(), tensor.data<float>() + tensor.numel(), 0.0F);
  return tensor;
}

std::vector<float> values_of(const Tensor& tensor) {
  const Tensor dense = tensor.to(DType::Float32).contiguous();
  return {dense.data<float>(), dense.data<float>() + dense.numel()};
}

TEST(Tensor, ViewsShareTheirData) {
  const Tensor tensor = counting({2, 3, 4});
  const Tensor view = tensor.select(0, 1).slice(1, 1, 4, 2).swap_dims(0, 1);
  EXPECT_EQ(view.data<float>(), tensor.data<float>() + 13);
  EXPECT_EQ(values_of(view), (std::vector<float>{13, 17, 21, 15, 19, 23}));
  EXPECT_EQ(values_of(counting({2, 1}).broadcast_to({1, 2, 2})), (std::vector<float>{0, 0, 1, 1}));
  EXPECT_EQ(values_of(counting({5}).slice(0, 1, 5, INT64_MAX)), std::vector<float>{1});
}

TEST(Tensor, AListActsAsOneTensor) {
  const Tensor list = Tensor::from_list({counting({2, 2}), counting({2, 2}).swap_dims(0, 1)});
  EXPECT_EQ(values_of(list.slice(1, 1, 2)), (std::vector<float>{2, 3, 1, 3}));
  EXPECT_EQ(list.slice(0, 1, 1).shape(), (Shape{0, 2, 2}));
  EXPECT_THROW(Tensor::from_list({counting({2}), counting({3})}), InvalidArgument);
}

TEST(Tensor, QuantisedSlicesKeepBlocksAndScalesWhole) {
  const Tensor weight = from_blocks(Tensor::zeros({200, 256}, DType::UInt8), DType::FP8_E4M3,
                                    {200, 256}, {counting({2, 2}), ScaleBlock{128, 128}});
  EXPECT_EQ(values_of(weight.slice(0, 128, 200).slice(1, 128, 256).clone().scales()),
            std::vector<float>{3});
  EXPECT_THROW((void)weight.slice(0, 64, 128), InvalidArgument);
  EXPECT_THROW((void)Tensor::empty({2, 512}, DType::Q4_K).slice(1, 0, 32), InvalidArgument);
}

Tensor fp8_column(int64_t rows, const Tensor& scales, std::optional<ScaleBlock> block = {}) {
  return from_blocks(Tensor::zeros({rows, 32}, DType::UInt8), DType::FP8_E4M3, {rows, 32},
                     {.scales = scales, .block = block});
}

TEST(Tensor, AScaleBlockIsInferredOnlyWhereOneFits) {
  EXPECT_EQ(fp8_column(576, counting({5, 1})).scale_block(), (ScaleBlock{128, 32}));
  EXPECT_EQ(fp8_column(960, counting({10, 1})).scale_block().rows, 96);
  EXPECT_EQ(fp8_column(960, counting({1, 1})).scale_block().rows, 960);
  // Eight blocks of 120 rows, or seven and a half of 128.
  EXPECT_THROW(fp8_column(960, counting({8, 1})), InvalidArgument);
  EXPECT_EQ(fp8_column(960, counting({8, 1}), ScaleBlock{128, 128}).scale_block().rows, 128);
}

TEST(Tensor, ScalesOfAnotherKindAreNotMixedIn) {
  const Tensor floats = fp8_column(200, counting({2, 1}), ScaleBlock{128, 32});
  const Tensor exponents =
      fp8_column(200, Tensor::zeros({2, 1}, DType::UInt8), ScaleBlock{128, 32});
  const Tensor other_blocks = fp8_column(200, counting({2, 1}), ScaleBlock{100, 32});
  for (const Tensor& other : {exponents, other_blocks}) {
    EXPECT_THROW(Tensor::from_list({floats, other}), InvalidArgument);
    EXPECT_THROW(floats.copy_from(other), InvalidArgument);
  }
}

TEST(Tensor, RefusesImpossibleShapes) {
  EXPECT_THROW(Tensor::empty({-1}, DType::Float32), InvalidArgument);
  EXPECT_THROW(Tensor::empty({int64_t{1} << 40, 0, int64_t{1} << 40}, DType::Int8),
               InvalidArgument);
  EXPECT_THROW(Tensor::empty({4, 33}, DType::Q4_0), InvalidArgument);
  EXPECT_THROW(pack(counting({1}).broadcast_to({int64_t{1} << 54, 1, 1})), InvalidArgument);
}

TEST(Half, EveryFloat16RoundTripsAndMidpointsGoToEven) {
  for (uint16_t bits = 0; bits < 0x7bff; ++bits) {
    const int exponent = bits >> 10;
    const float value = std::ldexp(static_cast<float>((bits & 1023) + (exponent > 0 ? 1024 : 0)),
                                   std::max(exponent, 1) - 25);
    ASSERT_EQ(float16_to_float(bits), value);
    ASSERT_EQ(float_to_float16(-value), bits | 0x8000);
    ASSERT_EQ(float_to_float16((value + float16_to_float(bits + 1)) / 2), bits + (bits & 1));
  }
  EXPECT_EQ(float_to_float16(65520.0F), 0x7c00);
  EXPECT_TRUE(std::isnan(float16_to_float(float_to_float16(NAN))));
  EXPECT_TRUE(std::isnan(bfloat16_to_float(float_to_bfloat16(NAN))));
}

TEST(Tensor, ShapesConvertToVectorsAndCompareWithThemAtAnyRank) {
  Tensor tensor = counting({2, 3});
  for (int dim = 0; dim < 7; ++dim) tensor = tensor.unsqueeze(1);
  const std::vector<int64_t> sizes = tensor.shape();
  EXPECT_EQ(sizes, (Shape{2, 1, 1, 1, 1, 1, 1, 1, 3}));
  while (tensor.ndim() > 1) tensor = tensor.select(-2, tensor.size(-2) - 1);
  EXPECT_EQ(tensor.shape(), Shape{3});
  EXPECT_EQ(tensor.bytes(), static_cast<const std::byte*>(tensor.owner().get()) + 12);
}

TEST(Tensor, AFailedAllocationSaysWhatAndHowMuch) {
  try {
    Tensor::empty({int64_t{1} << 28, int64_t{1} << 28}, DType::Float16);
    FAIL();
  } catch (const std::bad_alloc& error) {
    EXPECT_STREQ(error.what(),
                 "out of memory: cannot allocate 144115188075855872 bytes (128.0 PiB) for float16 "
                 "[268435456, 268435456] on cpu");
  }
}

}  // namespace
}  // namespace moemesh
