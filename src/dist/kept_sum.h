// A Partial value keeps the sum that an op has made of it, so that its terms are added once.
#pragma once

#include <string_view>

#include "dist/state.h"

namespace moemesh::dist {

struct KeptSum {
  Tensor value;    ///< A DistTensor whose memory no caller sees.
  uint64_t terms;  ///< The fingerprint of this rank's term, when it was added.
};

/// The placements in which ops see a DistTensor: those of its kept sum, or its own.
const Placements& placements_in_use(const Tensor& tensor);

/// `tensor` in those placements. A caller may have written into a term since the sum was made, so
/// the ranks meet, and add the terms again if any has changed.
Tensor in_use(std::string_view op, std::string_view argument, const Tensor& tensor);

/// Keeps `piece`, which is this rank's of `tensor` in `placements`, if that takes the reduction of
/// its terms any further.
void keep_sum(const Tensor& tensor, const Placements& placements, const Tensor& piece);

}  // namespace moemesh::dist
