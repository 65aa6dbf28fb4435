#pragma once

#include "cpu/runtime/team.h"
#include "moemesh/tensor.h"

// What the general ops share. They work on cache-sized pieces, as aligned row-major float32, so
// that strides, dtypes and threads are dealt with once.
namespace moemesh::cpu {

/// A range of one dim, or everything.
struct Piece {
  int dim = -1;
  int64_t begin = 0;
  int64_t end = 1;

  [[nodiscard]] Tensor of(const Tensor& tensor) const {
    return dim < 0 ? tensor : tensor.slice(dim, begin, end);
  }
};

/// The first of the pieces that `shape` is cut into, along one of its first `free_dims` dims.
Piece first_piece(const Dims& shape, int free_dims);

/// Runs body(piece, a frame for it) for all those pieces, in parallel.
template <class Body>
void for_each_piece(Team& team, const Dims& shape, int free_dims, const Body& body) {
  const Piece first = first_piece(shape, free_dims);
  const int64_t size = first.dim < 0 ? 1 : shape[first.dim];
  team.for_each((size + first.end - 1) / first.end, [&](int64_t index, Team& alone) {
    Scratch::Frame frame(alone.scratch());
    body(Piece{first.dim, index * first.end, std::min((index + 1) * first.end, size)}, frame);
  });
}

template <class Body>
void for_each_piece(const Dims& shape, int free_dims, const Body& body) {
  Team team;
  for_each_piece(team, shape, free_dims, body);
}

bool holds_dense_floats(const Tensor& tensor);

/// The values as aligned row-major float32; a view if they are that already.
Tensor as_floats(Scratch::Frame& frame, const Tensor& tensor);

/// Lets `fill` write row-major float32 values, which end up in `out`.
template <class Fill>
void write_floats(Scratch::Frame& frame, const Tensor& out, const Fill& fill) {
  if (holds_dense_floats(out)) return fill(out.data<float>());
  const Tensor floats = frame.tensor(out.shape(), DType::Float32);
  fill(floats.data<float>());
  out.copy_from(floats);
}

/// A view whose dim i is dim order[i] of `tensor`.
Tensor permuted(Tensor tensor, const Dims& order);

}  // namespace moemesh::cpu
