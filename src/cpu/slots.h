#pragma once

#include <cstdint>
#include <vector>

#include "cpu/tasks.h"
#include "moemesh/tensor.h"

namespace moemesh::cpu {

/// Reads a [T, K] array of int32 or int64 expert ids, and checks each.
class ExpertIds {
 public:
  ExpertIds(const Tensor& ids, int64_t experts);

  [[nodiscard]] int64_t experts() const { return experts_; }
  [[nodiscard]] int64_t top_k() const { return top_k_; }
  /// An expert, or -1 for a slot to skip. Anything else throws.
  [[nodiscard]] int64_t at(int64_t token, int64_t slot) const;

  /// For an op that is not told how many experts there are.
  static constexpr int64_t kAnyCount = INT64_MAX;

 private:
  Tensor ids_;
  const std::byte* data_;
  int64_t experts_;
  int64_t top_k_;
  int64_t token_stride_;
  int64_t slot_stride_;
};

/// The slots of some tokens, in the order of their experts. Slot s is choice s % K of the
/// range's token s / K.
struct SortedSlots {
  SortedSlots(const ExpertIds& ids, Range tokens, int threads);

  std::vector<int64_t> slot_at;   ///< for each place in the order
  std::vector<int64_t> place_of;  ///< for each slot; -1 if it is skipped
  std::vector<Batch> batches;     ///< ranges of places
};

}  // namespace moemesh::cpu
