#include "program/values.h"

#include "core/views.h"

namespace moemesh::program {

Value value_of(const Tensor& tensor, const std::function<Address<>(const Tensor&)>& address_of) {
  if (!tensor.defined()) return {};
  Value value{.shape = tensor.shape(), .storage = tensor.storage()};
  if (tensor.is_list()) {
    for (const Tensor& part : tensor.parts()) value.parts.push_back(value_of(part, address_of));
    return value;
  }
  const Address<> address = address_of(tensor);
  value.buffer = address.slot->buffer;
  value.offset = address.offset;
  value.strides = tensor.byte_strides();
  if (!tensor.storage().scale_dtype) return value;
  for (const Side side : kSides) value.sides.push_back(value_of(tensor.side(side), address_of));
  return value;
}

Tensor tensor_of(const Value& value, const std::function<Tensor(const Value&)>& view_of) {
  if (!value.defined()) return {};
  if (value.buffer == kNone) {
    std::vector<Tensor> parts;
    for (const Value& part : value.parts) parts.push_back(tensor_of(part, view_of));
    return Tensor::from_list(std::move(parts));
  }
  Tensor view = view_of(value);
  if (value.sides.empty()) return view;
  Tensor::Sides sides;
  for (size_t side = 0; side < sides.size(); ++side) {
    sides.at(side) = tensor_of(value.sides[side], view_of);
  }
  return view.with_sides(std::move(sides), value.storage.scale_block);
}

std::pair<int64_t, int64_t> span_of(const Value& view) {
  const auto [begin, end] = spanned_bytes(strided_view(view, nullptr, {}));
  return {view.offset + begin, view.offset + end};
}

}  // namespace moemesh::program
