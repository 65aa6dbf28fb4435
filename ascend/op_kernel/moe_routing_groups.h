// Group-limited routing: a token's experts may come only from its best groups.
#pragma once

#include "moe_routing_scores.h"

namespace moe_ascend {

constexpr float kLargestFloat = 3.402823466e+38f;
constexpr int32_t kMinusInfinityBits = -0x800000;

// A group may have any size, so its keys need not start on a block. Gather reaches them anywhere.
class GroupFilter {
 public:
  __aicore__ inline explicit GroupFilter(const MoeRoutingTilingData& tiling)
      : tiling_(tiling), size_(tiling.experts / tiling.groups) {}

  __aicore__ inline bool is_needed() const { return tiling_.top_groups < tiling_.groups; }

  __aicore__ inline void prepare(TPipe& pipe) {
    const int32_t groups = tiling_.groups;
    pipe.InitBuffer(starts_, tiling_.step_rows * groups * kSizeOf<int32_t>);
    pipe.InitBuffer(group_of_, tiling_.experts * kSizeOf<int32_t>);
    for (int32_t i = 0; i < tiling_.step_rows * groups; ++i) {
      const int32_t first = i / groups * tiling_.pitch + i % groups * size_;
      starts_.Get<int32_t>().SetValue(i, first * kSizeOf<float>);
    }
    for (int32_t expert = 0; expert < tiling_.experts; ++expert) {
      group_of_.Get<int32_t>().SetValue(expert, expert / size_ * kSizeOf<float>);
    }
    MOE_FENCE(S_V);  // redundant: but only as CreateVecIndex happens to hold one
  }

  // Lowers the keys of the other groups to -infinity.
  __aicore__ inline void apply(const LocalTensor<float>& keys, int32_t rows,
                               const SpareTiles& spare) {
    const int32_t groups = tiling_.groups;
    const LocalTensor<float> ceilings = spare.b;
    rate_groups(keys, rows * groups, spare);
    Duplicate(ceilings.ReinterpretCast<int32_t>(), kMinusInfinityBits, rows * groups);
    MOE_FENCE(V_S);
    for (int32_t row = 0; row < rows; ++row) {
      open_best(ceilings, spare.a, {row * groups, (row + 1) * groups});
    }
    MOE_FENCE(S_V);
    for (int32_t row = 0; row < rows; ++row) {
      const int32_t first = row * tiling_.pitch;
      Gather(spare.c[first], ceilings, group_of_.Get<uint32_t>(), row * groups * kSizeOf<float>,
             tiling_.experts);
      PipeBarrier<PIPE_V>();
      Min(keys[first], keys[first], spare.c[first], tiling_.experts);
    }
    PipeBarrier<PIPE_V>();
  }

 private:
  // Leaves the groups' ratings in spare.a. Each round takes one member of every group of every row.
  __aicore__ inline void rate_groups(const LocalTensor<float>& keys, int32_t count,
                                     const SpareTiles& spare) {
    const LocalTensor<float> best = spare.a;
    const LocalTensor<float> second = spare.b;
    const LocalTensor<float> member = spare.c;
    const LocalTensor<float> loser = spare.d;
    Duplicate(best, -kLargestFloat, count);
    Duplicate(second, -kLargestFloat, count);
    for (int32_t i = 0; i < size_; ++i) {
      Gather(member, keys, starts_.Get<uint32_t>(), i * kSizeOf<float>, count);
      PipeBarrier<PIPE_V>();
      Min(loser, best, member, count);
      PipeBarrier<PIPE_V>();
      Max(best, best, member, count);
      Max(second, second, loser, count);
      PipeBarrier<PIPE_V>();
    }
    if (tiling_.group_score == GroupScore::kTop2 && size_ > 1) {
      Add(best, best, second, count);
      PipeBarrier<PIPE_V>();
    }
  }

  // Ties go to the lower group.
  __aicore__ inline void open_best(const LocalTensor<float>& ceilings,
                                   const LocalTensor<float>& ratings, const Span& groups) const {
    for (int32_t opened = 0; opened < tiling_.top_groups; ++opened) {
      int32_t best = -1;
      for (int32_t group = groups.begin; group < groups.end; ++group) {
        if (ceilings.GetValue(group) > 0.0f) continue;
        if (best < 0 || ratings.GetValue(group) > ratings.GetValue(best)) best = group;
      }
      ceilings.SetValue(best, kLargestFloat);
    }
  }

  const MoeRoutingTilingData& tiling_;
  int32_t size_;
  // Both hold byte offsets, as Gather takes them.
  TBuf<TPosition::VECCALC> starts_;
  TBuf<TPosition::VECCALC> group_of_;
};

}  // namespace moe_ascend
