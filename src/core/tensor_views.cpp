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

}  // namespace

template <class View>
void Tensor::view_sides(const View& view) {
  std::shared_ptr<const Sides>& sides = std::get<Memory>(place_).sides;
  if (!sides) return;
  Sides viewed;
  for (size_t index = 0; index < viewed.size(); ++index) {
    if (sides->at(index).defined()) viewed.at(index) = view(sides->at(index), kSides.at(index));
  }
  sides = std::make_shared<const Sides>(std::move(viewed));
}

int64_t Tensor::granule(int dim) const {
  dim = checked_dim(dim);
  // A device has sorted these columns.
  if (device_ != Device{} && format_of(dtype()).has_column_groups && dim == ndim() - 1) {
    return std::max<int64_t>(dims_[dim], 1);
  }
  const int64_t span = storage_.values_per_item(Side::Scales, dim - ndim());
  // One scale for the whole dim serves any slice of it.
  return std::lcm(storage_.values_per_cell(dim - ndim()),
                  span == 0 || span >= dims_[dim] ? 1 : span);
}

Tensor Tensor::slice(int dim, int64_t begin, int64_t end, int64_t step) const {
  require_local("slice");
  dim = checked_dim(dim);
  if (begin < 0 || begin > end || end > dims_[dim] || step < 1) {
    fail("slice {}:{}:{} is out of range for dim {} of {}", begin, end, step, dim, describe(*this));
  }
  step = std::clamp<int64_t>(end - begin, 1, step);  // A longer one could overflow.
  const int64_t count = ceil_div(end - begin, step);
  if (count == 0) begin = end = 0;
  const int64_t unit = granule(dim);
  if (begin % unit != 0 || (end % unit != 0 && end != dims_[dim]) || (step > 1 && unit > 1)) {
    fail("dim {} of {} can only be cut at multiples of {}; got {}:{}:{}", dim, describe(*this),
         unit, begin, end, step);
  }
  if (is_list()) {
    if (dim > 0) {
      return view_each_part(
          *this, [&](const Tensor& part) { return part.slice(dim - 1, begin, end, step); });
    }
    if (count == 0) return parts().front().unsqueeze(0).slice(0, 0, 0);
    std::vector<Tensor> kept;
    for (int64_t index = begin; index < end; index += step) kept.push_back(parts()[index]);
    return from_list(std::move(kept));
  }
  Tensor result = *this;
  result.dims_[dim] = count;
  Memory& memory = std::get<Memory>(result.place_);
  const int64_t skipped = begin / storage_.values_per_cell(dim - ndim()) * strides_[dim];
  if (memory.slot != nullptr) memory.offset += skipped;
  if (memory.data != nullptr) memory.data += skipped;
  result.strides_[dim] *= step;
  result.view_sides([&](const Tensor& items, Side side) {
    const int64_t span = storage_.values_per_item(side, dim - ndim());
    return span == 0 ? items : items.slice(dim, begin / span, ceil_div(end, span), step);
  });
  return result;
}

Tensor Tensor::select(int dim, int64_t index) const {
  dim = checked_dim(dim);
  const bool rows_stand_alone = !storage_.scale_dtype && storage_.values_per_cell(-2) == 1;
  if (!storage_.is_plain() && dim >= ndim() - (rows_stand_alone ? 1 : 2)) {
    fail("cannot take a single row or column of {}", describe(*this));
  }
  if (is_list() && dim == 0 && index >= 0 && index < size(0)) return parts()[index];
  Tensor result = slice(dim, index, index + 1);
  if (is_list()) {
    return view_each_part(result, [&](const Tensor& part) { return part.select(dim - 1, 0); });
  }
  result.dims_.erase_at(dim);
  result.strides_.erase_at(dim);
  result.view_sides([&](const Tensor& items, Side) { return items.select(dim, 0); });
  return result;
}

Tensor Tensor::swap_dims(int first, int second) const {
  require_local("transpose");
  first = checked_dim(first);
  second = checked_dim(second);
  if (first == second) return *this;
  if (!storage_.is_plain()) fail("cannot transpose {}; dequantize it first", describe(*this));
  if (is_list()) {
    if (first == 0 || second == 0) return clone().swap_dims(first, second);
    return view_each_part(
        *this, [&](const Tensor& part) { return part.swap_dims(first - 1, second - 1); });
  }
  Tensor result = *this;
  std::swap(result.dims_[first], result.dims_[second]);
  std::swap(result.strides_[first], result.strides_[second]);
  return result;
}

Tensor Tensor::unsqueeze(int dim) const {
  require_local("add a dim to");
  if (dim < 0) dim += ndim() + 1;
  const int last_place = storage_.is_plain() ? ndim() : std::max(ndim() - 2, 0);
  if (dim < 0 || dim > last_place) fail("cannot add dim {} to {}", dim, describe(*this));
  if (is_list()) {
    if (dim == 0) return clone().unsqueeze(0);
    return view_each_part(*this, [&](const Tensor& part) { return part.unsqueeze(dim - 1); });
  }
  Tensor result = *this;
  result.dims_.insert_at(dim, 1);
  result.strides_.insert_at(dim, 0);
  result.view_sides([&](const Tensor& items, Side) { return items.unsqueeze(dim); });
  return result;
}

Tensor Tensor::broadcast_to(const Dims& shape) const {
  require_local("broadcast");
  if (shape == dims_) return *this;
  if (is_list()) return clone().broadcast_to(shape);
  checked_numel(shape);
  Tensor result = *this;
  while (result.dims_.size() < shape.size()) result = result.unsqueeze(0);
  const int repeatable_dims = result.ndim() - (storage_.is_plain() ? 0 : 2);
  for (int dim = 0; dim < std::min(repeatable_dims, static_cast<int>(shape.size())); ++dim) {
    if (result.dims_[dim] != 1) continue;
    result.dims_[dim] = shape[dim];
    result.strides_[dim] = 0;
  }
  if (result.dims_ != shape) fail("cannot broadcast {} to {}", describe(*this), shape_text(shape));
  result.view_sides([&](const Tensor& items, Side side) {
    return items.broadcast_to(storage_.side_shape(side, shape));
  });
  return result;
}

Tensor Tensor::reshaped(const Dims& shape) const {
  require_local("reshape");
  if (shape == dims_) return *this;
  const bool cells_stand_alone =
      layout() == Layout::Strided && format_of(dtype()).kind != FormatKind::ScalesApart;
  if (checked_numel(shape) != numel() || !cells_stand_alone) {
    fail("cannot reshape {} to {}", describe(*this), shape_text(shape));
  }
  Tensor result = view(nullptr, shape, dtype(), {}, {}, device_);
  result.place_ = contiguous().place_;
  return result;
}

}  // namespace moemesh
