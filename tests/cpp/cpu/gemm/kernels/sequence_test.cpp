// Every member of SequenceKernels.
#include <algorithm>
#include <cmath>
#include <deque>

#include "core/formats.h"
#include "cpu/gemm/kernels/definitions.h"
#include "cpu/gemm/kernels/tester.h"
#include "cpu/gemm/token_tiles.h"

namespace moemesh::cpu {
namespace {

constexpr int kSize = 2 * kDepthUnit;
using Floats = std::vector<float>;

Floats random_values(int count, Dice& dice, double spread = 1) {
  Floats values(count);
  for (float& value : values) value = static_cast<float>(dice.between(-spread, spread));
  return values;
}

/// Cells of one head, which end at a guard page.
struct Cells {
  Cells(DType format, int count, Dice& dice) {
    const int block_values = format_of(format).block_values;
    const int block_bytes = format_of(format).block_bytes;
    std::vector<uint8_t> bytes(int64_t{count} * kSize / block_values * block_bytes);
    for (uint8_t& byte : bytes) byte = dice.bits() & (format == DType::F8_E4M3 ? 0xbf : 0xff);
    for (size_t at = 0; at < bytes.size(); at += block_bytes) {
      const double scale = dice.between(0.5, 1) * (format == DType::Q8_0 ? 0.01 : 0.1);
      definition::set_scales(format_of(format).kernels, &bytes[at], scale * dice.sign());
      for (int index = 0; index < block_values; ++index) {
        values.push_back(static_cast<float>(
            definition::decode(format_of(format).kernels, &bytes[at], index, 1, 0).value()));
      }
    }
    const std::byte* first = memory.emplace(bytes, Edge::Back).data();
    for (int cell = 0; cell < kBlockCells; ++cell) {
      addresses.push_back(first + (cell < count ? cell * bytes.size() / count : 0));
    }
    list = {addresses.data(), 0, count, kSize};
  }

  Floats values;
  std::optional<Guarded> memory;
  std::vector<const std::byte*> addresses;
  CellList list{};
};

/// One row's attention over blocks of cells, with scores in powers of two.
class ExpectedRow {
 public:
  void add(const float* q, const Cells& keys, const Cells& values, const Floats& mask,
           float softcap) {
    for (int cell = 0; cell < keys.list.count; ++cell) {
      double score = 0;
      for (int index = 0; index < kSize; ++index)
        score += double{q[index]} * keys.values[cell * kSize + index];
      const double weight =
          std::exp2((softcap != 0 ? softcap * std::tanh(score / softcap) : score) + mask[cell]);
      sum_ += weight;
      for (int index = 0; index < kSize; ++index)
        out_[index] += weight * values.values[cell * kSize + index];
    }
  }

  [[nodiscard]] double error_of(const float* out, int stride, float sum) const {
    double error = 0;
    double size = 0;
    for (int index = 0; index < kSize; ++index) {
      error += std::pow(out[index * stride] / sum - out_[index] / sum_, 2);
      size += std::pow(out_[index] / sum_, 2);
    }
    return std::sqrt(error / size);
  }

 private:
  std::array<double, kSize> out_{};
  double sum_ = 0;
};

Floats random_mask(int cells, Dice& dice) {
  Floats mask = random_values(cells, dice);
  for (int cell = 1; cell < cells; cell += 5) mask[cell] = kHidden;
  mask.resize(kBlockCells + kMostLanes, kHidden);
  return mask;
}

TEST_P(Kernels, DecodeEveryFormatOfACache) {
  const SequenceKernels* set = GetParam().sequence.get();
  Dice dice;
  for (size_t format = 0; set != nullptr && format < kCacheFormats.size(); ++format) {
    SCOPED_TRACE(format_of(kCacheFormats[format]).name);
    Cells cells(kCacheFormats[format], 5, dice);
    cells.addresses[2] = nullptr;
    std::fill_n(&cells.values[2 * kSize], kSize, 0.0F);
    const Guarded out(cells.values, Edge::Back);
    std::fill_n(out.data<float>(), cells.values.size(), NAN);
    set->decode[format](cells.list, out.data<float>(), kSize);
    for (size_t index = 0; index < cells.values.size(); ++index) {
      ASSERT_NEAR(out.data<float>()[index], cells.values[index], 1e-6) << index;
    }
  }
}

void check_head_rows(const HeadRowKernels& kernels, int count, size_t format, float softcap) {
  Dice dice;
  const Floats q = random_values(count * kSize, dice);
  const Floats slopes(count, 1);
  Floats top(count, kNoScore);
  Floats sum(count);
  Floats out(q.size());
  Floats weights(int64_t{kBlockCells} * count);
  Floats kept(count);
  std::vector<ExpectedRow> expected(count);
  for (const int cells : {3, 37}) {
    const Cells keys(kCacheFormats[format], cells, dice);
    const Cells values(kCacheFormats[format], cells, dice);
    const Floats mask = random_mask(cells, dice);
    const HeadRows rows{q.data(),   slopes.data(), top.data(), sum.data(),
                        out.data(), mask.data(),   softcap,    weights.data()};
    kernels.score[format](rows, keys.list, StrayPrefetch().share());
    kernels.weigh(rows, cells, kept.data());
    kernels.add_values[format](rows, kept.data(), values.list, StrayPrefetch().share());
    for (int row = 0; row < count; ++row) {
      expected[row].add(&q[row * kSize], keys, values, mask, softcap);
      EXPECT_LT(expected[row].error_of(&out[row * kSize], 1, sum[row]), 2e-5)
          << "row " << row << " of " << count;
    }
  }
}

TEST_P(Kernels, AttendWithAFewHeads) {
  const SequenceKernels* set = GetParam().sequence.get();
  for (int power = 0; set != nullptr && 1 << power <= set->most_head_rows; ++power) {
    ASSERT_NE(set->head_rows[power].score[0], nullptr);
    for (size_t format = 0; format < kCacheFormats.size(); ++format) {
      if (set->head_rows[power].score[format] == nullptr) continue;
      check_head_rows(set->head_rows[power], 1 << power, format, format == 0 ? 2 : 0);
    }
  }
}

void check_tile(const SequenceKernels& set, const RowTileKernels& kernels, bool rounds) {
  Dice dice;
  std::deque<Guarded> memory;
  const auto floats = [&](int count) {
    return memory.emplace_back(Floats(count), Edge::Back).data<float>();
  };
  const auto pairs = [&](int count) { return reinterpret_cast<uint32_t*>(floats(count / 2)); };
  constexpr int kValues = kBlockCells * kSize;
  const int rows = kernels.rows;
  const RowTile tile{floats(kSize * rows), pairs(kSize * rows), floats(rows),
                     floats(rows),         floats(rows),        floats(kSize * rows)};
  const CellBlock block{kSize,
                        kSize,
                        kSize,
                        floats(kValues),
                        floats(kValues),
                        floats(kBlockCells),
                        floats(kBlockCells),
                        floats(kBlockCells),
                        pairs(kValues),
                        pairs(kValues),
                        floats(kBlockCells),
                        floats(kSize)};
  const Floats q = random_values(rows * kSize, dice);
  for (int index = 0; index < rows * kSize; ++index)
    tile.q[index % kSize * rows + index / kSize] = q[index];
  std::fill_n(tile.top, rows, kNoScore);
  if (rounds) kernels.round_queries(tile, kSize);
  std::vector<ExpectedRow> expected(rows);
  for (const int cells : {16, 32}) {
    const Cells keys(DType::Q8_0, cells, dice);
    const Cells values(DType::Q8_0, cells, dice);
    std::ranges::copy(keys.values, block.keys);
    std::ranges::copy(values.values, block.values);
    set.measure(block, cells);
    if (rounds) set.round_keys(block, cells);
    if (rounds) set.round_values(block, cells);
    const bool is_plain = cells == 16;
    float* turned = floats(cells * rows);
    for (int row = 0; row < rows; ++row) {
      const Floats mask = is_plain ? Floats(cells) : random_mask(cells, dice);
      for (int cell = 0; cell < cells; ++cell) turned[cell * rows + row] = mask[cell];
      expected[row].add(&q[row * kSize], keys, values, mask, is_plain ? 0 : 3);
    }
    StrayPrefetch prefetch;
    const MatrixUnitLease lease(kernels.unit);
    kernels.add_block(tile, block,
                      {cells, is_plain ? nullptr : turned, is_plain ? 0.0F : 3.0F, rounds, rounds,
                       floats(kBlockCells * rows), pairs(kBlockCells * rows), prefetch.share(),
                       prefetch.share()});
  }
  for (int row = 0; row < rows; ++row) {
    EXPECT_LT(expected[row].error_of(tile.out + row, rows, tile.sum[row]), rounds ? 2e-3 : 2e-5)
        << "row " << row << " of " << rows;
  }
}

TEST_P(Kernels, AttendWithATileInFloatsAndIn16Bits) {
  const SequenceKernels* set = GetParam().sequence.get();
  if (set == nullptr) return;
  check_tile(*set, set->narrow, false);
  check_tile(*set, set->wide, false);
  if (set->round_keys == nullptr) return;
  check_tile(*set, set->narrow, true);
  check_tile(*set, set->wide, true);
}

TEST_P(Kernels, AdvanceARecurrence) {
  const SequenceKernels* set = GetParam().sequence.get();
  if (set == nullptr) return;
  constexpr int kRows = 2 * kMostLanes;
  constexpr int kTokens = 3;
  Dice dice;
  const Floats from = random_values(kRows * kSize, dice);
  const Floats decays = random_values(kTokens * kSize, dice);
  const Floats keys = random_values(kTokens * kSize, dice, 0.2);
  const Floats queries = random_values(kTokens * kSize, dice, 0.2);
  const Floats gains = random_values(kTokens, dice);
  const Floats inputs = random_values(kTokens * kRows, dice);
  for (const bool corrects : {false, true}) {
    Floats to(from.size());
    Floats values = inputs;
    const Guarded scratch(Floats(int64_t{kTokens} * (2 * kSize + kMostLanes)), Edge::Back);
    set->recur({from.data(), to.data(), kRows, kSize, kTokens, corrects, decays.data(), keys.data(),
                queries.data(), gains.data(), values.data(), kRows, scratch.data<float>()});
    for (int row = 0; row < kRows; ++row) {
      std::vector<double> state(from.begin() + row * kSize, from.begin() + (row + 1) * kSize);
      for (int token = 0; token < kTokens; ++token) {
        double change = inputs[token * kRows + row];
        for (int index = 0; index < kSize; ++index) {
          state[index] *= decays[token * kSize + index];
          if (corrects) change -= state[index] * keys[token * kSize + index];
        }
        double output = 0;
        for (int index = 0; index < kSize; ++index) {
          state[index] += gains[token] * change * keys[token * kSize + index];
          output += state[index] * queries[token * kSize + index];
        }
        ASSERT_NEAR(values[token * kRows + row], output, 1e-5);
      }
      for (int index = 0; index < kSize; ++index)
        ASSERT_NEAR(to[row * kSize + index], state[index], 1e-5);
    }
  }
}

TEST_P(Kernels, AddProductsAndTakeSigmoids) {
  const SequenceKernels* set = GetParam().sequence.get();
  if (set == nullptr) return;
  Dice dice;
  const Floats values = random_values(kSize, dice, 8);
  const Guarded sums(values, Edge::Back);
  set->add_products(values.data(), values.data(), kSize, sums.data<float>());
  constexpr int kOdd = kSize - 3;
  const Guarded gates(Floats(kOdd), Edge::Back);
  set->sigmoid(values.data(), kOdd, gates.data<float>());
  for (int index = 0; index < kOdd; ++index) {
    const double value = values[index];
    EXPECT_NEAR(sums.data<float>()[index], value + value * value, 1e-5);
    EXPECT_NEAR(gates.data<float>()[index], 1 / (1 + std::exp(-value)), 1e-6);
  }
}

}  // namespace
}  // namespace moemesh::cpu
