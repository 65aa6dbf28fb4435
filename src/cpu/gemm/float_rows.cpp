#include "cpu/gemm/float_rows.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "core/half.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {

float read_scalar(const std::byte* address, DType dtype) {
  if (dtype == DType::UInt8) {
    const auto exponent = std::to_integer<uint32_t>(*address);
    return exponent == 0 ? 0x1p-127F : std::bit_cast<float>(exponent << 23);
  }
  if (dtype == DType::Int8) return std::to_integer<int8_t>(*address);
  if (dtype == DType::F8_E4M3) {
    const auto code = std::to_integer<uint32_t>(*address);
    if ((code & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
    return 256 * float16_to_float(static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7));
  }
  if (dtype == DType::Float32) {
    float value = 0;
    std::memcpy(&value, address, sizeof value);
    return value;
  }
  uint16_t half = 0;
  std::memcpy(&half, address, sizeof half);
  return dtype == DType::Float16 ? float16_to_float(half) : bfloat16_to_float(half);
}

StridedRows::StridedRows(const Tensor& tensor)
    : data_(Indirect::address_of(tensor)), dtype_(tensor.dtype()) {
  if (!tensor.defined()) return;
  cols_ = tensor.size(-1);
  col_stride_ = tensor.stride(-1);
  rows_ = ItemOrder(tensor, tensor.ndim() - 1);
}

int64_t FloatRows::whole_units(int64_t count) const {
  return col_stride_ == format_of(dtype()).block_bytes ? count / kDepthUnit * kDepthUnit : 0;
}

void FloatRows::read(int64_t row, int64_t first, int64_t count, float* out) const {
  const int64_t bulk = whole_units(count);
  if (bulk > 0) {
    const std::byte* source = address(row, first);
    if (dtype() == DType::Float32) std::memcpy(out, source, bulk * sizeof(float));
    if (dtype() == DType::Float16) row_kernels().from_float16(source, bulk, out);
    if (dtype() == DType::BFloat16) row_kernels().from_bfloat16(source, bulk, out);
  }
  for (int64_t index = bulk; index < count; ++index) out[index] = at(row, first + index);
  std::fill(out + count, out + padded(count), 0.0F);
}

void FloatRows::write(int64_t row, int64_t first, int64_t count, const float* values) const {
  const int64_t bulk = whole_units(count);
  if (bulk > 0) {
    std::byte* target = address(row, first);
    if (dtype() == DType::Float32) std::memcpy(target, values, bulk * sizeof(float));
    if (dtype() == DType::Float16) row_kernels().to_float16(values, bulk, target);
    if (dtype() == DType::BFloat16) row_kernels().to_bfloat16(values, bulk, target);
  }
  for (int64_t index = bulk; index < count; ++index) {
    if (dtype() == DType::Float32) {
      std::memcpy(address(row, first + index), values + index, sizeof(float));
    } else {
      const uint16_t half = dtype() == DType::Float16 ? float_to_float16(values[index])
                                                      : float_to_bfloat16(values[index]);
      std::memcpy(address(row, first + index), &half, sizeof half);
    }
  }
}

void FloatRows::write_zeros(int64_t row) const {
  static constexpr float kZeros[256] = {};
  for (int64_t first = 0; first < cols(); first += std::ssize(kZeros)) {
    write(row, first, std::min(cols() - first, std::ssize(kZeros)), kZeros);
  }
}

}  // namespace moemesh::cpu
