// The Tensor methods that move or convert data.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "core/check.h"
#include "core/formats.h"
#include "core/half.h"
#include "core/memory.h"
#include "core/spanned_bytes.h"
#include "moemesh/tensor.h"

namespace moemesh {
namespace {

template <class T>
struct NativeElement {
  using Stored = T;
  static T widen(T value) { return value; }
  template <class Value>
  static T narrow(Value value) {
    return static_cast<T>(value);
  }
};

template <float (*ToFloat)(uint16_t), uint16_t (*FromFloat)(float)>
struct HalfElement {
  using Stored = uint16_t;
  static float widen(uint16_t value) { return ToFloat(value); }
  template <class Value>
  static uint16_t narrow(Value value) {
    return FromFloat(static_cast<float>(value));
  }
};

template <class Visit>
void visit_element(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::Float32:
      return visit(NativeElement<float>{});
    case DType::Float16:
      return visit(HalfElement<float16_to_float, float_to_float16>{});
    case DType::BFloat16:
      return visit(HalfElement<bfloat16_to_float, float_to_bfloat16>{});
    case DType::Float64:
      return visit(NativeElement<double>{});
    case DType::Int32:
      return visit(NativeElement<int32_t>{});
    case DType::Int64:
      return visit(NativeElement<int64_t>{});
    case DType::Int8:
      return visit(NativeElement<int8_t>{});
    default:
      return visit(NativeElement<uint8_t>{});
  }
}

struct RowCopy {
  std::byte* to;
  const std::byte* from;
  int64_t to_stride;
  int64_t from_stride;
  int64_t count;
  int64_t item_bytes;
};
using CopyRow = void (*)(const RowCopy&);

template <class To, class From>
void convert_row(const RowCopy& row) {
  using Source = typename From::Stored;
  const auto run = [to = row.to, from = row.from, count = row.count](int64_t to_stride,
                                                                     int64_t from_stride) {
    for (int64_t index = 0; index < count; ++index) {
      Source value;
      std::memcpy(&value, from + index * from_stride, sizeof value);
      const auto converted = To::narrow(From::widen(value));
      std::memcpy(to + index * to_stride, &converted, sizeof converted);
    }
  };
  constexpr int64_t kToBytes = sizeof(typename To::Stored);
  constexpr int64_t kFromBytes = sizeof(Source);
  // Constant strides let the compiler vectorise the usual case.
  if (row.to_stride == kToBytes && row.from_stride == kFromBytes) return run(kToBytes, kFromBytes);
  run(row.to_stride, row.from_stride);
}

void move_row(const RowCopy& row) {
  if (row.to_stride == row.item_bytes && row.from_stride == row.item_bytes) {
    std::memcpy(row.to, row.from, static_cast<size_t>(row.count * row.item_bytes));
  } else if (row.item_bytes == 2) {
    convert_row<NativeElement<uint16_t>, NativeElement<uint16_t>>(row);
  } else if (row.item_bytes == 4) {
    convert_row<NativeElement<int32_t>, NativeElement<int32_t>>(row);
  } else {
    for (int64_t index = 0; index < row.count; ++index) {
      std::memcpy(row.to + index * row.to_stride, row.from + index * row.from_stride,
                  static_cast<size_t>(row.item_bytes));
    }
  }
}

CopyRow row_copier(DType to, DType from) {
  if (to == from) return move_row;
  CopyRow copier = nullptr;
  if (is_plain(to) && is_plain(from)) {
    visit_element(to, [&]<class To>(To) {
      visit_element(from, [&]<class From>(From) {
        constexpr bool kFromFloat = std::is_floating_point_v<decltype(From::widen({}))>;
        constexpr bool kToFloat = std::is_floating_point_v<decltype(To::widen({}))>;
        if constexpr (kToFloat || !kFromFloat) copier = convert_row<To, From>;
      });
    });
  }
  if (copier == nullptr) fail("cannot convert {} to {}", dtype_name(from), dtype_name(to));
  return copier;
}

void copy_rows(const Shape& steps, const Shape& to_strides, const Shape& from_strides, size_t dim,
               CopyRow copier, RowCopy row) {
  if (dim + 1 >= steps.size()) return copier(row);
  for (int64_t index = 0; index < steps[dim]; ++index) {
    RowCopy inner = row;
    inner.to += index * to_strides[dim];
    inner.from += index * from_strides[dim];
    copy_rows(steps, to_strides, from_strides, dim + 1, copier, inner);
  }
}

/// Brings the bytes that a device view spans to the host, and views them the same way.
Tensor download_span(const Tensor& tensor) {
  if (tensor.numel() == 0) return Tensor::empty(tensor.shape(), tensor.dtype());
  const auto [low, high] = spanned_bytes(tensor);
  const auto host = allocate_host(high - low);
  device_memory(tensor.device().backend)
      .download(tensor.device().index, host.get(), tensor.bytes() + low, high - low);
  return Tensor::view(host.get() - low, tensor.shape(), tensor.dtype(), tensor.strides(), host);
}

}  // namespace

void Tensor::copy_from(const Tensor& source) const {
  require_local("copy into");
  source.require_local("copy");
  if (source.shape_ != shape_ || source.layout_ != layout_ || device_ != Device{} ||
      source.device_ != Device{} || (layout_ == Layout::Packed && source.dtype_ != dtype_)) {
    fail("cannot copy {} on {} into {} on {}", describe(source), device_name(source.device_),
         describe(*this), device_name(device_));
  }
  const CopyRow copier = row_copier(dtype_, source.dtype_);
  if (numel() == 0) return;
  if (is_list() || source.is_list()) {
    for (int64_t index = 0; index < shape_[0]; ++index) {
      select(0, index).copy_from(source.select(0, index));
    }
    return;
  }
  // Exponents would be converted as numbers, and other blocks would scale other values.
  if (source.scale_block_ != scale_block_ || source.scales().dtype_ != scales().dtype_) {
    fail("cannot copy {} with scales {} for blocks of ({}, {}) into one with {} for ({}, {})",
         describe(source), describe(source.scales()), source.scale_block_.rows,
         source.scale_block_.cols, describe(scales()), scale_block_.rows, scale_block_.cols);
  }
  Shape steps = shape_;
  for (int dim = 0; dim < ndim(); ++dim) steps[dim] = ceil_div(steps[dim], values_per_stride(dim));
  const bool scalar = shape_.empty();
  copy_rows(steps, strides_, source.strides_, 0, copier,
            {.to = data_,
             .from = source.data_,
             .to_stride = scalar ? 0 : strides_.back(),
             .from_stride = scalar ? 0 : source.strides_.back(),
             .count = scalar ? 1 : steps.back(),
             .item_bytes = layout_ == Layout::Packed ? kPanelRows * panel_block_row_bytes(dtype_)
                                                     : format_of(dtype_).block_bytes});
  if (scales_) scales_->copy_from(source.scales());
}

Tensor Tensor::clone() const {
  require_local("copy");
  if (device_ != Device{}) return to(Device{}).to(device_);
  Tensor copy = empty_like(*this, layout_);
  copy.copy_from(*this);
  return copy;
}

Tensor Tensor::contiguous() const { return is_contiguous() ? *this : clone(); }

Tensor Tensor::to(DType dtype) const {
  if (defined_ && dtype == dtype_) return *this;
  require_local("convert");
  if (device_ != Device{}) return to(Device{}).to(dtype).to(device_);
  Tensor converted = empty(shape_, dtype);
  converted.copy_from(*this);
  return converted;
}

Tensor Tensor::to(Device device) const {
  if (defined_ && device == device_) return *this;
  require_local("move");
  if (device_ != Device{}) {
    if (!is_list()) return download_span(*this).to(device);
    std::vector<Tensor> on_host;
    for (const Tensor& part : *parts_) on_host.push_back(download_span(part));
    return from_list(std::move(on_host)).to(device);
  }
  if (layout_ == Layout::Packed || format_of(dtype_).kind == FormatKind::ScalesApart) {
    fail("{} runs on the CPU only and cannot move to {}", describe(*this), device_name(device));
  }
  const Tensor source = contiguous();
  Tensor moved = empty(shape_, dtype_, device);
  if (numel() > 0) {
    device_memory(device.backend).upload(device.index, moved.data_, source.data_, nbytes());
  }
  return moved;
}

}  // namespace moemesh
