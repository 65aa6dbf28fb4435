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
  /// Adds a stage that checks them all, so that a call with a wrong one writes no result.
  ExpertIds(Plan& plan, const Tensor& ids, int64_t experts);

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
class SortedSlots {
 public:
  static constexpr int64_t kBytesPerSlot = 16;

  /// Adds the stages that sort them. The plan must keep this.
  SortedSlots(Plan& plan, const ExpertIds& ids, Range range);

  [[nodiscard]] std::span<const int64_t> of(Range places) const {
    return {slot_at.get() + places.begin, slot_at.get() + places.end};
  }
  [[nodiscard]] Range places_of(int64_t expert) const {
    return {first_place_[expert], first_place_[expert + 1]};
  }

  const Range tokens;
  const Address<int64_t> slot_at;   ///< for each place in the order
  const Address<int64_t> place_of;  ///< for each slot; -1 if it is skipped
  RoutedBatches batches;            ///< ranges of places

 private:
  void count(int64_t chunk) const;
  void add_up();
  void place(int64_t chunk) const;

  ExpertIds ids_;
  Chunks chunks_;
  Address<int64_t> next_place_;  // for each chunk and expert
  Address<int64_t> first_place_;
};

/// Sums a token's slots in their order, so that the fused op and the pair of ops give the same
/// bits. `output_of(slot)` is those columns, padded, or null to skip the slot. No weights means 1.
template <class OutputOf>
void combine_token(Scratch& scratch, int64_t token, Range cols, int64_t top_k,
                   const FloatRows& weights, OutputOf output_of, const FloatRows& y) {
  const int64_t count = padded(cols.size());
  Scratch::Frame frame(scratch);
  auto* sums = frame.take<float>(count);
  std::fill_n(sums, count, 0.0F);
  for (int64_t slot = 0; slot < top_k; ++slot) {
    if (const float* output = output_of(slot)) {
      row_kernels().add_scaled(output, weights.present() ? weights.at(token, slot) : 1, count,
                               sums);
    }
  }
  y.write(token, cols.begin, cols.size(), sums);
}

}  // namespace moemesh::cpu
