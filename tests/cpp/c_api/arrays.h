#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>

#include "moemesh/c_api.h"
#include "moemesh/tensor.h"

namespace moemesh::test {

/// A tensor as C sees it.
struct CArray : moemesh_array {
  CArray(const Tensor& tensor)
      : moemesh_array{
            tensor.bytes(), static_cast<moemesh_dtype>(tensor.dtype()), tensor.ndim(), {}, {}} {
    std::ranges::copy(tensor.shape(), shape);
    std::ranges::copy(tensor.byte_strides(), strides);
  }
  operator const moemesh_array*() const { return this; }
};

/// Owns what make(&handle) gives.
template <class Handle, void (*Free)(Handle*)>
class Owned {
 public:
  template <class Make>
  explicit Owned(Make make) {
    EXPECT_EQ(make(&handle_), MOEMESH_OK) << moemesh_last_error();
  }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { Free(handle_); }
  operator Handle*() const { return handle_; }

 private:
  Handle* handle_ = nullptr;
};

using CWeights = Owned<moemesh_weights, moemesh_weights_free>;
using CContext = Owned<moemesh_context, moemesh_context_free>;

inline CWeights borrowed(const Tensor& weight) {
  return CWeights([&](moemesh_weights** made) {
    if (!weight.scales().defined()) return moemesh_weights_borrow(CArray(weight), nullptr, made);
    const auto [rows, cols] = weight.scale_block();
    std::array<std::optional<CArray>, kSides.size()> sides;
    const auto side = [&](Side which) -> const moemesh_array* {
      if (!weight.side(which).defined()) return nullptr;
      return sides.at(static_cast<size_t>(which)).emplace(weight.side(which));
    };
    const moemesh_borrow_options options{
        sizeof options,         side(Side::Scales),      rows, cols, side(Side::ZeroPoints),
        side(Side::RowFactors), side(Side::ColumnGroups)};
    return moemesh_weights_borrow(CArray(weight), &options, made);
  });
}

inline CContext context_of(const moemesh_context_options& options) {
  return CContext([&](moemesh_context** made) { return moemesh_context_create(&options, made); });
}

}  // namespace moemesh::test
