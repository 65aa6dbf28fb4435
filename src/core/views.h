// Questions about the memory that tensors view, and views that Tensor has no method for.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "moemesh/tensor.h"

namespace moemesh {

/// Where the bytes of a strided view begin and end, counted from its first value.
std::pair<int64_t, int64_t> spanned_bytes(const Tensor& tensor);

/// Whether the span of a strided view meets that of any other, its sides or its parts.
bool overlaps(const Tensor& view, std::span<const Tensor* const> others);
inline bool overlaps(const Tensor& view, const Tensor& other) {
  return overlaps(view, std::array{&other});
}

/// Whether two places in a strided view may share a byte.
bool overlaps_itself(const Tensor& view);

/// Where items lie when they are counted in row-major order.
struct ItemOrder {
  /// Of the first `dims` dims of a strided view. Dims that follow on in memory become one.
  ItemOrder(const Tensor& view, int dims);
  ItemOrder() = default;

  [[nodiscard]] int64_t offset_of(int64_t index) const {
    int64_t offset = 0;
    for (size_t dim = sizes.size() - 1; dim > 0; --dim) {
      offset += index % sizes[dim] * strides[dim];
      index /= sizes[dim];
    }
    return offset + index * strides[0];
  }

  Dims sizes{1};
  Dims strides{0};
};

/// A view whose dim i is dim order[i] of `tensor`.
Tensor permuted(Tensor tensor, const Dims& order);

/// These count through all the dims before the last two.
int64_t matrix_count(const Tensor& stack);
Tensor matrix_at(Tensor stack, int64_t index);

/// Calls visit(tensor) for each side that a strided view has.
template <class Visit>
void for_each_side(const Tensor& view, Visit visit) {
  if (!view.storage().scale_dtype) return;
  for (const Side side : kSides) {
    if (view.side(side).defined()) visit(view.side(side));
  }
}

/// Tensor::empty without the memory.
Tensor outline_of(const Dims& shape, const Storage& storage, Device device);

/// Between weights of one shape whose storages differ at most in their layout.
void copy_sides(const Tensor& source, const Tensor& target);

/// Calls visit(tensor) for each strided view that `tensor` is made of: its parts, or itself and
/// then its sides.
template <class Visit>
void for_each_leaf(const Tensor& tensor, const Visit& visit) {
  if (tensor.is_list()) {
    for (const Tensor& part : tensor.parts()) for_each_leaf(part, visit);
  } else if (tensor.defined()) {
    visit(tensor);
    for_each_side(tensor, visit);
  }
}

/// The codes of a strided view alone, which can be cut where their scales cannot.
Tensor without_scales(const Tensor& view);

/// A list's parts as one array; anything else as it is.
inline Tensor joined(const Tensor& tensor) { return tensor.is_list() ? tensor.clone() : tensor; }

}  // namespace moemesh
