#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "cpu/gemm/float_rows.h"
#include "cpu/gemm/selection.h"
#include "cpu/gemm/tasks.h"
#include "moemesh/tensor.h"

namespace moemesh::cpu {

/// Reads a [T, K] array of int32 or int64 expert ids.
class ExpertIds {
 public:
  /// Checks them all, so that a call with a wrong one writes no result.
  ExpertIds(Team& team, const Tensor& ids, int64_t experts);

  [[nodiscard]] int64_t experts() const { return experts_; }
  [[nodiscard]] int64_t top_k() const { return ids_.cols(); }
  /// An expert, or -1 for a slot to skip. An id that has since become anything else throws.
  [[nodiscard]] int64_t at(int64_t token, int64_t slot) const;

  /// For an op that is not told how many experts there are.
  static constexpr int64_t kAnyCount = INT64_MAX;

 private:
  StridedRows ids_;
  int64_t experts_;
};

/// The slots of some tokens, in the order of their experts. Slot s is choice s % K of the
/// range's token s / K.
struct SortedSlots {
  static constexpr int64_t kBytesPerSlot = 16;

  SortedSlots(Team& team, Scratch::Frame& frame, const ExpertIds& ids, Range tokens);

  [[nodiscard]] std::span<const int64_t> of(Range places) const {
    return slot_at.subspan(places.begin, places.size());
  }

  std::span<int64_t> slot_at;   ///< for each place in the order
  std::span<int64_t> place_of;  ///< for each slot; -1 if it is skipped
  Batches batches;              ///< ranges of places
};

/// Runs body(a team, expert, its slots) for every expert, also one that has none. An expert whose
/// slots times `weights` are little work is one thread's task; the others get the whole team.
template <class Body>
void for_each_expert(Team& team, const ExpertIds& ids, int64_t tokens, int64_t weights,
                     const Body& body) {
  constexpr int64_t kMostProductsInTask = 64 << 20;
  Scratch::Frame frame(team.scratch());
  const SortedSlots slots(team, frame, ids, {0, tokens});
  const auto places = frame.span<Range>(ids.experts());
  std::ranges::fill(places, Range{});
  for (const auto& [expert, batch] : slots.batches.list) {
    places[expert] = {batch.begin - places[expert].size(), batch.end};
  }
  const auto is_task = [&](int64_t expert) {
    return std::max<int64_t>(places[expert].size(), kDepthUnit) * weights <= kMostProductsInTask;
  };
  team.for_each(ids.experts(), [&](int64_t expert, Team& alone) {
    if (is_task(expert)) body(alone, expert, slots.of(places[expert]));
  });
  for (int64_t expert = 0; expert < ids.experts(); ++expert) {
    if (!is_task(expert)) body(team, expert, slots.of(places[expert]));
  }
}

/// Sums a token's slots in their order, so that the fused op and the pair of ops give the same
/// bits. `output_of(slot)` is a padded row, or null to skip the slot. No weights means 1.
template <class OutputOf>
void combine_token(Team& team, int64_t token, int64_t top_k, const FloatRows& weights,
                   OutputOf output_of, const FloatRows& y) {
  const int64_t count = padded(y.cols());
  Scratch::Frame frame(team.scratch());
  auto* sums = frame.take<float>(count);
  std::fill_n(sums, count, 0.0F);
  for (int64_t slot = 0; slot < top_k; ++slot) {
    if (const float* output = output_of(slot)) {
      row_kernels().add_scaled(output, weights.present() ? weights.at(token, slot) : 1, count,
                               sums);
    }
  }
  y.write(token, 0, y.cols(), sums);
}

}  // namespace moemesh::cpu
