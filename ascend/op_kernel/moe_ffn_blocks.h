// The memory of the FFN, and the order in which its matmuls are dealt to the cores.
#pragma once

#include "moe_common.h"

namespace moe_ascend {

struct ProjectionArguments {
  GM_ADDR matrices;
  GM_ADDR row_scales;
  GM_ADDR bias;
  GM_ADDR scale;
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
                              int32_t columns)
      : tiling_(tiling),
        offsets_(global_tensor<int32_t>(arguments.workspace + tiling.offsets_at)),
        columns_(columns),
        tile_columns_(tiling.task_per_expert ? kMaxBlockColumns : best_tile_columns()),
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
  __aicore__ inline int32_t best_tile_columns() const {
    constexpr int32_t kBlockOverhead = 8;  // in columns: favours wide blocks, which reload x less
    int64_t all_row_tiles = 0;
    for (int32_t expert = 0; expert < tiling_.experts; ++expert) {
      all_row_tiles += row_tiles(expert);
    }
    int32_t best = kMaxBlockColumns;
    int64_t best_cost = -1;
    for (int32_t width = kMaxBlockColumns; width >= kMinBlockColumns; width -= kFractal) {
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

}  // namespace moe_ascend
