// The drivers on a matrix unit, and the check that it must pass to be chosen.
#include "cpu/gemm/kernels/tester.h"
#include "cpu/gemm/matrix_unit_check.h"
#include "cpu/gemm/token_tiles.h"
#include "moemesh/moemesh.h"

namespace moemesh::cpu {
namespace {

/// Null for a set without a matrix unit.
std::unique_ptr<AllKernels> with_unit(const SetUnderTest& set) {
  if (set.sequence == nullptr || set.sequence->wide.unit == nullptr) return nullptr;
  auto all = std::make_unique<AllKernels>(*set.below);
  all->take_over(set.offers);
  return all;
}

TEST_P(Kernels, TheCheckOfAMatrixUnitFindsEachWrongTile) {
  const auto all = with_unit(GetParam());
  if (all == nullptr) return;
  const auto agrees_after = [&](auto change) {
    const auto changed = std::make_unique<AllKernels>(*all);
    change(changed->products.formats, changed->sequence);
    return matrix_unit_agrees(*changed, *GetParam().below);
  };
  EXPECT_TRUE(agrees_after([](FormatKernels*, SequenceKernels&) {}));
  EXPECT_FALSE(agrees_after([](FormatKernels* formats, SequenceKernels&) {
    formats[static_cast<int>(DType::Q5_K)].int8.matrix.run = [](const Tile& tile, int tokens,
                                                                int64_t stride) {
      kernels_of(DType::Q5_K).int8.matrix.run(tile, tokens - 1, stride);
    };
  }));
  EXPECT_FALSE(agrees_after([](FormatKernels* formats, SequenceKernels&) {
    formats[static_cast<int>(DType::BFloat16)].bfloat16.matrix.run = [](const Tile&, int, int64_t) {
    };
  }));
  EXPECT_FALSE(agrees_after([](FormatKernels*, SequenceKernels& sequence) {
    sequence.round_values = GetParam().below->sequence.round_values;
  }));
}

TEST_P(Kernels, AMatrixUnitIsLeftAsTheHostHadIt) {
  const auto all = with_unit(GetParam());
  if (all == nullptr) return;
  const MatrixUnit& hosts = *all->sequence.wide.unit;
  const MatrixUnit& ours = *all->products.formats[static_cast<int>(DType::Q6_K)].int8.matrix.unit;
  const auto state = [&] {
    std::array<std::byte, kMatrixStateBytes> saved{};
    hosts.begin(saved.data());
    hosts.end(saved.data());
    return saved;
  };
  const auto unused = state();
  {
    const MatrixUnitLease host(&hosts);
    const auto before = state();
    {
      const MatrixUnitLease lease(&ours);
      EXPECT_NE(state(), before);
    }
    EXPECT_EQ(state(), before);
  }
  EXPECT_EQ(state(), unused);
}

/// Small integers, whose products are exact in any order.
std::vector<float> integers(int64_t count, Dice& dice) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(dice.bits() % 15) - 7;
  return values;
}

std::vector<float> product_of(const Matrix& weights, const GemmKernel& kernel, int tokens) {
  Dice dice;
  std::vector<std::vector<std::byte>> prepared;
  std::vector<const std::byte*> rows;
  for (int token = 0; token < tokens; ++token) {
    auto& row = prepared.emplace_back(prepared_bytes(kernel.input, weights.cols));
    kernel.input.prepare(integers(weights.cols, dice).data(), weights.cols, row.data());
    rows.push_back(row.data());
  }
  std::vector<float> out(tokens * weights.rows);
  Scratch scratch;
  multiply(scratch,
           {weights, kernel, {0, weights.rows}, rows, {out.data(), weights.rows}, nullptr, true});
  return out;
}

TEST_P(Kernels, TheDriverFeedsAMatrixUnitScatteredTokens) {
  const auto all = with_unit(GetParam());
  if (all == nullptr) return;
  const auto check = [&](DType format, Dims shape, int tokens, bool turned = false) {
    Dice dice;
    std::vector<float> values = integers(shape[0] * shape[1], dice);
    const Tensor floats = Tensor::view(values.data(), shape, DType::Float32);
    const bool is_plain = format == DType::BFloat16;
    const Tensor weight = pack(is_plain ? floats.to(format) : quantize(floats, format));
    const Matrix matrix = turned ? Matrix(weight).transposed() : Matrix(weight);
    const auto product_by = [&](const KernelSet& set) {
      const FormatKernels& kernels = set.formats[static_cast<int>(format)];
      return product_of(matrix, is_plain ? kernels.bfloat16 : kernels.int8, tokens);
    };
    EXPECT_TRUE(
        same_values(product_by(all->products), product_by(GetParam().below->products), true))
        << dtype_name(format) << ", " << tokens << " tokens";
  };
  check(DType::Q4_K, {64, 1024}, 21);
  check(DType::Q8_0, {32, 32768}, 17);  // several bands
  check(DType::BFloat16, {64, 1024}, 1);
  check(DType::BFloat16, {320, 288}, 18, true);
}

}  // namespace
}  // namespace moemesh::cpu
