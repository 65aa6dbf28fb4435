#include "moe_plan.h"

#include <algorithm>
#include <stdexcept>

namespace moe_ascend {
namespace {

constexpr int64_t kFloatBytes = 4;
constexpr int64_t kHalfBytes = 2;
constexpr int64_t kMaxTileRows = 128;  // with kMaxBlockColumns, fills L0C
constexpr int64_t kMaxStepRows = 24;

// The API keeps the top 8 KiB of UB for itself.
int64_t ub_room(const Platform& platform) { return static_cast<int64_t>(platform.ub) - 8192; }

std::string to_text(const Shape& shape) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) text += (i == 0 ? "" : ", ") + std::to_string(shape[i]);
  return text + "]";
}

[[noreturn]] void reject(const std::string& problem) { throw std::invalid_argument(problem); }

int32_t clamp_to(int64_t value, int64_t low, int64_t high) {
  return static_cast<int32_t>(std::max(low, std::min(value, high)));
}

// Cube cores that have both their vector cores.
int32_t core_groups(const Platform& platform) {
  const int32_t groups = std::min(platform.cube_cores, platform.vector_cores / 2);
  if (groups < 1) reject("the platform must have two vector cores for each Cube core");
  return groups;
}

// Rows that a vector core keeps in UB at once.
int32_t rows_per_step(const Platform& platform, int64_t fixed_bytes, int64_t bytes_per_row,
                      int64_t wanted) {
  const int64_t rows = (ub_room(platform) - fixed_bytes) / bytes_per_row;
  if (rows < 1) reject("a UB of " + std::to_string(platform.ub) + " bytes is too small");
  return clamp_to(wanted, 1, std::min(rows, kMaxStepRows));
}

ProjectionTiling plan_projection(const char* name, const Matrices& matrices, Order order,
                                 Element type) {
  if (matrices.is_fractal() && (type != Element::kInt8 || matrices.pitch(Order::kFractal) == 0)) {
    reject(std::string(name) +
           " in FRACTAL_NZ must be int8, with sides that are multiples of 32; " + "got " +
           to_text({matrices.out, matrices.in}));
  }
  if (order == Order::kUnreadable) {
    reject(std::string(name) + " must lie by row or by column, at most 65535 elements apart; " +
           "gate and up must lie alike, or in alternate columns; got strides " +
           to_text({matrices.expert_stride, matrices.out_stride, matrices.in_stride}));
  }
  ProjectionTiling tiling = ProjectionTiling();
  tiling.expert_stride = matrices.expert_stride;
  tiling.pitch = static_cast<int32_t>(matrices.pitch(order));
  tiling.block_columns = kMaxBlockColumns;
  tiling.order = order;
  return tiling;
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

uint64_t lay_out_workspace(MoeExpertFfnTilingData& t, int64_t groups, int64_t operand_bytes) {
  const int64_t scaled_tokens = t.scales_tokens ? t.slots / t.top_k : 0;
  const int64_t scaled_rows = t.matrix_type == Element::kBfloat16 ? 0 : t.slots;
  WorkspaceLayout layout;
  layout.add(groups * kRingSlots * t.tile_rows * kSlotColumns * kFloatBytes);
  t.counts_at = layout.add(kFloatBytes * t.group_cores * t.count_pitch);
  t.offsets_at = layout.add(kFloatBytes * t.count_pitch);
  t.row_slots_at = layout.add(kFloatBytes * t.slots);
  t.tokens_at = layout.add(operand_bytes * scaled_tokens * t.hidden);
  t.token_scales_at = layout.add(kFloatBytes * scaled_tokens);
  t.sorted_x_at = layout.add(operand_bytes * t.slots * t.hidden);
  t.unscaled_at = layout.add(kFloatBytes * scaled_rows * t.width);
  t.row_scales_at = layout.add(kFloatBytes * scaled_rows);
  t.activations_at = layout.add(operand_bytes * t.slots * t.width);
  const auto inputs_of = [&](ProjectionTiling& projection, uint64_t given_at, int64_t inputs) {
    projection.inputs_at =
        projection.has_order ? layout.add(operand_bytes * t.slots * inputs) : given_at;
  };
  inputs_of(t.gate, t.sorted_x_at, t.hidden);
  inputs_of(t.up, t.sorted_x_at, t.hidden);
  inputs_of(t.down, t.activations_at, t.width);
  t.panels_at = layout.add(groups * kPanelSlots * t.panel_bytes);
  return layout.size();
}

}  // namespace

void require_rank(const char* name, const Shape& shape, size_t rank) {
  if (shape.size() == rank) return;
  reject(std::string(name) + " must have " + std::to_string(rank) + " dimensions, got " +
         to_text(shape));
}

void require_shape(const char* name, const Shape& shape, const Shape& expected) {
  if (shape == expected) return;
  reject(std::string(name) + " must be " + to_text(expected) + ", got " + to_text(shape));
}

int32_t in_range(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    reject(std::string(name) + " must be " + std::to_string(low) + " to " + std::to_string(high) +
           ", got " + std::to_string(value));
  }
  return static_cast<int32_t>(value);
}

Plan<MoeRoutingTilingData> plan_routing(const Platform& platform, const Shape& x,
                                        const Shape& w_gate, const RoutingOptions& options) {
  require_rank("x", x, 2);
  require_rank("w_gate", w_gate, 2);
  MoeRoutingTilingData t = MoeRoutingTilingData();
  t.tokens = in_range("the token count", x[0], 0, kMaxSlots);
  t.hidden = in_range("the hidden size", x[1], 1, kMaxRowLength);
  t.experts =
      in_range("the expert count", w_gate[options.transpose_gate ? 0 : 1], 1, kMaxRoutedExperts);
  require_shape("w_gate", w_gate,
                options.transpose_gate ? Shape{t.experts, t.hidden} : Shape{t.hidden, t.experts});
  t.groups = in_range("groups", options.groups, 1, t.experts);
  if (t.experts % t.groups != 0) reject("groups must divide the expert count");
  t.top_groups = in_range("top_groups", options.top_groups, 1, t.groups);
  t.top_k =
      in_range("top_k", options.top_k, 1, std::min(t.experts / t.groups * t.top_groups, kMaxTopK));
  t.score = options.score;
  t.group_score = options.group_score;
  t.renormalize = options.renormalize;
  t.transpose_gate = options.transpose_gate;
  t.scale = options.scale;
  t.epsilon = options.epsilon;

  const int32_t groups = core_groups(platform);
  t.tile_rows = clamp_to(align_up(divide_up(t.tokens, groups), 16), 16, kMaxTileRows);
  t.pitch = static_cast<int32_t>(align_up(t.experts, 64));
  // Nine floats and a bit for each logit, and six short rows. Sort32 takes at most 255 runs.
  const int64_t bytes_per_row = kFloatBytes * (9 * t.pitch + t.groups + 6 * kMaxTopK) + t.pitch / 8;
  t.step_rows = rows_per_step(platform, 3 * kFloatBytes * t.pitch + 128, bytes_per_row,
                              std::min(t.tile_rows / 2, 255 / (t.pitch / 32)));
  t.cube = make_cube_tiling(platform, t.tile_rows, t.experts, t.hidden);

  const int64_t blocks = clamp_to(divide_up(t.tokens, t.tile_rows), 1, groups);
  return {t, static_cast<uint32_t>(blocks),
          static_cast<uint64_t>(blocks * kRingSlots * t.tile_rows * t.pitch * kFloatBytes)};
}

Plan<MoeExpertFfnTilingData> plan_expert_ffn(const Platform& platform, const Shape& x,
                                             const Shape& expert_ids, const Experts& experts,
                                             const FfnOptions& options) {
  require_rank("x", x, 2);
  require_rank("expert_ids", expert_ids, 2);
  MoeExpertFfnTilingData t = MoeExpertFfnTilingData();
  const int64_t tokens = in_range("the token count", x[0], 0, kMaxSlots);
  t.hidden = in_range("the hidden size", x[1], 1, kMaxRowLength);
  t.top_k = in_range("the experts per token", expert_ids[1], 1, kMaxSlots);
  t.slots = in_range("tokens times experts per token", tokens * t.top_k, 0, kMaxSlots);
  t.experts = in_range("the expert count", experts.up.experts, 1, kMaxFfnExperts);
  t.width = in_range("the expert width", experts.up.out, 1, kMaxRowLength);
  require_shape("expert_ids", expert_ids, {tokens, t.top_k});
  if (!(options.clamp >= 0)) reject("clamp must be above 0, or 0 for none");
  if (options.activation == Activation::kSitu && !(options.alpha > 0)) {
    reject("alpha must be above 0 for SiTU");
  }
  const Order order = experts.gated ? order_of(experts.gate, experts.up) : order_of(experts.up);
  t.up = plan_projection("up", experts.up, order, experts.type);
  if (experts.gated) t.gate = plan_projection("gate", experts.gate, order, experts.type);
  t.down = plan_projection("down", experts.down, order_of(experts.down), experts.type);
  t.gated = experts.gated;
  t.matrix_type = experts.type;
  t.scales_tokens = experts.type == Element::kInt8 || experts.quantization != nullptr;
  t.activation = options.activation;
  t.alpha = options.alpha;
  t.clamp = options.clamp;
  t.up_offset = options.up_offset;

  // An expert sees each token at most once, unless ids repeat. With up to 128 tokens it therefore
  // has one row tile, and its weights are read once.
  t.tile_rows = clamp_to(align_up(tokens, 16), 16, kMaxTileRows);
  t.step_rows = rows_per_step(platform, kStepRowBytes, kStepRowBytes, t.tile_rows / 2);
  if (experts.quantization != nullptr) plan_expansion(t, *experts.quantization, ub_room(platform));
  const int64_t operand_bytes = experts.type == Element::kInt8 ? 1 : kHalfBytes;
  t.first_cube = make_cube_tiling(platform, t.tile_rows, std::min(t.width, kMaxBlockColumns),
                                  t.hidden, operand_bytes);
  t.second_cube = make_cube_tiling(platform, t.tile_rows, std::min(t.hidden, kMaxBlockColumns),
                                   t.width, operand_bytes);

  // Every core joins every barrier, so none is started that the largest schedule leaves idle.
  const int64_t most_row_tiles = std::min(t.slots, t.experts + t.slots / t.tile_rows);
  const int64_t most_blocks =
      most_row_tiles * divide_up(std::max(t.width, t.hidden), kMinBlockColumns);
  const int64_t groups = clamp_to(most_blocks, 1, core_groups(platform));
  t.slots_per_core = clamp_to(divide_up(t.slots, 2 * groups), 1, kMaxSlots);
  t.group_cores = clamp_to(divide_up(t.slots, t.slots_per_core), 1, 2 * groups);
  t.count_pitch = static_cast<int32_t>(align_up(t.experts + 1, 8));
  const uint64_t workspace_bytes = lay_out_workspace(t, groups, operand_bytes);
  return {t, static_cast<uint32_t>(groups), workspace_bytes};
}

Plan<MoeCombineTilingData> plan_combine(const Platform& platform, const Shape& terms) {
  require_rank("the first input", terms, 3);
  MoeCombineTilingData t = MoeCombineTilingData();
  t.tokens = in_range("the token count", terms[0], 0, kMaxSlots);
  t.top_k = in_range("the experts per token", terms[1], 1, kMaxSlots);
  t.hidden = in_range("the hidden size", terms[2], 1, kMaxCombineColumns);
  in_range("tokens times experts per token", terms[0] * t.top_k, 0, kMaxSlots);

  // Few tokens are cut into pieces until every core has one. UB holds a piece six times.
  constexpr int64_t kPiece = kTransferAlignment / kHalfBytes;
  const int64_t cores = int64_t(2) * core_groups(platform);
  const int64_t widest = std::max(kPiece, ub_room(platform) / (6 * kFloatBytes) / kPiece * kPiece);
  const int64_t pieces =
      std::max(divide_up(cores, std::max(t.tokens, 1)), divide_up(t.hidden, widest));
  t.tile_columns = static_cast<int32_t>(align_up(divide_up(t.hidden, pieces), kPiece));
  const int64_t blocks = t.tokens * divide_up(t.hidden, t.tile_columns);
  return {t, static_cast<uint32_t>(clamp_to(blocks, 1, cores)), 0};
}

Plan<MoeMatmulTilingData> plan_matmul(const Platform& platform, const Shape& x, const Shape& w,
                                      bool transpose_w) {
  require_rank("x", x, 2);
  require_rank("w", w, 2);
  MoeMatmulTilingData t = MoeMatmulTilingData();
  t.rows = in_range("the rows of x", x[0], 1, kMaxSlots);
  t.depth = in_range("the columns of x", x[1], 1, kMaxRowLength);
  t.columns = in_range("the columns of y", w[transpose_w ? 0 : 1], 1, kMaxRowLength);
  require_shape("w", w, transpose_w ? Shape{t.columns, t.depth} : Shape{t.depth, t.columns});
  t.transpose_w = transpose_w;

  const int32_t cores = core_groups(platform);
  t.tile_rows = clamp_to(align_up(t.rows, 16), 16, kMaxTileRows);
  const int64_t row_tiles = divide_up(t.rows, t.tile_rows);
  t.tile_columns = clamp_to(align_up(divide_up(row_tiles * t.columns, cores), 16), kMinBlockColumns,
                            kMaxBlockColumns);
  t.cube = make_cube_tiling(platform, t.tile_rows, t.tile_columns, t.depth);
  const int64_t blocks = row_tiles * divide_up(t.columns, t.tile_columns);
  return {t, static_cast<uint32_t>(clamp_to(blocks, 1, cores)), 0};
}

}  // namespace moe_ascend
