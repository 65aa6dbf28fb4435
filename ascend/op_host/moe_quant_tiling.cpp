// The tiling of weights with a scale for each group.
#include <algorithm>
#include <stdexcept>

#include "moe_plan.h"

namespace moe_ascend {
namespace {

// All panels of a chip then take 48 MiB, which L2 holds.
constexpr int64_t kPanelBytes = 1 << 20;
constexpr int64_t kMostExpandRows = 32;  // Brcb has at most 255 repeats
constexpr int64_t kMostVectorRows = 8;

void plan_format(const std::string& name, ProjectionTiling& tiling, const GroupFormat& format,
                 int64_t inputs) {
  const auto need = [&name](bool holds, const char* rule, int64_t given) {
    if (!holds) throw std::invalid_argument(name + rule + "; got " + std::to_string(given));
  };
  need(is_group_size(format.size), " must have groups of 32, 64 or 128", format.size);
  need(format.bits == 4 || !format.has_zero_points, " must have 4 bits for zero points",
       format.bits);
  need(!format.has_order || inputs % format.size == 0,
       " must have whole groups in a row for an order", inputs);
  need(tiling.order == Order::kByRow, " must lie by row, not with inputs at a stride",
       tiling.pitch);
  tiling.bits = static_cast<int32_t>(format.bits);
  tiling.group_size = static_cast<int32_t>(format.size);
  tiling.has_zero_points = format.has_zero_points;
  tiling.has_order = format.has_order;
}

// Returns the bytes of the largest panel.
int64_t plan_panels(ProjectionTiling& tiling, int64_t outputs, int64_t inputs) {
  const int64_t fitting = std::max<int64_t>(kPanelBytes / (2 * inputs) / 16 * 16, 16);
  tiling.block_columns = static_cast<int32_t>(std::min<int64_t>(fitting, kMaxBlockColumns));
  return 2 * inputs * std::min<int64_t>(outputs, tiling.block_columns);
}

// A vector core pays for each row that meets a weight, and a panel costs the same for any number.
// docs/ascend-emulator.md has the counts.
bool suits_vector_cores(const MoeExpertFfnTilingData& t) {
  return t.slots / t.top_k <= kMostVectorRows && t.slots <= 2 * t.experts;
}

// The phase that takes the sums shares UB with the one that expands the weights.
void share_ub(MoeExpertFfnTilingData& t, int64_t room) {
  const bool on_cube = t.vector_rows == 0;
  t.step_rows = std::min(t.step_rows, on_cube ? 8 : std::min(t.vector_rows, 2));
  room -= (t.step_rows + 1) * kStepRowBytes + 32;
  room -= t.vector_rows * (int64_t(4) * kExpandColumns + int64_t(4) * kMaxBlockColumns);
  // What is stored twice, the groups' values once more and spread out, and the results.
  const int64_t row_bytes = 2 * (3 * kTileGroups + kExpandColumns * t.most_bits / 8) +
                            34 * kTileGroups +
                            (on_cube ? 4 * kExpandColumns : 2 * kExpandColumns + 288);
  const int64_t unit = on_cube ? 1 : 8;
  t.expand_rows = static_cast<int32_t>(std::min(room / row_bytes / unit * unit, kMostExpandRows));
  if (t.expand_rows < 1) throw std::invalid_argument("UB is too small for quantised weights");
}

}  // namespace

int64_t bytes_of_codes(const std::string& name, int64_t inputs, int64_t bits) {
  if (bits != 4 && bits != 8) {
    throw std::invalid_argument(name + " must have 4 or 8 bits; got " + std::to_string(bits));
  }
  if (bits == 4 && inputs % 8 != 0) {
    throw std::invalid_argument(name + " must have a multiple of 8 inputs for 4 bits; got " +
                                std::to_string(inputs));
  }
  return inputs / (8 / bits);
}

void plan_expansion(MoeExpertFfnTilingData& t, const Quantization& quantization, int64_t ub_room) {
  if (t.gated) plan_format("gate", t.gate, quantization.gate, t.hidden);
  plan_format("up", t.up, quantization.up, t.hidden);
  plan_format("down", t.down, quantization.down, t.width);
  t.most_bits = std::max({t.gate.bits, t.up.bits, t.down.bits});
  if (quantization.cores == Cores::kVector ||
      (quantization.cores == Cores::kByTokens && suits_vector_cores(t))) {
    t.vector_rows =
        static_cast<int32_t>(std::min<int64_t>(std::max(t.slots / t.top_k, 1), kMostVectorRows));
  } else {
    const int64_t largest =
        std::max(plan_panels(t.up, t.width, t.hidden), plan_panels(t.down, t.hidden, t.width));
    t.gate.block_columns = t.up.block_columns;
    t.panel_bytes = static_cast<int32_t>(align_up(largest, kTransferAlignment));
  }
  share_ub(t, ub_room);
}

}  // namespace moe_ascend
