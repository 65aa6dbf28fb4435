// The Tensor methods that make a new view of the same data.
#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/formats.h"
#include "moemesh/tensor.h"

namespace moemesh {
namespace {

template <class View>
Tensor view_each_part(const Tensor& list, View view) {
  std::vector<Tensor> parts;
  parts.reserve(list.parts().size());
  for (const Tensor& part : list.parts()) parts.push_back(view(part));
  return Tensor::from_list(std::move(parts));
}

bool has_tiles(const Tensor& tensor) {
  return is_quantized(tensor.dtype()) || tensor.layout() == Layout::Packed;
}

}  // namespace

int64_t Tensor::granule(int dim) const {
  dim = checked_dim(dim);
  // One scale for the whole dim serves any slice of it.
  const int64_t scaled = values_per_scale(dim) >= shape_[dim] ? 1 : values_per_scale(dim);
  return std::lcm(values_per_stride(dim), scaled);
}

Tensor Tensor::slice(int dim, int64_t begin, int64_t end, int64_t step) const {
  require_local("slice");
  dim = checked_dim(dim);
  if (begin < 0 || begin > end || end > shape_[dim] || step < 1) {
    fail("slice {}:{}:{} is out of range for dim {} of {}", begin, end, step, dim, describe(*this));
  }
  step = std::clamp<int64_t>(end - begin, 1, step);  // A longer one could overflow.
  const int64_t count = ceil_div(end - begin, step);
  if (count == 0) begin = end = 0;
  const int64_t unit = granule(dim);
  if (begin % unit != 0 || (end % unit != 0 && end != shape_[dim]) || (step > 1 && unit > 1)) {
    fail("dim {} of {} can only be cut at multiples of {}; got {}:{}:{}", dim, describe(*this),
         unit, begin, end, step);
  }
  if (is_list()) {
    if (dim > 0) {
      return view_each_part(
          *this, [&](const Tensor& part) { return part.slice(dim - 1, begin, end, step); });
    }
    if (count == 0) return parts_->front().unsqueeze(0).slice(0, 0, 0);
    std::vector<Tensor> kept;
    for (int64_t index = begin; index < end; index += step) kept.push_back((*parts_)[index]);
    return from_list(std::move(kept));
  }
  Tensor result = *this;
  result.shape_[dim] = count;
  if (data_ != nullptr) result.data_ += begin / values_per_stride(dim) * strides_[dim];
  result.strides_[dim] *= step;
  if (scales_) {
    const int64_t span = values_per_scale(dim);
    result.scales_ = std::make_shared<const Tensor>(
        scales_->slice(dim, begin / span, ceil_div(end, span), step));
  }
  return result;
}

Tensor Tensor::select(int dim, int64_t index) const {
  dim = checked_dim(dim);
  const bool in_matrix = dim >= ndim() - 2;
  if (has_tiles(*this) && in_matrix &&
      (dim == ndim() - 1 || scales_ || layout_ == Layout::Packed)) {
    fail("cannot take a single row or column of {}", describe(*this));
  }
  Tensor result = slice(dim, index, index + 1);
  if (is_list()) {
    if (dim == 0) return result.parts().front();
    return view_each_part(result, [&](const Tensor& part) { return part.select(dim - 1, 0); });
  }
  result.shape_.erase(result.shape_.begin() + dim);
  result.strides_.erase(result.strides_.begin() + dim);
  if (scales_) result.scales_ = std::make_shared<const Tensor>(result.scales_->select(dim, 0));
  return result;
}

Tensor Tensor::swap_dims(int first, int second) const {
  require_local("transpose");
  first = checked_dim(first);
  second = checked_dim(second);
  if (first == second) return *this;
  if (has_tiles(*this)) fail("cannot transpose {}; dequantize it first", describe(*this));
  if (is_list()) {
    if (first == 0 || second == 0) return clone().swap_dims(first, second);
    return view_each_part(
        *this, [&](const Tensor& part) { return part.swap_dims(first - 1, second - 1); });
  }
  Tensor result = *this;
  std::swap(result.shape_[first], result.shape_[second]);
  std::swap(result.strides_[first], result.strides_[second]);
  return result;
}

Tensor Tensor::unsqueeze(int dim) const {
  require_local("add a dim to");
  if (dim < 0) dim += ndim() + 1;
  const int last_place = has_tiles(*this) ? std::max(ndim() - 2, 0) : ndim();
  if (dim < 0 || dim > last_place) fail("cannot add dim {} to {}", dim, describe(*this));
  if (is_list()) {
    if (dim == 0) return clone().unsqueeze(0);
    return view_each_part(*this, [&](const Tensor& part) { return part.unsqueeze(dim - 1); });
  }
  Tensor result = *this;
  result.shape_.insert(result.shape_.begin() + dim, 1);
  result.strides_.insert(result.strides_.begin() + dim, 0);
  if (scales_) result.scales_ = std::make_shared<const Tensor>(scales_->unsqueeze(dim));
  return result;
}

Tensor Tensor::broadcast_to(const Shape& shape) const {
  require_local("broadcast");
  if (shape == shape_) return *this;
  if (is_list()) return clone().broadcast_to(shape);
  checked_numel(shape);
  Tensor result = *this;
  while (result.shape_.size() < shape.size()) result = result.unsqueeze(0);
  const int repeatable_dims = result.ndim() - (has_tiles(*this) ? 2 : 0);
  Shape scales_shape = result.scales().shape();
  for (int dim = 0; dim < std::min(repeatable_dims, static_cast<int>(shape.size())); ++dim) {
    if (result.shape_[dim] != 1) continue;
    result.shape_[dim] = shape[dim];
    result.strides_[dim] = 0;
    if (scales_) scales_shape[dim] = shape[dim];
  }
  if (result.shape_ != shape) fail("cannot broadcast {} to {}", describe(*this), shape_text(shape));
  if (scales_) {
    result.scales_ = std::make_shared<const Tensor>(result.scales_->broadcast_to(scales_shape));
  }
  return result;
}

Tensor Tensor::reshaped(Shape shape) const {
  require_local("reshape");
  if (shape == shape_) return *this;
  const bool keeps_blocks = !has_tiles(*this) || (format_of(dtype_).kind == FormatKind::Blocks &&
                                                  layout_ == Layout::Strided);
  if (checked_numel(shape) != numel() || !keeps_blocks) {
    fail("cannot reshape {} to {}", describe(*this), shape_text(shape));
  }
  const Tensor source = contiguous();
  return view(source.data_, std::move(shape), dtype_, {}, source.owner_, device_);
}

}  // namespace moemesh
