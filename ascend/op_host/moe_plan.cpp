#include "moe_plan.h"

#include <algorithm>
#include <stdexcept>

namespace moe_ascend {
namespace {

constexpr int64_t kFloatBytes = 4;
constexpr int64_t kHalfBytes = 2;
constexpr int64_t kMaxTileRows = 128;  // with kMaxBlockColumns, fills L0C
constexpr int64_t kMaxStepRows = 32;
constexpr int64_t kTransferAlignment = 512;  // GM transfers are fastest from such addresses

// The API keeps the top 8 KiB of UB for itself, and a mixed kernel loses 256 bytes more.
int64_t usable_ub(const Platform& platform) {
  return static_cast<int64_t>(platform.ub) - 8192 - 256;
}

std::string to_text(const Shape& shape) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) text += (i == 0 ? "" : ", ") + std::to_string(shape[i]);
  return text + "]";
}

[[noreturn]] void reject(const char* op, const std::string& problem) {
  throw std::invalid_argument(std::string(op) + ": " + problem);
}

void require_rank(const char* op, const char* name, const Shape& shape, size_t rank) {
  if (shape.size() == rank) return;
  reject(op, std::string(name) + " must have " + std::to_string(rank) + " dimensions, got " +
                 to_text(shape));
}

int32_t in_range(const char* op, const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    reject(op, std::string(name) + " must be " + std::to_string(low) + " to " +
                   std::to_string(high) + ", got " + std::to_string(value));
  }
  return static_cast<int32_t>(value);
}

int32_t clamp_to(int64_t value, int64_t low, int64_t high) {
  return static_cast<int32_t>(std::max(low, std::min(value, high)));
}

// Cube cores that have both their vector cores.
int32_t core_groups(const char* op, const Platform& platform) {
  const int32_t groups = std::min(platform.cube_cores, platform.vector_cores / 2);
  if (groups < 1) reject(op, "the platform must have two vector cores for each Cube core");
  return groups;
}

// Rows that a vector core keeps in UB at once: a multiple of 8, the unit of Brcb.
int32_t rows_per_step(const char* op, const Platform& platform, int64_t bytes_per_row,
                      int64_t wanted) {
  const int64_t rows = usable_ub(platform) / bytes_per_row / 8 * 8;
  if (rows < 8) reject(op, "a UB of " + std::to_string(platform.ub) + " bytes is too small");
  return clamp_to(align_up(wanted, 8), 8, std::min(rows, kMaxStepRows));
}

class WorkspaceLayout {
 public:
  uint64_t add(int64_t bytes) {
    const uint64_t start = size_;
    size_ += static_cast<uint64_t>(align_up(bytes, kTransferAlignment));
    return start;
  }
  uint64_t size() const { return size_; }

 private:
  uint64_t size_ = 0;
};

}  // namespace

void require_shape(const char* op, const char* name, const Shape& shape, const Shape& expected) {
  if (shape == expected) return;
  reject(op, std::string(name) + " must be " + to_text(expected) + ", got " + to_text(shape));
}

Plan<MoeRoutingTilingData> plan_routing(const Platform& platform, const Shape& x,
                                        const Shape& w_gate, const RoutingOptions& options) {
  const char* op = "MoeRoutingTopK";
  require_rank(op, "x", x, 2);
  require_rank(op, "w_gate", w_gate, 2);
  MoeRoutingTilingData t = MoeRoutingTilingData();
  t.tokens = in_range(op, "the token count", x[0], 0, kMaxSlots);
  t.hidden = in_range(op, "the hidden size", x[1], 1, kMaxRowLength);
  t.experts = in_range(op, "the expert count", w_gate[options.transpose_gate ? 0 : 1], 1,
                       kMaxRoutedExperts);
  require_shape(op, "w_gate", w_gate,
                options.transpose_gate ? Shape{t.experts, t.hidden} : Shape{t.hidden, t.experts});
  t.top_k = in_range(op, "top_k", options.top_k, 1, std::min(t.experts, kMaxTopK));
  t.sigmoid = options.score == Score::kSigmoid ? 1 : 0;
  t.renormalize = options.renormalize ? 1 : 0;
  t.transpose_gate = options.transpose_gate ? 1 : 0;
  t.scale = options.scale;
  t.epsilon = options.epsilon;

  const int32_t groups = core_groups(op, platform);
  t.tile_rows = clamp_to(align_up(divide_up(t.tokens, groups), 16), 16, kMaxTileRows);
  t.pitch = static_cast<int32_t>(align_up(t.experts, 64));
  // Eight floats and a bit for each logit, and a few short rows. Sort32 takes at most 255 runs.
  const int64_t bytes_per_row = t.pitch * (8 * kFloatBytes) + t.pitch / 8 + 512;
  const int64_t sortable_rows = 255 / (t.pitch / 32) / 8 * int64_t(8);
  t.step_rows =
      rows_per_step(op, platform, bytes_per_row, std::min<int64_t>(t.tile_rows / 2, sortable_rows));
  t.cube = make_cube_tiling(platform, t.tile_rows, t.experts, t.hidden);

  const int64_t blocks = clamp_to(divide_up(t.tokens, t.tile_rows), 1, groups);
  return {t, static_cast<uint32_t>(blocks),
          static_cast<uint64_t>(blocks * kRingSlots * t.tile_rows * t.pitch * kFloatBytes)};
}

Plan<MoeExpertFfnTilingData> plan_expert_ffn(const Platform& platform, const Shape& x,
                                             const Shape& expert_ids, const Shape& weights,
                                             const Shape& expert_weights, bool weight_input,
                                             Schedule schedule) {
  const char* op = "MoeExpertFfn";
  require_rank(op, "x", x, 2);
  require_rank(op, "expert_ids", expert_ids, 2);
  require_rank(op, "expert_weights", expert_weights, 3);
  MoeExpertFfnTilingData t = MoeExpertFfnTilingData();
  const int64_t tokens = in_range(op, "the token count", x[0], 0, kMaxSlots);
  t.hidden = in_range(op, "the hidden size", x[1], 1, kMaxRowLength);
  t.top_k = in_range(op, "the experts per token", expert_ids[1], 1, kMaxSlots);
  t.slots = in_range(op, "tokens times experts per token", tokens * t.top_k, 0, kMaxSlots);
  t.experts = in_range(op, "the expert count", expert_weights[0], 1, kMaxFfnExperts);
  t.width = in_range(op, "the expert width", expert_weights[1] / 3, 1, kMaxRowLength);
  require_shape(op, "expert_ids", expert_ids, {tokens, t.top_k});
  require_shape(op, "weights", weights, {tokens, t.top_k});
  require_shape(op, "expert_weights", expert_weights, {t.experts, int64_t(3) * t.width, t.hidden});
  t.weight_input = weight_input ? 1 : 0;
  t.task_per_expert = schedule == Schedule::kTaskPerExpert ? 1 : 0;

  // An expert sees each token at most once, unless ids repeat. With up to 128 tokens it therefore
  // has one row tile, and its weights are read once.
  t.tile_rows = t.task_per_expert != 0 ? 16 : clamp_to(align_up(tokens, 16), 16, kMaxTileRows);
  // Gate and up twice, the result twice and a scratch tile, and a few scales.
  t.step_rows =
      rows_per_step(op, platform, 7 * kFloatBytes * kMaxBlockColumns + 128, t.tile_rows / 2);
  t.gate_up =
      make_cube_tiling(platform, t.tile_rows, std::min(t.width, kMaxBlockColumns), t.hidden);
  t.down = make_cube_tiling(platform, t.tile_rows, std::min(t.hidden, kMaxBlockColumns), t.width);

  // Every core joins every barrier, so none is started that the largest schedule leaves idle.
  const int64_t most_row_tiles = std::min(t.slots, t.experts + t.slots / t.tile_rows);
  const int64_t most_blocks =
      most_row_tiles * divide_up(std::max(t.width, t.hidden), kMinBlockColumns);
  const int64_t groups = clamp_to(most_blocks, 1, core_groups(op, platform));
  t.slots_per_core = clamp_to(divide_up(t.slots, 2 * groups), 1, kMaxSlots);
  t.group_cores = clamp_to(divide_up(t.slots, t.slots_per_core), 1, 2 * groups);
  t.count_pitch = static_cast<int32_t>(align_up(t.experts + 1, 8));
  t.scale_pitch = static_cast<int32_t>(divide_up(t.width, kMinBlockColumns));

  WorkspaceLayout layout;
  layout.add(groups * kRingSlots * 2 * t.tile_rows * kMaxBlockColumns * kFloatBytes);
  t.counts_at = layout.add(kFloatBytes * t.group_cores * t.count_pitch);
  t.offsets_at = layout.add(kFloatBytes * t.count_pitch);
  t.row_slots_at = layout.add(kFloatBytes * t.slots);
  t.sorted_x_at = layout.add(kHalfBytes * t.slots * t.hidden);
  t.activations_at = layout.add(kHalfBytes * t.slots * t.width);
  t.tile_scales_at = layout.add(kFloatBytes * t.slots * t.scale_pitch);
  t.row_scales_at = layout.add(kFloatBytes * t.slots);
  return {t, static_cast<uint32_t>(groups), layout.size()};
}

Plan<MoeCombineTilingData> plan_combine(const Platform& platform, const Shape& expert_out,
                                        const Shape& expert_ids, const Shape& weights) {
  const char* op = "MoeCombine";
  require_rank(op, "expert_out", expert_out, 3);
  MoeCombineTilingData t = MoeCombineTilingData();
  t.tokens = in_range(op, "the token count", expert_out[0], 0, kMaxSlots);
  t.top_k = in_range(op, "the experts per token", expert_out[1], 1, kMaxSlots);
  t.hidden = in_range(op, "the hidden size", expert_out[2], 1, kMaxRowLength);
  in_range(op, "tokens times experts per token", expert_out[0] * t.top_k, 0, kMaxSlots);
  require_shape(op, "expert_ids", expert_ids, {t.tokens, t.top_k});
  require_shape(op, "weights", weights, {t.tokens, t.top_k});

  // Few tokens are cut into pieces until every core has one. UB holds a piece six times.
  constexpr int64_t kPiece = kTransferAlignment / kHalfBytes;
  const int64_t cores = int64_t(2) * core_groups(op, platform);
  const int64_t widest =
      std::max(kPiece, usable_ub(platform) / (6 * kFloatBytes) / kPiece * kPiece);
  const int64_t pieces =
      std::max(divide_up(cores, std::max(t.tokens, 1)), divide_up(t.hidden, widest));
  t.tile_columns = static_cast<int32_t>(align_up(divide_up(t.hidden, pieces), kPiece));
  const int64_t blocks = t.tokens * divide_up(t.hidden, t.tile_columns);
  return {t, static_cast<uint32_t>(clamp_to(blocks, 1, cores)), 0};
}

}  // namespace moe_ascend
