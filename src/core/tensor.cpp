#include "moemesh/tensor.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "core/formats.h"
#include "core/indirect.h"
#include "core/memory.h"

namespace moemesh {
namespace {

Tensor allocate_values(const Dims& shape, DType dtype, Layout layout, Device device) {
  const Tensor outline = Tensor::view(nullptr, shape, dtype, {}, {}, device, layout);
  const int64_t bytes = outline.nbytes();
  try {
    const auto memory = device.backend == Backend::Cpu
                            ? allocate_host(bytes, "a tensor")
                            : device_memory(device.backend).allocate(device.index, bytes);
    return Tensor::view(memory.get(), shape, dtype, outline.byte_strides(), memory, device, layout);
  } catch (const std::bad_alloc&) {
    throw OutOfMemory(bytes, describe(outline) + " on " + device_name(device));
  }
}

}  // namespace

Tensor Tensor::view(const void* data, const Dims& shape, DType dtype, const Dims& byte_strides,
                    std::shared_ptr<const void> owner, Device device, Layout layout) {
  Tensor tensor;
  tensor.storage_ = {dtype, layout};
  tensor.storage_.check(shape);
  if (!byte_strides.empty() && byte_strides.size() != shape.size()) {
    fail("strides {} do not fit shape {}", shape_text(byte_strides), shape_text(shape));
  }
  int64_t stride = tensor.storage_.cell_bytes();
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    tensor.dims_.push_back(shape[dim]);
    tensor.strides_.push_back(byte_strides.empty() ? 0 : byte_strides[dim]);
  }
  for (size_t dim = shape.size(); byte_strides.empty() && dim-- > 0;) {
    tensor.strides_[dim] = stride;
    stride *= tensor.storage_.cells_along(shape, dim);
  }
  tensor.device_ = device;
  tensor.place_.emplace<Memory>(static_cast<std::byte*>(const_cast<void*>(data)), std::move(owner));
  return tensor;
}

Tensor Tensor::empty(const Dims& shape, DType dtype, Device device) {
  return allocate_values(shape, dtype, Layout::Strided, device);
}

Tensor Tensor::empty(const Dims& shape, const Storage& storage) {
  storage.check(shape);
  Tensor values = allocate_values(shape, storage.dtype, storage.layout, {});
  if (!storage.scale_dtype) return values;
  Sides sides;
  for (const Side side : kSides) {
    if (const auto dtype = storage.side_dtype(side)) {
      sides.at(static_cast<size_t>(side)) = empty(storage.side_shape(side, shape), *dtype);
    }
  }
  return values.with_sides(std::move(sides), storage.scale_block);
}

Tensor Tensor::empty_like(const Tensor& model, Layout layout) {
  return empty(model.dims_, model.storage_.in(layout));
}

Tensor Tensor::zeros(const Dims& shape, DType dtype) {
  Tensor tensor = empty(shape, dtype);
  std::memset(tensor.bytes(), 0, static_cast<size_t>(tensor.nbytes()));
  return tensor;
}

Tensor Tensor::from_list(std::vector<Tensor> parts) {
  if (parts.empty()) fail("a list of tensors needs at least one; got none");
  const Tensor& first = parts.front();
  for (size_t index = 0; index < parts.size(); ++index) {
    const Tensor& part = parts[index];
    if (!std::holds_alternative<Memory>(part.place_)) {
      fail("item {} of a list of tensors must be one plain tensor", index);
    }
    if (part.storage_.scale_dtype != first.storage_.scale_dtype) {
      fail("a list of tensors must be alike; the scales of item 0 are {}, those of item {} are {}",
           describe(first.scales()), index, describe(part.scales()));
    }
    if (part.dims_ != first.dims_ || part.storage_ != first.storage_ ||
        part.device_ != first.device_) {
      fail("a list of tensors must be alike; item 0 is {} on {}, item {} is {} on {}",
           describe(first), device_name(first.device_), index, describe(part),
           device_name(part.device_));
    }
  }
  Tensor list = first;
  list.dims_.insert_at(0, static_cast<int64_t>(parts.size()));
  list.strides_.insert_at(0, 0);
  list.place_ = std::make_shared<const std::vector<Tensor>>(std::move(parts));
  return list;
}

void Tensor::fail_dim(int dim) const {
  fail("dim {} is out of range for {}", dim, describe(*this));
}

void Tensor::require_local(const char* action) const {
  if (!defined()) fail("cannot {} an undefined tensor", action);
  if (is_distributed()) fail("cannot {} a DistTensor; use its local() or full()", action);
}

int64_t Tensor::stride(int dim) const {
  require_local("take a stride of");
  return strides_[checked_dim(dim)];
}

int64_t Tensor::numel() const { return defined() ? checked_numel(dims_) : 0; }

int64_t Tensor::nbytes() const {
  return defined() ? storage_.value_bytes(dims_) + storage_.side_bytes(dims_) : 0;
}

std::byte* Tensor::bytes() const {
  if (const auto* memory = std::get_if<Memory>(&place_)) {
    if (memory->slot == nullptr) return memory->data;
    if (memory->slot->address != nullptr) return memory->slot->address + memory->offset;
    fail("{} is a placeholder of a recorded program, so only ops and views can take it",
         describe(*this));
  }
  require_local("take the address of");
  fail("a list of tensors has no single address; use its parts()");
}

bool Tensor::is_placeholder() const {
  if (is_list()) return std::ranges::any_of(parts(), &Tensor::is_placeholder);
  const Slot* slot = Indirect::address_of(*this).slot;
  return slot != nullptr && slot->address == nullptr;
}

const std::shared_ptr<const void>& Tensor::owner() const {
  static const std::shared_ptr<const void> none;
  const auto* memory = std::get_if<Memory>(&place_);
  return memory != nullptr ? memory->owner : none;
}

bool Tensor::is_contiguous() const {
  if (!std::holds_alternative<Memory>(place_) || storage_.is_packed()) return false;
  if (numel() == 0) return true;
  int64_t expected = storage_.cell_bytes();
  for (int dim = ndim() - 1; dim >= 0; --dim) {
    const int64_t cells = storage_.cells_along(dims_, dim);
    if (cells != 1 && strides_[dim] != expected) return false;
    expected *= cells;
  }
  return true;
}

const std::vector<Tensor>& Tensor::parts() const {
  if (!is_list()) fail("{} is not a list of tensors", describe(*this));
  return *std::get<Parts>(place_);
}

const Tensor& Tensor::side(Side which) const {
  static const Tensor none;
  const auto* memory = std::get_if<Memory>(&place_);
  return memory != nullptr && memory->sides ? memory->sides->at(static_cast<size_t>(which)) : none;
}

Tensor Tensor::with_scales(Tensor scales, ScaleBlock block) const {
  return with_sides({std::move(scales)}, block);
}

Tensor Tensor::with_sides(Sides sides, ScaleBlock block) const {
  const Tensor& scales = sides[0];
  require_local("give scales to");
  scales.require_local("take scales from");
  const Format& format = format_of(dtype());
  if (format.kind != FormatKind::ScalesApart || is_list() || ndim() < 2) {
    fail("{} takes no separate scales", describe(*this));
  }
  // Scales of one byte are E4M3 where they have a second factor, and else exponents.
  const DType small_scale = format.has_row_factors ? DType::F8_E4M3 : DType::UInt8;
  if ((!is_float(scales.dtype()) && scales.dtype() != small_scale) || scales.is_list() ||
      scales.layout() != Layout::Strided || scales.device_ != device_) {
    fail("{}: scales must be one array of floats or {} beside the codes; got {}", format.name,
         format.has_row_factors ? "E4M3 bytes" : "uint8 exponents", describe(scales));
  }
  if (format.has_column_groups) block = {};
  if (block.rows < 1 || block.cols < 1 ||
      (block.cols % format.scale_values != 0 && block.cols < dims_.back())) {
    fail("{}: a scale must cover whole rows or a multiple of {} columns; got block ({}, {})",
         format.name, format.scale_values, block.rows, block.cols);
  }
  Tensor result = *this;
  Storage& storage = result.storage_;
  storage.scale_dtype = scales.dtype();
  storage.scale_block = block;
  if (format.has_column_groups && scales.ndim() > 0) storage.scale_groups = scales.size(-1);
  if (const Dims expected = storage.side_shape(Side::Scales, dims_); scales.shape() != expected) {
    fail("{}: weights {} in blocks of ({}, {}) need scales {}; got {}", format.name,
         shape_text(dims_), block.rows, block.cols, shape_text(expected), shape_text(scales.dims_));
  }
  constexpr std::array kNames = {"scales", "zero_points", "global_scale", "groups"};
  for (size_t index = 1; index < sides.size(); ++index) {
    const Tensor& given = sides.at(index);
    const std::optional<DType> type = storage.side_dtype(kSides.at(index));
    if (!type && given.defined()) fail("{} takes no {}", format.name, kNames.at(index));
    if (!type) continue;
    const Dims expected = storage.side_shape(kSides.at(index), dims_);
    if (!std::holds_alternative<Memory>(given.place_) || given.storage_ != Storage{*type} ||
        given.shape() != expected || given.device_ != device_) {
      fail("{} {} needs {} of {} {}; got {}", format.name, shape_text(dims_), kNames.at(index),
           dtype_name(*type), shape_text(expected), describe(given));
    }
  }
  std::get<Memory>(result.place_).sides = std::make_shared<const Sides>(std::move(sides));
  return result;
}

}  // namespace moemesh
