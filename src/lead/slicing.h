// From one program to a program for each rank.
#pragma once

#include "lead/parts.h"

namespace moemesh::lead {

/// What one run costs.
struct Summary {
  int64_t reductions = 0;
  int64_t gathers = 0;
  int64_t unshared_ops = 0;  ///< That the first slice runs for all, on memory that is not spread.
  int64_t bytes_sent = 0;    ///< By rank 0.
  double weight_bytes = 0;   ///< That one token meets, if all experts are equally likely.
  std::vector<double> weight_bytes_of_slices;
};

struct Slicing {
  std::vector<RankPart> ranks;
  Summary summary;
};

/// Places whatever spread memory among the `leaves` is new.
Slicing slice_program(const program::Program& whole, std::span<const Tensor* const> leaves,
                      std::span<const program::Alias> aliases, const Job& job);

}  // namespace moemesh::lead
