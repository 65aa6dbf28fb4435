#pragma once

#include <functional>
#include <vector>

#include "moemesh/tensor.h"

// What the general ops share. They work on cache-sized pieces, as aligned row-major float32, so
// that strides, dtypes and threads are dealt with once.
namespace moemesh::cpu {

/// A range of one dim, or everything.
struct Piece {
  int dim = -1;
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] Tensor of(const Tensor& tensor) const {
    return dim < 0 ? tensor : tensor.slice(dim, begin, end);
  }
};

/// Cuts `shape` along one of its first `free_dims` dims, and runs the pieces in parallel.
void for_each_piece(const Shape& shape, int free_dims,
                    const std::function<void(const Piece&)>& body);

/// The values as aligned row-major float32; a view if they are that already.
Tensor as_floats(const Tensor& tensor);

/// Lets `fill` write row-major float32 values, which end up in `out`.
void write_floats(const Tensor& out, const std::function<void(float*)>& fill);

/// A view whose dim i is dim order[i] of `tensor`.
Tensor permuted(Tensor tensor, const std::vector<int64_t>& order);

}  // namespace moemesh::cpu
