#include "core/views.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/check.h"

namespace moemesh {
namespace {

using Addresses = std::pair<intptr_t, intptr_t>;

Addresses addresses_of(const Tensor& view) {
  const auto first = reinterpret_cast<intptr_t>(view.bytes());
  const auto [low, high] = spanned_bytes(view);
  return {first + low, first + high};
}

bool is_empty(const Tensor& tensor) {
  return !tensor.defined() || std::ranges::count(tensor.shape(), 0) != 0;
}

bool meets(const Addresses& span, const Tensor& other) {
  if (is_empty(other)) return false;
  if (other.is_list()) {
    return std::ranges::any_of(other.parts(), [&](const auto& part) { return meets(span, part); });
  }
  const auto [begin, end] = addresses_of(other);
  bool met = begin < span.second && span.first < end;
  for_each_side(other, [&](const Tensor& side) { met = met || meets(span, side); });
  return met;
}

}  // namespace

std::pair<int64_t, int64_t> spanned_bytes(const Tensor& tensor) {
  const Dims& shape = tensor.shape();
  if (is_empty(tensor)) return {};
  int64_t low = 0;
  int64_t high = tensor.storage().cell_bytes();
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const int64_t stride = tensor.byte_strides()[dim];
    (stride < 0 ? low : high) += (tensor.storage().cells_along(shape, dim) - 1) * stride;
  }
  return {low, high};
}

bool overlaps(const Tensor& view, std::span<const Tensor* const> others) {
  if (is_empty(view)) return false;
  const Addresses span = addresses_of(view);
  return std::ranges::any_of(others, [&](const Tensor* other) {
    return other->defined() && other->device() == view.device() && meets(span, *other);
  });
}

// Each dim must step past all that the dims with shorter strides span.
bool overlaps_itself(const Tensor& view) {
  if (is_empty(view)) return false;
  const Dims sizes = view.storage().cells(view.shape());
  const auto step = [&](size_t dim) { return std::abs(view.byte_strides()[dim]); };
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    int64_t inner_span = view.storage().cell_bytes();
    for (size_t other = 0; other < sizes.size(); ++other) {
      if (other != dim && step(other) <= step(dim)) inner_span += (sizes[other] - 1) * step(other);
    }
    if (sizes[dim] > 1 && step(dim) < inner_span) return true;
  }
  return false;
}

ItemOrder::ItemOrder(const Tensor& view, int dims) {
  for (int dim = 0; dim < dims; ++dim) {
    const int64_t size = view.size(dim);
    const int64_t stride = view.stride(dim);
    if (size <= 1) continue;
    if (sizes.back() == 1 || strides.back() == size * stride) {
      sizes.back() *= size;
      strides.back() = stride;
    } else {
      sizes.push_back(size);
      strides.push_back(stride);
    }
  }
}

Tensor permuted(Tensor tensor, const Dims& order) {
  const int ndim = tensor.ndim();
  Dims held = order;
  std::iota(held.begin(), held.end(), 0);
  for (int dim = 0; dim < ndim; ++dim) {
    auto* const place = std::find(held.begin(), held.end(), (order[dim] + ndim) % ndim);
    tensor = tensor.swap_dims(dim, static_cast<int>(place - held.begin()));
    std::swap(held[dim], *place);
  }
  return tensor;
}

int64_t matrix_count(const Tensor& stack) {
  return checked_numel({stack.shape().begin(), stack.shape().end() - 2});
}

Tensor matrix_at(Tensor stack, int64_t index) {
  while (stack.ndim() > 2) {
    const int64_t matrices = matrix_count(stack) / stack.size(0);
    stack = stack.select(0, index / matrices);
    index %= matrices;
  }
  return stack;
}

Tensor outline_of(const Dims& shape, const Storage& storage, Device device) {
  Tensor values = Tensor::view(nullptr, shape, storage.dtype, {}, {}, device, storage.layout);
  if (!storage.scale_dtype) return values;
  Tensor::Sides sides;
  for (const Side side : kSides) {
    if (const auto dtype = storage.side_dtype(side)) {
      sides.at(static_cast<size_t>(side)) =
          outline_of(storage.side_shape(side, shape), {*dtype}, device);
    }
  }
  return values.with_sides(std::move(sides), storage.scale_block);
}

void copy_sides(const Tensor& source, const Tensor& target) {
  if (!source.storage().scale_dtype) return;
  for (int64_t index = 0; source.is_list() && index < source.size(0); ++index) {
    copy_sides(source.select(0, index), target.select(0, index));
  }
  for (const Side side : kSides) {
    if (source.side(side).defined()) target.side(side).copy_from(source.side(side));
  }
}

Tensor without_scales(const Tensor& view) {
  return Tensor::view(view.bytes(), view.shape(), view.dtype(), view.byte_strides(), view.owner(),
                      view.device(), view.layout());
}

}  // namespace moemesh
