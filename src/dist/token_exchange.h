// Expert parallelism's all-to-all: tokens travel to their experts' ranks, and results come back.
#pragma once

#include <vector>

#include "dist/collective.h"
#include "spmd/layout.h"

namespace moemesh::dist {

/// Rows for the experts of one rank, on the host.
struct ExpertBatch {
  Tensor x;        ///< [N, H]
  Tensor ids;      ///< int32 [N, K], counted from the rank's first expert; -1 for others' slots.
  Tensor weights;  ///< float32 [N, K], or none.
};

/// `ids` counted from the first of `experts`, and -1 for all others. `ids` is int64 and contiguous.
Tensor local_ids(const Tensor& ids, spmd::Range experts);

class TokenExchange {
 public:
  /// What one row of the results stands for.
  enum class Unit : uint8_t {
    Token,  // all the slots that a token has on one rank
    Slot,
  };

  /// `experts` has the range that each member of `group` holds.
  TokenExchange(Purpose purpose, std::vector<int> group, std::vector<spmd::Range> experts,
                Unit unit);

  /// Sends each token once to every rank that has one of its experts, and returns what came here:
  /// a row for each unit. `ids` is int64 and contiguous, and has been checked.
  ExpertBatch dispatch(const Tensor& x, const Tensor& ids, const Tensor& weights);

  /// Sends more of the dispatched tokens' values after them, and returns a row for each unit.
  /// `values` is [T, H], or [T, K, H] if the units are slots.
  Tensor dispatch_more(const Tensor& values);

  /// Sends the batch's results [N, H] home. They are float32, and `y` [T, H] gets their sums: by
  /// rank for tokens, and in slot order, as on one rank, for slots.
  void combine(const Tensor& results, const Tensor& y);

  /// Sends the slots' results home, into `slots` [T, K, H] of the same dtype.
  void collect(const Tensor& results, const Tensor& slots);

 private:
  /// For each member, the tokens to send it.
  std::vector<Shape> plan_destinations(const Tensor& ids);
  ExpertBatch split_into_slots(const ExpertBatch& tokens, const Shape& counts);
  /// One row for each entry of homes_.
  Tensor return_results(const Tensor& results);

  Purpose purpose_;
  std::vector<int> group_;
  std::vector<spmd::Range> experts_;
  Unit unit_;
  int64_t slots_per_token_ = 0;
  Shape units_out_;  // for each member
  Shape units_in_;
  Shape homes_;  // the token or slot of each unit sent, member after member
};

}  // namespace moemesh::dist
