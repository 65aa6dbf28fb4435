#include "dist/pieces.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "core/formats.h"

namespace moemesh::dist {
namespace {

template <class Value>
void add_values(std::byte* __restrict sum, const std::byte* __restrict term, int64_t count) {
  // The caller's data need not be aligned.
  for (int64_t index = 0; index < count; ++index, sum += sizeof(Value), term += sizeof(Value)) {
    Value left;
    Value right;
    std::memcpy(&left, sum, sizeof left);
    std::memcpy(&right, term, sizeof right);
    left += right;
    std::memcpy(sum, &left, sizeof left);
  }
}

}  // namespace

Tensor view_box(const Tensor& piece, const spmd::Box& held, const spmd::Box& wanted) {
  Tensor view = piece;
  for (size_t dim = 0; dim < held.size(); ++dim) {
    if (wanted[dim] == held[dim]) continue;
    const int64_t begin = wanted[dim].size() == 0 ? 0 : wanted[dim].begin - held[dim].begin;
    view = view.slice(static_cast<int>(dim), begin, begin + wanted[dim].size());
  }
  return view;
}

Tensor stand_in(const Tensor& model, DType dtype) {
  // At least a matrix, so that pack takes it as it takes the pieces.
  const Shape nothing(std::max(model.ndim(), 2), 0);
  if (is_quantized(dtype) || model.storage().is_packed()) {
    return Tensor::empty(nothing, model.storage());
  }
  return Tensor::view(nullptr, nothing, dtype, {}, {}, model.device());
}

Tensor contiguous_on_host(const Tensor& piece) {
  Tensor host = piece.to(Device{}).contiguous();
  if (!host.scales().defined()) return host;
  Tensor::Sides sides;
  std::ranges::transform(kSides, sides.begin(), [&](Side side) {
    return host.side(side).defined() ? host.side(side).contiguous() : Tensor();
  });
  return host.with_sides(std::move(sides), host.scale_block());
}

void add_into(const Tensor& sum, const Tensor& term) {
  switch (sum.dtype()) {
    case DType::Float32:
      return add_values<float>(sum.bytes(), term.bytes(), sum.numel());
    case DType::Float64:
      return add_values<double>(sum.bytes(), term.bytes(), sum.numel());
    case DType::Int32:
      return add_values<uint32_t>(sum.bytes(), term.bytes(), sum.numel());
    case DType::Int64:
      return add_values<uint64_t>(sum.bytes(), term.bytes(), sum.numel());
    case DType::Int8:
    case DType::UInt8:
      return add_values<uint8_t>(sum.bytes(), term.bytes(), sum.numel());
    default:
      fail("cannot add terms of {}", dtype_name(sum.dtype()));
  }
}

}  // namespace moemesh::dist
