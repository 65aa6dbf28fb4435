// How weights are cut among slices. A slice's portion is any positive number.
#pragma once

#include <span>
#include <vector>

#include "spmd/layout.h"

namespace moemesh::lead {

/// The most bytes of weights that travel at once.
inline constexpr int64_t kLoadingBytes = 4 << 20;

/// From here on, a sum over more than two ranks takes two rounds of small messages.
inline constexpr int64_t kLeastScatteredValues = 64 << 10;

/// A part of a tensor that one slice holds. A slice may have several.
struct Share {
  int slice;
  spmd::Box box;

  bool operator==(const Share&) const = default;
};

/// One range for each slice, which may be empty.
std::vector<spmd::Range> cut_range(int64_t size, int64_t granule, std::span<const double> portions);

/// Those ranges of one dim, which repeat every `period` indices.
std::vector<Share> cut_dim(const Dims& shape, int dim, std::span<const spmd::Range> ranges,
                           int64_t period);

/// The heads that feed an output matrix.
struct Heads {
  int64_t count = 1;
  int64_t group = 1;   ///< So many in a row share their keys.
  int64_t period = 1;  ///< Or the keys repeat after so many. Otherwise it is `count`.
};

/// Whole heads, and whole groups if there are enough of them, in whole blocks of the matrix.
std::vector<Share> cut_by_head(const Tensor& matrix, Heads heads, std::span<const double> portions);

/// Of a stack whose dim `width` is the experts' width. Each slice gets a part of every expert, or
/// else `whole_experts`. Where the blocks do not divide evenly, a slice has one more block of some
/// experts than of the others.
std::vector<Share> cut_experts(const Dims& shape, int width, int64_t granule, bool whole_experts,
                               std::span<const double> portions);

/// Where the width of this down projection can be cut, and with it that of its gate and up.
int64_t width_granule(const Tensor& down);

}  // namespace moemesh::lead
