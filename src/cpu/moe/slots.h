#pragma once

#include <cstdint>
#include <span>

#include "cpu/gemm/float_rows.h"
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

  std::span<int64_t> slot_at;   ///< for each place in the order
  std::span<int64_t> place_of;  ///< for each slot; -1 if it is skipped
  Batches batches;              ///< ranges of places
};

}  // namespace moemesh::cpu
