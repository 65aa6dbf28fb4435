// The encoders under the sanitizers. tests/python/test_formats.py compares them with ggml's.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "core/formats.h"
#include "moemesh/error.h"
#include "moemesh/weights.h"

namespace moemesh {
namespace {

Tensor gaussian(const Shape& shape, float deviation) {
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  Tensor values = Tensor::empty(shape, DType::Float32);
  for (int64_t at = 0; at < values.numel(); ++at)
    values.data<float>()[at] = normal(random) * deviation;
  return values;
}

double round_trip_error(const Tensor& values, DType format) {
  const Tensor back = dequantize(quantize(values, format));
  double missed = 0;
  double whole = 0;
  for (int64_t at = 0; at < values.numel(); ++at) {
    missed += std::pow(double{back.data<float>()[at]} - values.data<float>()[at], 2);
    whole += std::pow(double{values.data<float>()[at]}, 2);
  }
  return whole == 0 ? missed : std::sqrt(missed / whole);
}

TEST(Quantize, EveryEncoderTakesValuesOfAnySize) {
  for (const Format& format : kFormats) {
    if (!is_quantized(format.dtype) || !has_encoder(format.dtype)) continue;
    SCOPED_TRACE(format.name);
    // The coarsest with 4 bits, MXFP4, misses Gaussian values by about 11.5%, and q3_k by 14.5%.
    const double bound = 8 * format.block_bytes < 4 * format.block_values ? 0.16 : 0.125;
    for (const float deviation : {1e-3F, 1.0F, 1e3F}) {
      EXPECT_LT(round_trip_error(gaussian({2, 3, 512}, deviation), format.dtype), bound);
    }
    EXPECT_EQ(round_trip_error(gaussian({1, 256}, 0), format.dtype), 0);
    for (const float tiny : {1e-6F, 1e-7F, 1e-12F, 1e-30F, 1e-42F}) {
      EXPECT_LE(round_trip_error(gaussian({1, 256}, tiny), format.dtype), 1.001);
    }
    const Tensor huge = gaussian({1, 256}, 1e37F);
    if (format.kind == FormatKind::ScalesApart || format.dtype == DType::MXFP4) {
      EXPECT_LT(round_trip_error(huge, format.dtype), 0.14);
    } else {
      EXPECT_THROW(quantize(huge, format.dtype), InvalidArgument);
    }
    huge.data<float>()[100] = NAN;
    EXPECT_THROW(quantize(huge, format.dtype), InvalidArgument);
  }
}

}  // namespace
}  // namespace moemesh
