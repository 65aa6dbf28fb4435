// The Tensor methods that move or convert data.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "core/check.h"
#include "core/context.h"
#include "core/device_weights.h"
#include "core/formats.h"
#include "core/half.h"
#include "core/mapped_file.h"
#include "core/memory.h"
#include "core/recording.h"
#include "core/row_copy.h"
#include "core/views.h"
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

void copy_rows(const Dims& cells, const Dims& to_strides, const Dims& from_strides, size_t dim,
               CopyRow copier, RowCopy row, int64_t& unchecked_bytes) {
  constexpr int64_t kBytesBetweenChecks = 4 << 20;
  if (dim + 1 >= cells.size()) {
    copier(row);
    unchecked_bytes += row.count * row.item_bytes;
    if (unchecked_bytes < kBytesBetweenChecks) return;
    unchecked_bytes = 0;
    return check_interrupt();
  }
  for (int64_t index = 0; index < cells[dim]; ++index) {
    RowCopy inner = row;
    inner.to += index * to_strides[dim];
    inner.from += index * from_strides[dim];
    copy_rows(cells, to_strides, from_strides, dim + 1, copier, inner, unchecked_bytes);
  }
}

bool is_recorded(const Tensor& tensor) {
  return Recording::current() != nullptr && tensor.is_placeholder();
}

/// Brings the bytes that a device view spans to the host, and views them the same way.
Tensor download_span(const Tensor& tensor) {
  if (tensor.numel() == 0) return Tensor::empty(tensor.shape(), tensor.dtype());
  const auto [low, high] = spanned_bytes(tensor);
  const auto host = allocate_host(high - low, "a copy from the device");
  device_memory(tensor.device().backend)
      .download(tensor.device().index, host.get(), tensor.bytes() + low, high - low);
  return Tensor::view(host.get() - low, tensor.shape(), tensor.dtype(), tensor.byte_strides(),
                      host);
}

Tensor moved_with_sides(const Tensor& weight, Device device) {
  Tensor::Sides sides;
  std::ranges::transform(kSides, sides.begin(), [&](Side side) {
    return weight.side(side).defined() ? weight.side(side).to(device) : Tensor();
  });
  return without_scales(weight).to(device).with_sides(std::move(sides), weight.scale_block());
}

}  // namespace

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

void Tensor::copy_from(const Tensor& source) const {
  require_local("copy into");
  source.require_local("copy");
  if (source.dims_ != dims_ || source.layout() != layout() || device_ != Device{} ||
      source.device_ != Device{} || (storage_.is_packed() && source.dtype() != dtype())) {
    fail("cannot copy {} on {} into {} on {}", describe(source), device_name(source.device_),
         describe(*this), device_name(device_));
  }
  const CopyRow copier = row_copier(dtype(), source.dtype());
  if (numel() == 0) return;
  if (is_list() || source.is_list()) {
    for (int64_t index = 0; index < size(0); ++index) {
      select(0, index).copy_from(source.select(0, index));
    }
    return;
  }
  // Exponents would be converted as numbers, and other blocks would scale other values.
  if (!storage_.is_plain() && source.storage_ != storage_) {
    fail("cannot copy {} with scales {} for blocks of ({}, {}) into one with {} for ({}, {})",
         describe(source), describe(source.scales()), source.scale_block().rows,
         source.scale_block().cols, describe(scales()), scale_block().rows, scale_block().cols);
  }
  const Dims cells = storage_.cells(dims_);
  const bool scalar = cells.empty();
  int64_t unchecked_bytes = 0;
  copy_rows(cells, strides_, source.strides_, 0, copier,
            {.to = bytes(),
             .from = source.bytes(),
             .to_stride = scalar ? 0 : strides_.back(),
             .from_stride = scalar ? 0 : source.strides_.back(),
             .count = scalar ? 1 : cells.back(),
             .item_bytes = storage_.cell_bytes()},
            unchecked_bytes);
  copy_sides(source, *this);
  require_unchanged(source);
}

Tensor Tensor::clone() const {
  require_local("copy");
  if (is_recorded(*this)) return Recording::current()->copy(*this, dtype(), device_);
  if (device_ != Device{}) return to(Device{}).to(device_);
  Tensor copy = empty(dims_, storage_);
  copy.copy_from(*this);
  return copy;
}

Tensor Tensor::contiguous() const { return is_contiguous() ? *this : clone(); }

Tensor Tensor::to(DType dtype) const {
  if (defined() && dtype == storage_.dtype) return *this;
  require_local("convert");
  if (is_recorded(*this)) return Recording::current()->copy(*this, dtype, device_);
  if (device_ != Device{}) return to(Device{}).to(dtype).to(device_);
  Tensor converted = empty(dims_, dtype);
  converted.copy_from(*this);
  return converted;
}

Tensor Tensor::to(Device device) const {
  if (defined() && device == device_) return *this;
  require_local("move");
  if (is_recorded(*this)) return Recording::current()->copy(*this, dtype(), device);
  if (device_ == Device{} && (storage_.is_packed() || !can_leave_cpu(dtype()))) {
    fail("{} runs on the CPU only and cannot move to {}", describe(*this), device_name(device));
  }
  if (storage_.scale_dtype && !is_list()) {
    if (!format_of(dtype()).has_column_groups) return moved_with_sides(*this, device);
    if (device_ == Device{}) return moved_with_sides(with_sorted_columns(*this), device);
    return with_original_columns(moved_with_sides(*this, {})).to(device);
  }
  if (device_ != Device{}) {
    if (!is_list()) return download_span(*this).to(device);
    std::vector<Tensor> on_host;
    for (const Tensor& part : parts()) on_host.push_back(part.to(Device{}));
    return from_list(std::move(on_host)).to(device);
  }
  if (storage_.scale_dtype) return clone().to(device);
  Tensor moved = empty(dims_, dtype(), device);
  overwrite(moved, *this);
  return moved;
}

void overwrite(const Tensor& target, const Tensor& values) {
  const Device device = target.device();
  if (device == Device{}) return target.copy_from(values.to(Device{}));
  if (target.numel() == 0) return;
  if (values.device() == device && values.storage() == target.storage() && values.is_contiguous()) {
    return device_memory(device.backend)
        .copy(device.index, target.bytes(), values.bytes(), target.nbytes());
  }
  const Tensor host = values.to(Device{}).to(target.dtype()).contiguous();
  device_memory(device.backend).upload(device.index, target.bytes(), host.bytes(), target.nbytes());
  require_unchanged(host);
}

}  // namespace moemesh
