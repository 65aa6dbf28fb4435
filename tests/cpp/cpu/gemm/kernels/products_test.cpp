// Every member of every GemmKernel.
#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <set>

#include "cpu/gemm/kernels/test_weights.h"
#include "cpu/gemm/kernels/tester.h"
#include "cpu/gemm/token_tiles.h"

namespace moemesh::cpu {
namespace {

/// How a kernel may round its activations.
enum class Rounding : uint8_t { None, Int8, BFloat16 };

enum class Route : uint8_t { Direct, Widened, Rowwise, Matrix };

struct TokenRecipe {
  double peak = 1;
  bool all_at_peak = false;  ///< even tokens are +peak throughout, odd ones -peak
  bool positive = false;
  bool poisoned = false;  ///< token 1 holds a NaN, token 2 an infinity and token 3 only zeros
};

struct Case {
  const char* name;
  int blocks;
  WeightRecipe weights = {};
  TokenRecipe tokens = {};
};

/// Values stay clear of the midpoints between int8 levels, where either neighbour would be right.
std::vector<float> make_token(int token, int64_t depth, const TokenRecipe& recipe, Dice& dice) {
  std::vector<float> values(depth);
  for (int64_t first = 0; first < depth; first += kDepthUnit) {
    const double peak = recipe.peak * dice.between(0.25, 1);
    for (int index = 0; index < kDepthUnit; ++index) {
      const double level = dice.bits() % 253 - 126.0 + dice.between(-0.49, 0.49);
      const double extreme = token % 2 == 0 ? peak : -peak;
      values[first + index] = static_cast<float>(
          recipe.all_at_peak ? extreme : (recipe.positive ? std::abs(level) : level) * peak / 127);
    }
    if (recipe.all_at_peak) continue;
    values[first + dice.bits() % kDepthUnit] =
        static_cast<float>(recipe.positive ? peak : dice.sign() * peak);
  }
  if (recipe.poisoned && token == 1) values[dice.bits() % depth] = NAN;
  if (recipe.poisoned && token == 2) values[dice.bits() % depth] = -INFINITY;
  if (recipe.poisoned && token == 3) values.assign(depth, 0);
  return values;
}

double peak_of(const float* unit) {
  double peak = 0;
  for (int index = 0; index < kDepthUnit; ++index)
    peak = std::max<double>(peak, std::abs(unit[index]));
  return peak;
}

/// The code that each unit's peak got. A kernel may choose it, and keeps the step behind the codes.
std::vector<double> peak_codes(const ActivationForm& form, const std::vector<float>& values) {
  const int64_t units = std::ssize(values) / kDepthUnit;
  std::vector<float> prepared(units * form.unit_bytes / 4);
  form.prepare(values.data(), std::ssize(values), reinterpret_cast<std::byte*>(prepared.data()));
  std::vector<double> codes;
  for (int64_t unit = 0; unit < units; ++unit) {
    const float step = prepared[(unit * form.unit_bytes + kDepthUnit) / 4];
    codes.push_back(std::isnormal(step) ? std::round(peak_of(&values[unit * kDepthUnit]) / step)
                                        : 127);
  }
  return codes;
}

struct Rounded {
  std::vector<double> values;
  std::vector<double> doubt;  ///< a step, for a value that lies midway between two codes
};

Rounded as_rounded(const std::vector<float>& values, Rounding rounding,
                   const std::vector<double>& peak_codes) {
  Rounded seen{{values.begin(), values.end()}, std::vector<double>(values.size())};
  if (rounding == Rounding::BFloat16) {
    for (double& value : seen.values) value = definition::kBFloat16.round(value);
  }
  for (size_t first = 0; rounding == Rounding::Int8 && first < values.size(); first += kDepthUnit) {
    const double step = peak_of(&values[first]) / peak_codes[first / kDepthUnit];
    for (size_t index = first; step != 0 && index < first + kDepthUnit; ++index) {
      const double code = values[index] / step;
      seen.values[index] = std::nearbyint(code) * step;
      if (std::abs(code - std::nearbyint(code)) > 0.4999) seen.doubt[index] = step;
    }
  }
  return seen;
}

/// One kernel with one panel and a full tile of tokens.
class ProductTester {
 public:
  ProductTester(const GemmKernel& kernel, const TestWeights& weights, Layout layout,
                const TokenRecipe& recipe, Rounding rounding, Edge edge)
      : kernel_(kernel),
        rounding_(rounding),
        weights_(weights),
        panel_(weights, layout, edge),
        edge_(edge) {
    Dice dice;
    const int count = std::max({kernel.direct.most_tokens, kernel.widened.most_tokens,
                                kernel.rowwise.tiles.most_tokens, most_tokens(Route::Matrix)});
    for (int token = 0; token < count; ++token) {
      tokens_.push_back(make_token(token, weights.depth, recipe, dice));
      peak_codes_.push_back(rounding == Rounding::Int8 ? peak_codes(kernel.input, tokens_.back())
                                                       : std::vector<double>());
      prepared_.emplace_back(prepared_bytes(weights.depth), edge);
      kernel.input.prepare(Guarded(tokens_.back(), edge).data<float>(), weights.depth,
                           prepared_.back().data());
    }
  }

  /// Each route's largest tile meets the definition, and its smaller tiles give the same bits.
  /// The two routes through panels also agree with each other, however the depth is cut.
  void check() const {
    const int64_t block = panel_block_values(weights_.format);
    const int64_t cut = weights_.depth > 2 * block ? block : 0;
    if (most_tokens(Route::Matrix) > 0) return check_matrix_unit(cut);
    const Route widest =
        most_tokens(Route::Widened) > most_tokens(Route::Direct) ? Route::Widened : Route::Direct;
    const std::vector<float> whole = run(widest, most_tokens(widest), 0);
    ASSERT_TRUE(matches_definition(whole));
    check_tiles(Route::Direct, cut, whole);
    check_tiles(Route::Widened, cut, whole);
    if (most_tokens(Route::Rowwise) == 0) return;
    if (kernel_.rowwise.keeps_bits) return check_tiles(Route::Rowwise, cut, whole);
    const std::vector<float> rowwise = run(Route::Rowwise, most_tokens(Route::Rowwise), cut);
    ASSERT_TRUE(matches_definition(rowwise)) << "rowwise";
    check_tiles(Route::Rowwise, cut, rowwise);
  }

  /// Shrinks the tokens, both as they are prepared and as the definition sees them.
  void shrink() {
    for (size_t token = 0; token < tokens_.size(); ++token) {
      const auto is_finite = [](float value) { return std::isfinite(value); };
      EXPECT_EQ(kernel_.input.shrink(prepared_[token].data(), weights_.depth),
                std::ranges::all_of(tokens_[token], is_finite));
      for (float& value : tokens_[token]) value *= 0x1p-64F;
    }
  }

 private:
  [[nodiscard]] const TileSet& tiles(Route route) const {
    if (route == Route::Rowwise) return kernel_.rowwise.tiles;
    return route == Route::Widened ? kernel_.widened : kernel_.direct;
  }
  [[nodiscard]] int most_tokens(Route route) const {
    if (route == Route::Matrix) return kernel_.matrix.run != nullptr ? kMatrixTokens : 0;
    return route == Route::Widened && kernel_.widen == nullptr ? 0 : tiles(route).most_tokens;
  }
  [[nodiscard]] int64_t prepared_bytes(int64_t depth) const {
    return depth / kernel_.input.unit_values * kernel_.input.unit_bytes;
  }

  /// The other tiles are those of the set below. If they share batches, they must share bits.
  void check_matrix_unit(int64_t cut) const {
    const MatrixUnitLease lease(kernel_.matrix.unit);
    const std::vector<float> whole = run(Route::Matrix, kMatrixTokens, 0);
    ASSERT_TRUE(matches_definition(whole));
    check_tiles(Route::Matrix, cut, whole, 5);
    if (kernel_.matrix.least_tokens > 1) check_tiles(Route::Widened, cut, whole, kMostTileTokens);
  }

  void check_tiles(Route route, int64_t cut, const std::vector<float>& all, int step = 1) const {
    constexpr const char* kNames[] = {"direct", "widened", "rowwise", "matrix"};
    for (int count = 1; count <= most_tokens(route); count += step) {
      const std::vector<float> expected(all.begin(), all.begin() + count * kPanelRows);
      ASSERT_TRUE(same_values(run(route, count, cut), expected))
          << kNames[static_cast<int>(route)] << " tile of " << count << " tokens";
    }
  }

  void run_on_matrix_unit(Tile tile, int count) const {
    const int64_t stride = prepared_bytes(weights_.depth);
    const Guarded rows(kMatrixTokens * stride, edge_);
    std::memset(rows.data(), 0xff, kMatrixTokens * stride);
    for (int token = 0; token < count; ++token) {
      std::memcpy(rows.data() + token * stride, tile.tokens[token], stride);
    }
    const std::byte* const first = rows.data();
    tile.tokens = &first;
    kernel_.matrix.run(tile, count, stride);
  }

  /// Covers the panel's rows in one piece of its depth.
  void run_piece(Route route, int count, Tile tile, int64_t first) const {
    const auto function = [&](const Tile& ready) {
      route == Route::Matrix ? run_on_matrix_unit(ready, count)
                             : tiles(route).by_tokens[count - 1](ready);
    };
    if (route == Route::Direct || (route == Route::Matrix && kernel_.widen == nullptr)) {
      return function(tile);
    }
    if (route != Route::Rowwise) {
      const Guarded wide(tile.weights.depth / kDepthUnit * kernel_.widened_unit_bytes, edge_);
      kernel_.widen(tile.weights, wide.data(), tile.prefetch);
      tile.weights.blocks = wide.data();
      return function(tile);
    }
    const Guarded rows(weights_.rows_apart(1), edge_);
    tile.weights.row_stride = weights_.row_bytes + 1;
    const Format& format = format_of(weights_.format);
    const int step = kernel_.rowwise.rows;
    for (int row = 0; row < kPanelRows; row += step, tile.out += step) {
      tile.weights.blocks = rows.data() + row * tile.weights.row_stride +
                            first / format.block_values * format.block_bytes;
      function(tile);
    }
  }

  /// Returns [count][kPanelRows]. If `cut` is not 0, a second piece starts at that column.
  [[nodiscard]] std::vector<float> run(Route route, int count, int64_t cut) const {
    constexpr int kGap = 3;
    constexpr int kStride = kPanelRows + kGap;
    const Guarded out(4 * (count * kStride - kGap), edge_);
    const Guarded rows(count * sizeof(std::byte*), edge_);
    for (int token = 0; token < count; ++token) {
      rows.data<const std::byte*>()[token] = prepared_[token].data();
    }
    StrayPrefetch prefetch;
    for (const auto& [first, end] : {std::pair{int64_t{0}, cut}, std::pair{cut, weights_.depth}}) {
      if (first == end) continue;
      const Tile tile{.weights = panel_.piece(first, end - first),
                      .tokens = rows.data<const std::byte*>(),
                      .token_offset = prepared_bytes(first),
                      .out = out.data<float>(),
                      .out_stride = kStride,
                      .accumulate = first > 0,
                      .prefetch = count % 2 == 0 ? PrefetchShare{} : prefetch.share()};
      run_piece(route, count, tile, first);
    }
    std::vector<float> sums;
    for (int index = 0; index < count * kStride - kGap; ++index) {
      if (index % kStride < kPanelRows) {
        sums.push_back(out.data<float>()[index]);
      } else if (out.data<uint32_t>()[index] != 0x01010101U * Guarded::kFill) {
        ADD_FAILURE() << "a tile of " << count << " tokens wrote between its rows";
      }
    }
    return sums;
  }

  [[nodiscard]] testing::AssertionResult matches_definition(const std::vector<float>& sums) const {
    const int64_t depth = weights_.depth;
    // A kernel may keep scale and offset apart, and may move up to 32 codes from one to the other.
    std::vector<double> values;
    std::vector<double> sizes;
    for (const definition::Weight& weight : weights_.defined) {
      const double codes = std::abs(weight.code) + (weight.offset != 0 ? 32 : 0);
      values.push_back(weight.value());
      sizes.push_back(std::abs(weight.scale) * codes + std::abs(weight.offset));
    }
    for (size_t token = 0; token < sums.size() / kPanelRows; ++token) {
      const Rounded seen = as_rounded(tokens_[token], rounding_, peak_codes_[token]);
      const double* x = seen.values.data();
      const double* doubt = seen.doubt.data();
      for (int row = 0; row < kPanelRows; ++row) {
        const double* value = &values[row * depth];
        const double* size = &sizes[row * depth];
        double expected = 0;
        double total = 0;
        double flushed = 0;
        double doubted = 0;
        for (int64_t k = 0; k < depth; ++k) {
          expected += value[k] * x[k];
          total += size[k] * __builtin_fabs(x[k]);
          flushed += 1 + size[k];
          doubted += size[k] * doubt[k];
        }
        // One float32 rounding for each term and a few for the scales; subnormals may be lost.
        const double bound =
            0x1p-24 * static_cast<double>(depth + 8) * total + 0x1p-126 * flushed + doubted;
        const double actual = sums[token * kPanelRows + row];
        if (std::isfinite(expected) ? std::abs(actual - expected) <= bound
                                    : !std::isfinite(actual)) {
          continue;
        }
        return testing::AssertionFailure() << "token " << token << ", row " << row << " is "
                                           << actual << ", not " << expected << " +- " << bound;
      }
    }
    return testing::AssertionSuccess();
  }

  const GemmKernel& kernel_;
  Rounding rounding_;
  const TestWeights& weights_;
  GuardedPanel panel_;
  Edge edge_;
  std::vector<std::vector<float>> tokens_;
  std::vector<std::vector<double>> peak_codes_;
  std::deque<Guarded> prepared_;
};

/// Native FP8 products sum 32 codes of up to 448 before they scale. Past this, the driver steps in.
constexpr double kMostUnscaledFp8Peak = 0x1p114;

/// Cases take turns at the two edges of their buffers.
void check_cases(const KernelSet& set, std::initializer_list<Case> cases, bool shrunk = false) {
  for (const Format& format : kFormats) {
    const FormatKernels& kernels = set.formats[static_cast<size_t>(format.dtype)];
    if (!kernels.exact.input.prepare && !kernels.int8.input.prepare &&
        !kernels.bfloat16.input.prepare)
      continue;
    Edge edge = Edge::Front;
    for (const Case& each : cases) {
      edge = edge == Edge::Front ? Edge::Back : Edge::Front;
      if (each.weights.fill && !is_quantized(format.dtype)) continue;
      const TestWeights weights(format.dtype, each.blocks * panel_block_values(format.dtype),
                                each.weights);
      const auto check = [&](const char* name, const GemmKernel& kernel, Rounding rounding,
                             Layout layout = Layout::Packed) {
        if (kernel.input.prepare == nullptr) return;
        SCOPED_TRACE(testing::Message() << format.name << ", " << name << ", " << each.name);
        TokenRecipe tokens = each.tokens;
        if (format.dtype == DType::FP8_E4M3 && rounding == Rounding::BFloat16 && !shrunk) {
          tokens.peak = std::min(tokens.peak, kMostUnscaledFp8Peak);
        }
        ProductTester tester(kernel, weights, layout, tokens, rounding, edge);
        if (shrunk) tester.shrink();
        tester.check();
      };
      check("exact", kernels.exact, Rounding::None);
      check("int8", kernels.int8, Rounding::Int8);
      check("bfloat16", kernels.bfloat16, Rounding::BFloat16);
      check("fast int8", set.fast[static_cast<size_t>(format.dtype)].int8, Rounding::Int8,
            Layout::Fast);
    }
  }
}

TEST_P(Kernels, TilesOfEverySizeMultiply) {
  check_cases(*GetParam().kernels, {{"one block", 1}, {"two blocks", 2}, {"three blocks", 3}});
}

TEST_P(Kernels, ExtremeCodesOverflowNoSum) {
  const TokenRecipe peaks{.all_at_peak = true};
  check_cases(*GetParam().kernels,
              {{"bytes of 0x00", 1, {.fill = 0x00}, peaks},
               {"bytes of 0xff", 1, {.fill = 0xff}, peaks},
               {"bytes of 0x80", 1, {.fill = 0x80}, peaks},
               {"bytes of 0x7f", 1, {.fill = 0x7f}, peaks},
               {"bytes of 0x77", 1, {.fill = 0x77}, peaks},
               {"0x00, fullest lanes", 2, {.fill = 0x00}, {.positive = true}},
               {"0x80, fullest lanes", 8, {.fill = 0x80}, {.positive = true}}});
}

/// The kernel's rounding error, over that of giving every peak the code 127.
double error_over_plain(const ActivationForm& form, const std::vector<float>& values) {
  const auto error = [&](const std::vector<double>& codes) {
    const Rounded seen = as_rounded(values, Rounding::Int8, codes);
    double total = 0;
    for (size_t index = 0; index < values.size(); ++index) {
      total += std::pow(seen.values[index] - values[index], 2);
    }
    return std::sqrt(total);
  };
  return error(peak_codes(form, values)) /
         error(std::vector<double>(values.size() / kDepthUnit, 127));
}

TEST_P(Kernels, ChoosingThePeaksCodeCostsNoAccuracy) {
  Dice dice;
  const auto gaussian = [&] {
    return std::sqrt(-2 * std::log(dice.between(1e-9, 1))) * std::cos(dice.between(0, 2 * M_PI));
  };
  std::vector<float> inputs(256 * kDepthUnit);
  std::vector<float> hidden(inputs.size());
  for (float& value : inputs) value = static_cast<float>(gaussian());
  for (size_t index = 0; index < hidden.size(); ++index) {
    hidden[index] = static_cast<float>(inputs[index] / (1 + std::exp(-inputs[index])) * gaussian());
  }
  std::set<PrepareFunction> tried = {nullptr};
  for (const FormatKernels& format : GetParam().kernels->formats) {
    const ActivationForm& form = format.int8.input;
    if (!tried.insert(form.prepare).second) continue;
    EXPECT_LT(error_over_plain(form, inputs), 1.04);
    EXPECT_LE(error_over_plain(form, hidden), 1.0);
  }
}

TEST_P(Kernels, HugeAndTinyValuesKeepTheirPrecision) {
  check_cases(*GetParam().kernels, {{"huge", 1, {.scale = 65504}, {.peak = 0x1p80}},
                                    {"largest tokens", 1, {.scale = 0x1p-22}, {.peak = 0x1p122}},
                                    {"tiny", 1, {}, {.peak = 0x1p-105}},
                                    {"subnormal", 1, {}, {.peak = 0x1p-135}}});
}

TEST_P(Kernels, NanAndInfinityStayInTheirTokenOrRow) {
  check_cases(*GetParam().kernels, {{"NaN scale", 1, {.odd_scale = NAN}, {.poisoned = true}},
                                    {"infinite scale", 1, {.odd_scale = INFINITY}}});
}

TEST_P(Kernels, ShrunkActivationsOverflowNothing) {
  check_cases(*GetParam().kernels,
              {{"largest tokens", 1, {.scale = 65504}, {.peak = 0x1p127, .all_at_peak = true}},
               {"NaN", 1, {}, {.peak = 0x1p100, .poisoned = true}}},
              true);
}

/// With operands of 1, each multiply-add of the first round adds 1 to some sum. So the sums say how
/// many there were, whatever the kernel claims.
template <class Lane>
void check_spin(const GemmKernel& kernel, uint32_t ones) {
  if (kernel.input.prepare == nullptr) return;
  const auto spin = [&](int64_t rounds) {
    std::vector<Lane> sums(kMostSpinBytes / sizeof(Lane));
    const int64_t claimed = kernel.spin(rounds, ones, reinterpret_cast<std::byte*>(sums.data()));
    return std::pair{claimed, std::accumulate(sums.begin(), sums.end(), 0.0)};
  };
  const double start = spin(0).second;
  const int64_t counted = std::llround(spin(1).second - start);
  EXPECT_GT(counted, 0);
  EXPECT_EQ(spin(1).first, 2 * counted);
  // A chain either adds ones, or multiplies by its own sum and so doubles, or triples
  // where it takes two quads at a step.
  EXPECT_EQ(spin(3).first, 6 * counted);
  const int64_t after_three = std::llround(spin(3).second - start);
  EXPECT_TRUE(after_three == 3 * counted || after_three == 7 * counted ||
              after_three == 13 * counted)
      << after_three;
}

TEST_P(Kernels, SpinDoesTheOperationsThatItClaims) {
  for (const FormatKernels& format : GetParam().kernels->formats) {
    check_spin<float>(format.exact, 0x3f800000);
    check_spin<uint8_t>(format.int8, 0x01010101);
    check_spin<float>(format.bfloat16, 0x3f803f80);
  }
}

}  // namespace
}  // namespace moemesh::cpu
