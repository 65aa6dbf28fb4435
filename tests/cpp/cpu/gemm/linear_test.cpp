#include <gtest/gtest.h>

#include "api/run_kernel.h"
#include "cpu/random_tensors.h"
#include "moemesh/runtime.h"

namespace moemesh::test {
namespace {

/// In float32, whatever x is.
Tensor product_of(const Tensor& x, const Tensor& weight) {
  Tensor out = Tensor::empty({x.size(0), weight.size(0)}, DType::Float32);
  run_kernel("matmul", x, weight, false, true, out);
  return out;
}

/// x times the weight as it is stored, which only a gradient takes.
Tensor gradient_of(const Tensor& x, const Tensor& weight) {
  Tensor out = Tensor::empty({x.size(0), weight.size(1)}, DType::Float32);
  run_kernel("matmul_grad", Tensor::zeros(out.shape(), x.dtype()), weight, x, false, true, true,
             out, Tensor());
  return out;
}

/// The L2 distance from a float64 product with the weights' values, over the L2 norm of its terms.
double product_error(const Tensor& out, const Tensor& x, const Tensor& values) {
  const Tensor inputs = x.to(DType::Float32);
  const auto* input = inputs.data<float>();
  const auto* weight = values.data<float>();
  const int64_t rows = values.size(0);
  const int64_t depth = values.size(1);
  double error = 0;
  double norm = 0;
  for (int64_t index = 0; index < out.numel(); ++index) {
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const double term =
          double{input[index / rows * depth + k]} * weight[index % rows * depth + k];
      sum += term;
      norm += term * term;
    }
    error += std::pow(sum - out.data<float>()[index], 2);
  }
  return std::sqrt(error / norm);
}

class Linear : public ::testing::TestWithParam<DType> {
 protected:
  void TearDown() override {
    set_exact_activations(false);
    set_batch_invariant(false);
    set_num_threads(0);
  }

  const bool meets_floats_ =
      is_float(GetParam()) || format_of(GetParam()).kernels == DType::FP8_E4M3;
  const int64_t rows_ = rows_for(GetParam(), 70);
  const int64_t depth_ =
      depth_for(GetParam(), format_of(GetParam()).block_values < 32 ? 709 : 1280);
  std::mt19937 random_{7};
  const Tensor weight_ = random_weights({rows_, depth_}, GetParam(), random_);
  const Tensor x_ = random_floats({13, depth_}, random_);
};

TEST_P(Linear, MatchesAFloat64Product) {
  const Tensor values = is_float(GetParam()) ? weight_.to(DType::Float32) : dequantize(weight_);
  EXPECT_LT(product_error(product_of(x_, weight_), x_, values), meets_floats_ ? 2e-6 : 8e-3);
  const Tensor rounded = x_.to(DType::BFloat16);
  EXPECT_LT(product_error(product_of(rounded, weight_), rounded, values),
            meets_floats_ ? 2e-6 : 8e-3);
  set_exact_activations(true);
  EXPECT_LT(product_error(product_of(x_, weight_), x_, values), 2e-6);
}

TEST_P(Linear, NeitherLayoutNorBatchNorThreadsChangeABit) {
  set_batch_invariant(true);
  const Tensor layouts[] = {weight_, pack(weight_), pack(weight_, {.layout = Layout::Fast})};
  for (const Tensor& held : layouts) EXPECT_TRUE(same_bits(dequantize(held), dequantize(weight_)));
  for (const Tensor& x : {x_, x_.to(DType::BFloat16)}) {
    const Tensor expected = product_of(x, weight_);
    for (int count = 1; count <= 9; ++count) {
      set_num_threads(1 + count / 2 % 3);
      EXPECT_TRUE(same_bits(product_of(x.slice(0, 2, 2 + count), layouts[count % 3]),
                            expected.slice(0, 2, 2 + count)))
          << count << " tokens";
    }
    if (is_float(GetParam())) {
      EXPECT_TRUE(
          same_bits(product_of(x, weight_.swap_dims(0, 1).clone().swap_dims(0, 1)), expected));
    }
  }
}

// More than one patch each way, with a ragged last one.
TEST_P(Linear, TheTransposeMatchesFloat64InEveryLayoutOnAnyThreads) {
  const Tensor weight =
      random_weights({rows_for(GetParam(), 290), depth_for(GetParam(), 300)}, GetParam(), random_);
  const Tensor values = is_float(GetParam()) ? weight.to(DType::Float32) : dequantize(weight);
  const Tensor x = random_floats({7, weight.size(0)}, random_);
  set_num_threads(1);
  const Tensor expected = gradient_of(x, weight);
  EXPECT_LT(product_error(expected, x, values.swap_dims(0, 1).clone()), 2e-6);
  set_num_threads(3);
  for (const Layout layout : {Layout::Packed, Layout::Fast}) {
    const Tensor packed = pack(weight, {.layout = layout});
    EXPECT_TRUE(same_bits(gradient_of(x, packed), expected));
  }
  // For such a gradient, some sets round the weights to bfloat16.
  const Tensor halves = x.to(DType::BFloat16);
  const Tensor rounded = gradient_of(halves, pack(weight));
  EXPECT_LT(product_error(rounded, halves, values.swap_dims(0, 1).clone()),
            is_float(GetParam()) ? 2e-6 : 3e-3);
  set_num_threads(1);
  EXPECT_TRUE(same_bits(gradient_of(halves, pack(weight)), rounded));
}

TEST_P(Linear, LongBatchesRunInBandsWithTheSameBits) {
  const Tensor weight = random_weights({rows_for(GetParam(), 33), 4096}, GetParam(), random_);
  const Tensor x = random_floats({1, 4096}, random_);
  const Tensor expected = product_of(x, pack(weight)).broadcast_to({150, weight.size(0)});
  EXPECT_TRUE(same_bits(product_of(x.broadcast_to({150, 4096}), pack(weight)), expected));
}

// Long enough for streams side by side, with rows left over after them.
TEST(LinearStreams, OneTokenIsRightOnALargeMatrix) {
  std::mt19937 random(7);
  set_num_threads(1);
  for (const auto& [format, rows, depth] :
       {std::tuple{DType::Q6_K, 1130, 1024}, std::tuple{DType::INT4_CT, 1130, 1024},
        std::tuple{DType::Float16, 600, 512}}) {
    const Tensor weight = random_weights({rows, depth}, format, random);
    const Tensor x = random_floats({2, depth}, random);
    const Tensor first = x.slice(0, 0, 1);
    const Tensor expected = product_of(x, pack(weight)).slice(0, 0, 1);
    EXPECT_TRUE(same_bits(product_of(first, pack(weight)), expected)) << dtype_name(format);
    EXPECT_TRUE(same_bits(product_of(first, weight), product_of(x, weight).slice(0, 0, 1)));
  }
  set_num_threads(0);
}

TEST_P(Linear, FewTokensOnStoredRowsAreRightOnAnyNumberOfThreads) {
  const Tensor weight = random_weights({rows_, 256}, GetParam(), random_);
  const Tensor values = is_float(GetParam()) ? weight.to(DType::Float32) : dequantize(weight);
  for (int count = 1; count <= 7; ++count) {
    const Tensor x =
        random_floats({count, 256}, random_).to(count % 2 == 0 ? DType::BFloat16 : DType::Float32);
    set_num_threads(1);
    const Tensor out = product_of(x, weight);
    EXPECT_LT(product_error(out, x, values), meets_floats_ ? 2e-6 : 8e-3) << count << " tokens";
    set_num_threads(3);
    EXPECT_TRUE(same_bits(product_of(x, weight), out));
  }
}

// Codes are summed before they are scaled, and offsets are kept apart: neither may overflow.
TEST_P(Linear, HugeActivationsGiveTheSumsThatFit) {
  const Tensor weight = has_encoder(GetParam())
                            ? quantize(random_floats({rows_, 256}, random_, 1e-3F), GetParam())
                            : random_weights({rows_, 256}, GetParam(), random_);
  const Tensor values = dequantize(weight);
  const auto [least, most] = std::ranges::minmax(std::span(values.data<float>(), values.numel()));
  const float peak = 3e38F / std::max(1.0F, 256 * std::max(most, -least));
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    const Tensor x = random_floats({13, 256}, random_, peak / 3);
    std::fill_n(x.data<float>(), 256, peak);
    for (const int64_t count : {1, 13}) {
      const Tensor tokens = x.slice(0, 0, count).to(dtype);
      EXPECT_LT(product_error(product_of(tokens, weight), tokens, values), 8e-3) << count;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, Linear, ::testing::ValuesIn(weight_formats()),
                         [](const auto& info) { return std::string(dtype_name(info.param)); });

}  // namespace
}  // namespace moemesh::test
