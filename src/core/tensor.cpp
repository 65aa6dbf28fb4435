#include "moemesh/tensor.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "core/formats.h"
#include "core/memory.h"
#include "core/tensor_format.h"

namespace moemesh {

Tensor Tensor::view(const void* data, Shape shape, DType dtype, Shape byte_strides,
                    std::shared_ptr<const void> owner, Device device, Layout layout) {
  checked_numel(shape);
  const Format& format = format_of(dtype);
  if (format.block_values > 1 && (shape.empty() || shape.back() % format.block_values != 0)) {
    fail("{} stores blocks of {} values, so the last dim must be a multiple of that; got {}",
         format.name, format.block_values, shape_text(shape));
  }
  if (layout == Layout::Packed && (shape.size() < 2 || !is_weight_format(dtype))) {
    fail("only weight matrices can be packed; got {} {}", format.name, shape_text(shape));
  }
  if (layout == Layout::Packed) {
    Shape padded = shape;
    padded.end()[-2] = round_up(padded.end()[-2], kPanelRows);
    padded.back() = round_up(padded.back(), panel_block_values(dtype));
    checked_numel(padded);
  }
  Tensor tensor;
  tensor.shape_ = std::move(shape);
  tensor.strides_ = std::move(byte_strides);
  tensor.data_ = static_cast<std::byte*>(const_cast<void*>(data));
  tensor.owner_ = std::move(owner);
  tensor.device_ = device;
  tensor.dtype_ = dtype;
  tensor.layout_ = layout;
  tensor.defined_ = true;
  if (tensor.strides_.empty()) {
    tensor.strides_.resize(tensor.shape_.size());
    int64_t stride =
        layout == Layout::Packed ? kPanelRows * panel_block_row_bytes(dtype) : format.block_bytes;
    for (int dim = tensor.ndim() - 1; dim >= 0; --dim) {
      tensor.strides_[dim] = stride;
      stride *= ceil_div(tensor.shape_[dim], tensor.values_per_stride(dim));
    }
  }
  if (tensor.strides_.size() != tensor.shape_.size()) {
    fail("strides {} do not fit shape {}", shape_text(tensor.strides_), shape_text(tensor.shape_));
  }
  return tensor;
}

Tensor Tensor::empty(Shape shape, DType dtype, Device device) {
  Tensor tensor = view(nullptr, std::move(shape), dtype, {}, {}, device);
  auto memory = device.backend == Backend::Cpu
                    ? allocate_host(tensor.nbytes())
                    : device_memory(device.backend).allocate(device.index, tensor.nbytes());
  tensor.data_ = memory.get();
  tensor.owner_ = std::move(memory);
  return tensor;
}

Tensor Tensor::empty_like(const Tensor& model, Layout layout) {
  return moemesh::empty_like(model, model.shape_, layout);
}

Tensor Tensor::zeros(Shape shape, DType dtype) {
  Tensor tensor = empty(std::move(shape), dtype);
  std::memset(tensor.data_, 0, static_cast<size_t>(tensor.nbytes()));
  return tensor;
}

Tensor Tensor::from_list(std::vector<Tensor> parts) {
  if (parts.empty()) fail("a list of tensors needs at least one; got none");
  const Tensor& first = parts.front();
  for (size_t index = 0; index < parts.size(); ++index) {
    const Tensor& part = parts[index];
    if (!part.defined() || part.is_list() || part.is_distributed()) {
      fail("item {} of a list of tensors must be one plain tensor", index);
    }
    if (part.shape_ != first.shape_ || part.dtype_ != first.dtype_ ||
        part.layout_ != first.layout_ || part.device_ != first.device_ ||
        part.scale_block_ != first.scale_block_) {
      fail("a list of tensors must be alike; item 0 is {} on {}, item {} is {} on {}",
           describe(first), device_name(first.device_), index, describe(part),
           device_name(part.device_));
    }
    if (part.scales().dtype_ != first.scales().dtype_) {
      fail("a list of tensors must be alike; the scales of item 0 are {}, those of item {} are {}",
           describe(first.scales()), index, describe(part.scales()));
    }
  }
  Tensor list = first;
  list.shape_.insert(list.shape_.begin(), static_cast<int64_t>(parts.size()));
  list.strides_.insert(list.strides_.begin(), 0);
  list.data_ = nullptr;
  list.owner_ = nullptr;
  list.scales_ = nullptr;
  list.parts_ = std::make_shared<const std::vector<Tensor>>(std::move(parts));
  return list;
}

int Tensor::checked_dim(int dim) const {
  if (dim < -ndim() || dim >= ndim()) fail("dim {} is out of range for {}", dim, describe(*this));
  return dim < 0 ? dim + ndim() : dim;
}

void Tensor::require_local(const char* action) const {
  if (!defined_) fail("cannot {} an undefined tensor", action);
  if (is_distributed()) fail("cannot {} a DistTensor; use its local() or full()", action);
}

int64_t Tensor::size(int dim) const { return shape_[checked_dim(dim)]; }

int64_t Tensor::stride(int dim) const {
  require_local("take a stride of");
  return strides_[checked_dim(dim)];
}

int64_t Tensor::numel() const { return defined_ ? checked_numel(shape_) : 0; }

int64_t Tensor::values_per_stride(int dim) const {
  const bool packed = layout_ == Layout::Packed;
  if (dim == ndim() - 1)
    return packed ? panel_block_values(dtype_) : format_of(dtype_).block_values;
  return packed && dim == ndim() - 2 ? kPanelRows : 1;
}

int64_t Tensor::values_per_scale(int dim) const {
  if (dim == ndim() - 1) return scale_block_.cols;
  return dim == ndim() - 2 ? scale_block_.rows : 1;
}

int64_t Tensor::nbytes() const {
  if (!defined_) return 0;
  if (is_list()) return parts_->front().nbytes() * shape_[0];
  int64_t values = 1;
  for (int dim = 0; dim < ndim(); ++dim) values *= round_up(shape_[dim], values_per_stride(dim));
  const Format& format = format_of(dtype_);
  return values / format.block_values * format.block_bytes + scales().nbytes();
}

std::byte* Tensor::bytes() const {
  require_local("take the address of");
  if (is_list()) fail("a list of tensors has no single address; use its parts()");
  return data_;
}

bool Tensor::is_contiguous() const {
  if (!defined_ || is_list() || is_distributed() || layout_ == Layout::Packed) return false;
  if (numel() == 0) return true;
  int64_t expected = format_of(dtype_).block_bytes;
  for (int dim = ndim() - 1; dim >= 0; --dim) {
    const int64_t steps = shape_[dim] / values_per_stride(dim);
    if (steps != 1 && strides_[dim] != expected) return false;
    expected *= steps;
  }
  return true;
}

const std::vector<Tensor>& Tensor::parts() const {
  if (!is_list()) fail("{} is not a list of tensors", describe(*this));
  return *parts_;
}

const Tensor& Tensor::scales() const {
  static const Tensor none;
  return scales_ ? *scales_ : none;
}

Tensor Tensor::with_scales(Tensor scales, ScaleBlock block) const {
  require_local("give scales to");
  scales.require_local("take scales from");
  const std::string_view name = dtype_name(dtype_);
  if (format_of(dtype_).kind != FormatKind::ScalesApart || is_list() || ndim() < 2) {
    fail("{} takes no separate scales", describe(*this));
  }
  if ((!is_float(scales.dtype_) && scales.dtype_ != DType::UInt8) || scales.is_list() ||
      scales.layout_ != Layout::Strided || scales.device_ != device_) {
    fail("{}: scales must be one array of floats or uint8 exponents beside the codes; got {}", name,
         describe(scales));
  }
  const int unit = panel_block_values(dtype_);
  if (block.rows < 1 || block.cols < 1 || (block.cols % unit != 0 && block.cols < shape_.back())) {
    fail("{}: a scale must cover whole rows or a multiple of {} columns; got block ({}, {})", name,
         unit, block.rows, block.cols);
  }
  Tensor result = *this;
  result.scale_block_ = block;
  Shape expected = shape_;
  for (int dim = 0; dim < ndim(); ++dim) {
    expected[dim] = ceil_div(shape_[dim], result.values_per_scale(dim));
  }
  if (scales.shape_ != expected) {
    fail("{}: weights {} in blocks of ({}, {}) need scales {}; got {}", name, shape_text(shape_),
         block.rows, block.cols, shape_text(expected), shape_text(scales.shape_));
  }
  result.scales_ = std::make_shared<const Tensor>(std::move(scales));
  return result;
}

}  // namespace moemesh
