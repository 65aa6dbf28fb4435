// Quantised weights for many tokens: the vector cores expand each block's weights into a panel,
// which the Cube multiplies as it does float16 weights.
#pragma once

#include "moe_ffn_vector.h"
#include "moe_quant_expand.h"

namespace moe_ascend {

class PanelWriter {
 public:
  __aicore__ inline PanelWriter(const FfnStage& stage, TPipe& pipe)
      : stage_(stage), expander_(stage.tiling(), pipe) {
    pipe.InitBuffer(weights_out_, kDoubleBuffer,
                    stage.tiling().expand_rows * kExpandColumns * kSizeOf<half>);
  }

  // The panels run one block ahead of the sums, so that the Cube has work while those are taken.
  template <typename Taker>
  __aicore__ inline void run(Taker& taker, FfnRings& rings) {
    BlockWalk walk = stage_.walk();
    Block behind{};
    for (Block block{}; walk.next(block); behind = block) {
      for (int32_t i = 0; i < stage_.projections(); ++i) {
        write(rings.panels.acquire<half>(), stage_.projection(i), block);
        rings.panels.publish();
      }
      if (behind.rows > 0) take_block(taker, rings.tiles, behind);
    }
    if (behind.rows > 0) take_block(taker, rings.tiles, behind);
  }

 private:
  __aicore__ inline void write(const GlobalTensor<half>& panel, const FfnProjection& projection,
                               const Block& block) {
    const Span own = own_columns(block);
    for (int32_t output = own.begin; output < own.end; output += stage_.tiling().expand_rows) {
      for (int32_t input = 0; input < projection.inputs; input += kExpandColumns) {
        const WeightTile tile = expander_.tile_at(projection, output, own.end, input);
        LocalTensor<half> weights = weights_out_.AllocTensor<half>();
        expander_.expand(weights, projection, block, tile);
        weights_out_.EnQue(weights);
        weights = weights_out_.DeQue<half>();
        store_rows(panel[row_start(output, projection.inputs) + input], projection.inputs, weights,
                   tile.rows);
        weights_out_.FreeTensor(weights);
      }
    }
  }

  const FfnStage& stage_;
  WeightExpander expander_;
  TQue<TPosition::VECOUT, 1> weights_out_;
};

}  // namespace moe_ascend
