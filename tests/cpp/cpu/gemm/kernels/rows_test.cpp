// Every member of RowKernels.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "cpu/gemm/kernels/definitions.h"
#include "cpu/gemm/kernels/tester.h"

namespace moemesh::cpu {
namespace {

using definition::Binary;
constexpr Edge kEdges[] = {Edge::Front, Edge::Back};

void check_widening(void (*widen)(const std::byte*, int64_t, float*), Binary format) {
  for (const int count : {0, kDepthUnit, 1 << 16}) {
    std::vector<uint16_t> bits(count);
    std::vector<float> expected(count);
    for (int index = 0; index < count; ++index) {
      bits[index] = index;
      expected[index] = static_cast<float>(format.decode(index));
    }
    for (const Edge edge : kEdges) {
      const Guarded out(4 * count, edge);
      widen(Guarded(bits, edge).data(), count, out.data<float>());
      EXPECT_TRUE(same_values(out.copy<float>(), expected));
    }
  }
}

/// Values of the format in every binade, the midpoints after them, and the floats beside those.
std::vector<float> hard_to_round(Binary format) {
  std::vector<float> values = {INFINITY,
                               -INFINITY,
                               3.4e38F,
                               -1e-45F,
                               -0.0F,
                               65519.996F,
                               65520.0F,
                               std::bit_cast<float>(0x7f800001U),
                               std::bit_cast<float>(~0U)};
  for (uint32_t bits = 0; bits < 0xffff; bits += 31) {
    const auto middle = static_cast<float>((format.decode(bits) + format.decode(bits + 1)) / 2);
    values.insert(values.end(), {static_cast<float>(format.decode(bits)), middle,
                                 std::nextafter(middle, 0.0F), std::nextafter(middle, 2 * middle)});
  }
  values.resize((values.size() / kDepthUnit + 1) * kDepthUnit);
  return values;
}

void check_narrowing(void (*narrow)(const float*, int64_t, std::byte*), Binary format) {
  std::vector<float> values = hard_to_round(format);
  for (const int64_t count : {static_cast<int>(values.size()), kDepthUnit, 0}) {
    values.resize(count);
    std::vector<float> expected = values;
    for (float& value : expected) value = static_cast<float>(format.round(value));
    for (const Edge edge : kEdges) {
      const Guarded out(2 * count, edge);
      narrow(Guarded(values, edge).data<float>(), count, out.data());
      std::vector<float> actual(count);
      for (int64_t index = 0; index < count; ++index) {
        actual[index] = static_cast<float>(format.decode(out.data<uint16_t>()[index]));
      }
      EXPECT_TRUE(same_values(actual, expected));
    }
  }
}

TEST_P(Kernels, RowsConvertExactly) {
  const RowKernels* rows = GetParam().kernels->rows;
  if (rows == nullptr) return;
  check_widening(rows->from_float16, definition::kFloat16);
  check_widening(rows->from_bfloat16, definition::kBFloat16);
  check_narrowing(rows->to_float16, definition::kFloat16);
  check_narrowing(rows->to_bfloat16, definition::kBFloat16);
}

/// Ordinary values, and the extremes from place `first` on.
std::vector<float> row_with_extremes(int64_t count, int first, Dice& dice) {
  constexpr float kExtremes[] = {NAN, 0, 1e-40F, 86, -86, 89, -89, 200, -200, 1e10F, -1e10F};
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(dice.between(-10, 10));
  std::copy(std::begin(kExtremes), std::end(kExtremes), values.begin() + first);
  return values;
}

double defined_activation(const Gating& gating, const float* gate, double up) {
  const double limit = gating.clamp;
  const bool is_situ = gating.function == Nonlinearity::Situ;
  const bool is_capped = gating.function == Nonlinearity::CappedSilu;
  if (is_situ && std::isfinite(limit)) up = limit * std::tanh(up / limit);
  const double linear = static_cast<float>(std::clamp(up, -limit, limit) + gating.up_offset);
  const double g =
      gate != nullptr ? std::min<double>(*gate, is_situ || is_capped ? INFINITY : limit) : linear;
  double result = std::max(g, 0.0) * std::max(g, 0.0);
  if (gating.function == Nonlinearity::Silu) result = g / (1 + std::exp(-gating.alpha * g));
  if (is_capped) result = std::min(g / (1 + std::exp(-gating.alpha * g)), limit);
  if (is_situ) result = gating.alpha * std::tanh(g / gating.alpha) / (1 + std::exp(-g));
  if (gating.function == Nonlinearity::GeluTanh) {
    // 1 + tanh(t), in a form that does not cancel for negative t.
    const double t = std::sqrt(2 / M_PI) * (g + 0.044715 * g * g * g);
    result = 0.5 * g * (t > 0 ? 1 + std::tanh(t) : t < -300 ? 0 : std::exp(t) / std::cosh(t));
  }
  return gate != nullptr ? result * linear : result;
}

void check_activation(const RowKernels& rows, const Gating& gating, bool gated, Edge edge) {
  Dice dice;
  const int64_t count = edge == Edge::Front ? kDepthUnit : 7 * kDepthUnit;
  const std::vector<float> up = row_with_extremes(count, 0, dice);
  const Guarded gates(row_with_extremes(count, 16, dice), edge);
  const float* gate = gated ? gates.data<float>() : nullptr;
  const Guarded out(up, edge);
  rows.activate(gating, gate, out.data<float>(), count);
  for (int64_t index = 0; index < count; ++index) {
    const double expected = defined_activation(gating, gated ? gate + index : nullptr, up[index]);
    const float actual = out.data<float>()[index];
    if (std::isnan(expected)) {
      EXPECT_TRUE(std::isnan(actual)) << "value " << index;
    } else {
      // In the tail, e^z magnifies the rounding of z by |z|, which is about |log(result)|.
      const double tail = expected != 0 ? std::max(-std::log(std::abs(expected)), 0.0) : 0;
      EXPECT_NEAR(actual, expected, std::abs(expected) * (1e-6 + 3e-7 * tail) + 1e-34)
          << "value " << index;
    }
  }
}

/// Against central differences of the definition, which are not taken across a kink.
void check_activation_grad(const RowKernels& rows, const Gating& gating, bool gated, Edge edge) {
  constexpr int64_t kCount = 2 * kDepthUnit;
  constexpr float kStep = 0x1p-8F;
  std::vector<float> gate(kCount);
  std::vector<float> up(kCount);
  for (int64_t index = 0; index < kCount; ++index) {
    gate[index] = static_cast<float>(index * 7 % kCount - 32) / 4 + 0.125F;
    up[index] = static_cast<float>(index - 32) / 4 + 0.125F;
  }
  const Guarded gate_grad(gate, edge);
  const Guarded up_grad(up, edge);
  const Guarded hidden(4 * kCount, edge);
  rows.activate_grad(gating, gated ? gate_grad.data<float>() : nullptr, up_grad.data<float>(),
                     Guarded(std::vector<float>(kCount, -2), edge).data<float>(), kCount,
                     hidden.data<float>());
  for (int64_t index = 0; index < kCount; ++index) {
    const auto at = [&](float gate_step, float up_step) {
      const float moved = gate[index] + gate_step;
      return defined_activation(gating, gated ? &moved : nullptr, up[index] + up_step);
    };
    EXPECT_NEAR(up_grad.data<float>()[index], (at(0, -kStep) - at(0, kStep)) / kStep, 2e-4);
    if (!gated) continue;
    EXPECT_NEAR(gate_grad.data<float>()[index], (at(-kStep, 0) - at(kStep, 0)) / kStep, 2e-4);
  }
  rows.activate(gating, gated ? gate.data() : nullptr, up.data(), kCount);
  EXPECT_TRUE(same_values(hidden.copy<float>(), up));
}

TEST_P(Kernels, ActivationsMeetTheirDefinitions) {
  const RowKernels* rows = GetParam().kernels->rows;
  if (rows == nullptr) return;
  for (const auto function : {Nonlinearity::Silu, Nonlinearity::GeluTanh, Nonlinearity::SquaredRelu,
                              Nonlinearity::CappedSilu, Nonlinearity::Situ}) {
    for (const Gating gating : {Gating{function, 1, INFINITY, 0}, Gating{function, 1.702F, 7, 1}}) {
      for (const bool gated : {false, true}) {
        SCOPED_TRACE(testing::Message() << "function " << static_cast<int>(function) << ", clamp "
                                        << gating.clamp << (gated ? ", gated" : ""));
        for (const Edge edge : kEdges) {
          check_activation(*rows, gating, gated, edge);
          check_activation_grad(*rows, gating, gated, edge);
        }
      }
    }
  }
}

TEST_P(Kernels, DotSumsEveryProduct) {
  const RowKernels* rows = GetParam().kernels->rows;
  if (rows == nullptr) return;
  for (const int count : {0, kDepthUnit, 3 * kDepthUnit}) {
    std::vector<float> values(count);
    std::iota(values.begin(), values.end(), 1.0F);
    for (const Edge edge : kEdges) {
      const Guarded left(values, edge);
      const Guarded right(std::vector<float>(values.rbegin(), values.rend()), edge);
      const int expected = count * (count + 1) * (count + 2) / 6;
      EXPECT_EQ(rows->dot(left.data<float>(), right.data<float>(), count), expected);
    }
  }
}

TEST_P(Kernels, NormsWorkInDoubles) {
  const RowKernels* rows = GetParam().kernels->rows;
  if (rows == nullptr) return;
  constexpr int kCount = 3 * kDepthUnit;
  std::vector<float> values(kCount);
  std::vector<float> weights(kCount);
  std::vector<float> expected(kCount);
  double total = 0;
  for (int index = 0; index < kCount; ++index) {
    values[index] = 0x1p100F * static_cast<float>(100'001 + index);
    weights[index] = 0x1p90F * static_cast<float>(4'097 - index);
    total += double{values[index]} * weights[index];
    expected[index] = static_cast<float>(values[index] * 1e-60 * weights[index]);
  }
  for (const Edge edge : kEdges) {
    const Guarded left(values, edge);
    const Guarded right(weights, edge);
    EXPECT_EQ(rows->wide_dot(left.data<float>(), right.data<float>(), kCount), total);
    rows->normalize(left.data<float>(), 1e-60, right.data<float>(), kCount, left.data<float>());
    EXPECT_TRUE(same_values(left.copy<float>(), expected));
  }
}

TEST_P(Kernels, AddScaledRoundsTheProductAndTheSum) {
  const RowKernels* rows = GetParam().kernels->rows;
  if (rows == nullptr) return;
  Dice dice;
  for (const int64_t count : {kDepthUnit, 3 * kDepthUnit}) {
    for (const Edge edge : kEdges) {
      const std::vector<float> values = row_with_extremes(count, 0, dice);
      std::vector<float> expected = row_with_extremes(count, 16, dice);
      const Guarded sums(expected, edge);
      rows->add_scaled(Guarded(values, edge).data<float>(), 0.3F, count, sums.data<float>());
      for (int64_t index = 0; index < count; ++index) expected[index] += values[index] * 0.3F;
      EXPECT_TRUE(same_values(sums.copy<float>(), expected));
    }
  }
}

/// E8M0 leaves 255 without a finite value; the kernels read it as infinity.
double defined_scale(DType dtype, uint32_t bits) {
  if (dtype == DType::Float32) return definition::kFloat32.decode(bits);
  if (dtype == DType::Float16) return definition::kFloat16.decode(bits);
  if (dtype == DType::BFloat16) return definition::kBFloat16.decode(bits);
  if (dtype == DType::F8_E4M3) return definition::e4m3(bits);
  if (dtype == DType::Int8) return static_cast<int8_t>(bits);
  return bits == 255 ? INFINITY : std::ldexp(1, static_cast<int>(bits) - 127);
}

TEST_P(Kernels, ScalesAreTransposed) {
  const RowKernels* rows = GetParam().kernels->rows;
  if (rows == nullptr) return;
  constexpr int kRowBytes = 16;
  constexpr int kStride = 19;
  std::vector<uint8_t> stored((kPanelRows - 1) * kStride + kRowBytes);
  for (size_t index = 0; index < stored.size(); ++index) stored[index] = index * 77;
  for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16, DType::UInt8,
                            DType::Int8, DType::F8_E4M3}) {
    const int bytes = format_of(dtype).block_bytes;
    std::vector<float> expected(kRowBytes / bytes * kPanelRows);
    for (size_t index = 0; index < expected.size(); ++index) {
      uint32_t bits = 0;
      std::memcpy(&bits, &stored[index % kPanelRows * kStride + index / kPanelRows * bytes], bytes);
      expected[index] = static_cast<float>(defined_scale(dtype, bits));
    }
    for (const Edge edge : kEdges) {
      const Guarded out(std::vector<float>(expected.size()), edge);
      rows->transpose_scales(Guarded(stored, edge).data(), kStride, dtype, out.data<float>());
      EXPECT_TRUE(same_values(out.copy<float>(), expected)) << format_of(dtype).name;
    }
  }
}

/// A bandwidth is only true if no line is left out.
TEST_P(Kernels, ReadTouchesEveryLine) {
  const RowKernels* rows = GetParam().kernels->rows;
  if (rows == nullptr) return;
  constexpr int kBytes = 8 * 3 * 64;
  for (const Edge edge : kEdges) {
    const Guarded bytes(std::vector<uint8_t>(kBytes), edge);
    for (const int streams : {1, 2, 8}) {
      EXPECT_EQ(rows->read(bytes.data(), kBytes, streams), 0);
      for (int place = 0; place < kBytes; place += 61) {
        bytes.data()[place] = std::byte{1};
        EXPECT_NE(rows->read(bytes.data(), kBytes, streams), 0) << "byte " << place;
        bytes.data()[place] = std::byte{0};
      }
    }
  }
}

TEST_P(Kernels, ScalingFindsAValueThatIsNotFiniteInAnyPlace) {
  const RowKernels* rows = GetParam().kernels->rows;
  if (rows == nullptr) return;
  constexpr int kCount = 2 * kDepthUnit;
  for (int place = 0; place < kCount; ++place) {
    for (const float odd : {1e38F, -2e38F, NAN}) {
      std::vector<float> values(kCount, 3);
      values[place] = odd;
      const Guarded row(values, kEdges[place % 2]);
      EXPECT_EQ(rows->scale(-2, kCount, row.data<float>()), odd == 1e38F);
      for (float& value : values) value *= -2;
      EXPECT_TRUE(same_values(row.copy<float>(), values));
    }
  }
}

}  // namespace
}  // namespace moemesh::cpu
