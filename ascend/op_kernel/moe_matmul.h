// y = x times w, for the projections around latent experts. The Cube writes y itself.
#pragma once

#include "moe_cube.h"

namespace moe_ascend {

template <typename T>
__aicore__ inline void run_matmul(GM_ADDR x, GM_ADDR w, GM_ADDR y,
                                  const MoeMatmulTilingData& tiling) {
  keep_infinities();
  TPipe pipe;
  Multiplier<T, true> multiplier(tiling.cube, pipe);
  const int32_t depth = tiling.depth;
  const int32_t row_tiles = ceil_div(tiling.rows, tiling.tile_rows);
  const int32_t blocks = row_tiles * ceil_div(tiling.columns, tiling.tile_columns);
  for (int32_t block = core_index(); block < blocks; block += block_count()) {
    const int32_t row = block % row_tiles * tiling.tile_rows;
    const int32_t column = block / row_tiles * tiling.tile_columns;
    const Matrix<T> weights{global_tensor<T>(w)[row_start(column, tiling.transpose_w ? depth : 1)],
                            tiling.transpose_w ? depth : tiling.columns};
    multiplier.multiply(
        {global_tensor<float>(y)[row_start(row, tiling.columns) + column], tiling.columns},
        {global_tensor<T>(x)[row_start(row, depth)], depth}, weights,
        {lesser(tiling.tile_rows, tiling.rows - row),
         lesser(tiling.tile_columns, tiling.columns - column), depth},
        tiling.transpose_w);
  }
  multiplier.finish();
}

}  // namespace moe_ascend
