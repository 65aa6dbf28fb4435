// Between a program's values and tensors.
#pragma once

#include <functional>

#include "core/indirect.h"
#include "program/program.h"

namespace moemesh::program {

/// `address_of` gives the place of each strided view that `tensor` is made of.
Value value_of(const Tensor& tensor,
               const std::function<Address<>(const Tensor& leaf)>& address_of);

/// `view_of` gives the tensor of each view of one buffer, without its sides.
Tensor tensor_of(const Value& value, const std::function<Tensor(const Value& view)>& view_of);

/// A view of one buffer whose first value is at `data`, without its sides.
inline Tensor strided_view(const Value& view, const std::byte* data, Device device,
                           std::shared_ptr<const void> owner = {}) {
  return Tensor::view(data, view.shape, view.storage.dtype, view.strides, std::move(owner), device,
                      view.storage.layout);
}

/// Where its bytes begin and end in its buffer. They are the same if it is empty.
std::pair<int64_t, int64_t> span_of(const Value& view);

}  // namespace moemesh::program
