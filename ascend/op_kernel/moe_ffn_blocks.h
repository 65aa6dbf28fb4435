// The memory of the FFN, and the order in which its matmuls are dealt to the cores.
#pragma once

#include "moe_ring.h"

namespace moe_ascend {

// Whether the Cube reads the matrices as they are stored, or the vector cores expand them first.
enum class Weights : uint8_t { kInPlace, kExpanded };

struct ProjectionArguments {
  GM_ADDR matrices;
  GM_ADDR scales = nullptr;  // of rows, or of groups
  GM_ADDR bias = nullptr;
  GM_ADDR scale = nullptr;
  GM_ADDR zero_points = nullptr;
  GM_ADDR order = nullptr;
};

struct FfnArguments {
  GM_ADDR x;
  GM_ADDR expert_ids;
  GM_ADDR weights;
  ProjectionArguments gate;
  ProjectionArguments up;
  ProjectionArguments down;
  GM_ADDR expert_out;
  GM_ADDR workspace;
};

struct FfnRings {
  TileRing tiles;
  PanelRing panels;
};

struct Block {
  int32_t expert;
  int32_t row;  // in the order sorted by expert
  int32_t rows;
  int32_t column;
  int32_t columns;
  bool only_reader;  // no other block needs these weights
};

// Cuts one stage's [rows, columns] result into (expert, row tile, column tile) blocks and yields
// those of this core's group. Group sizes exist only on the device, so every core works the
// schedule out for itself from the offsets.
class BlockWalk {
 public:
  __aicore__ inline BlockWalk(const FfnArguments& arguments, const MoeExpertFfnTilingData& tiling,
                              const ProjectionTiling& projection, int32_t columns)
      : tiling_(tiling),
        offsets_(global_tensor<int32_t>(arguments.workspace + tiling.offsets_at)),
        columns_(columns),
        tile_columns_(tiling.task_per_expert ? projection.block_columns
                                             : best_tile_columns(projection)),
        next_(tiling.task_per_expert ? 0 : group_index()) {}

  __aicore__ inline bool next(Block& block) {
    // What is left over from one expert carries into the next, so no core idles between them.
    while (next_ >= expert_blocks_) {
      next_ -= expert_blocks_;
      if (++expert_ >= tiling_.experts) return false;
      const bool skip = tiling_.task_per_expert && expert_ % block_count() != group_index();
      expert_blocks_ = skip ? 0 : row_tiles(expert_) * column_tiles();
    }
    // Row tiles vary fastest: cores that need the same weights run together and share them in L2.
    const int32_t tiles = row_tiles(expert_);
    const int32_t rows = rows_of(expert_);
    const int32_t tile_rows = round_up(ceil_div(rows, tiles), kFractal);
    const int32_t row = next_ % tiles * tile_rows;
    block.expert = expert_;
    block.row = offsets_.GetValue(expert_) + row;
    block.rows = lesser(tile_rows, rows - row);
    block.column = next_ / tiles * tile_columns_;
    block.columns = lesser(tile_columns_, columns_ - block.column);
    block.only_reader = tiles == 1;
    next_ += tiling_.task_per_expert ? 1 : block_count();
    return true;
  }

 private:
  __aicore__ inline int32_t column_tiles() const { return ceil_div(columns_, tile_columns_); }

  __aicore__ inline int32_t rows_of(int32_t expert) const {
    return offsets_.GetValue(expert + 1) - offsets_.GetValue(expert);
  }

  __aicore__ inline int32_t row_tiles(int32_t expert) const {
    return ceil_div(rows_of(expert), tiling_.tile_rows);
  }

  // The stage lasts as long as its busiest core. Two busy experts of 2048 columns make 16 blocks
  // of 256 for 24 cores, but 24 blocks of 176.
  __aicore__ inline int32_t best_tile_columns(const ProjectionTiling& projection) const {
    constexpr int32_t kBlockOverhead = 8;  // in columns: favours wide blocks, which reload x less
    int64_t all_row_tiles = 0;
    for (int32_t expert = 0; expert < tiling_.experts; ++expert) {
      all_row_tiles += row_tiles(expert);
    }
    const int32_t step = projection.order == Order::kFractal ? kStripColumns : kFractal;
    int32_t best = projection.block_columns;
    int64_t best_cost = -1;
    for (int32_t width = best; width >= kMinBlockColumns; width -= step) {
      const int64_t blocks = all_row_tiles * ceil_div(columns_, width);
      const int64_t rounds = (blocks + block_count() - 1) / block_count();
      const int64_t cost = rounds * (lesser(width, columns_) + kBlockOverhead);
      if (best_cost < 0 || cost < best_cost) {
        best = width;
        best_cost = cost;
      }
    }
    return best;
  }

  const MoeExpertFfnTilingData& tiling_;
  GlobalTensor<int32_t> offsets_;
  int32_t columns_;
  int32_t tile_columns_;
  int32_t next_;  // counted from the current expert's first block
  int32_t expert_ = -1;
  int32_t expert_blocks_ = 0;
};

struct FfnProjection {
  const ProjectionArguments& arguments;
  const ProjectionTiling& tiling;
  int32_t inputs;
  int32_t slot_column;  // where its sums start in a row of the ring
};

enum class Stage : uint8_t { kGateAndUp, kDown };

class FfnStage {
 public:
  __aicore__ inline FfnStage(const FfnArguments& arguments, const MoeExpertFfnTilingData& tiling,
                             Stage stage)
      : arguments_(arguments), tiling_(tiling), is_down_(stage == Stage::kDown) {}

  __aicore__ inline const FfnArguments& arguments() const { return arguments_; }
  __aicore__ inline const MoeExpertFfnTilingData& tiling() const { return tiling_; }
  __aicore__ inline const TCubeTiling& cube_tiling() const {
    return is_down_ ? tiling_.second_cube : tiling_.first_cube;
  }

  __aicore__ inline int32_t projections() const { return !is_down_ && tiling_.gated ? 2 : 1; }

  __aicore__ inline FfnProjection projection(int32_t index) const {
    if (is_down_) return {arguments_.down, tiling_.down, inputs(), 0};
    if (index + 1 < projections()) return {arguments_.gate, tiling_.gate, inputs(), 0};
    return {arguments_.up, tiling_.up, inputs(), kMaxBlockColumns};
  }

  __aicore__ inline Order order() const { return projection(0).tiling.order; }
  __aicore__ inline bool reorders_inputs() const {
    return projection(0).tiling.has_order || projection(projections() - 1).tiling.has_order;
  }

  // The length and the place of the rows that the stage is given.
  __aicore__ inline int32_t inputs() const { return is_down_ ? tiling_.width : tiling_.hidden; }
  __aicore__ inline uint64_t inputs_at() const {
    return is_down_ ? tiling_.activations_at : tiling_.sorted_x_at;
  }

  template <typename T>
  __aicore__ inline GlobalTensor<T> in_workspace(uint64_t offset) const {
    return global_tensor<T>(arguments_.workspace + offset);
  }

  template <typename T>
  __aicore__ inline GlobalTensor<T> rows_for(const FfnProjection& projection, int32_t row) const {
    return in_workspace<T>(projection.tiling.inputs_at)[row_start(row, inputs())];
  }

  // These two need the tokens grouped.
  __aicore__ inline int32_t rows() const {
    return in_workspace<int32_t>(tiling_.offsets_at).GetValue(tiling_.experts);
  }
  __aicore__ inline BlockWalk walk() const {
    return BlockWalk(arguments_, tiling_, projection(0).tiling,
                     is_down_ ? tiling_.hidden : tiling_.width);
  }

 private:
  const FfnArguments& arguments_;
  const MoeExpertFfnTilingData& tiling_;
  bool is_down_;
};

}  // namespace moe_ascend
