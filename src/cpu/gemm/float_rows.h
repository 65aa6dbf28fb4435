#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/check.h"
#include "core/indirect.h"
#include "core/views.h"
#include "cpu/gemm/kernels/contract.h"
#include "moemesh/tensor.h"

namespace moemesh::cpu {

/// The length of a row once zeros pad it to what the kernels take.
constexpr int64_t padded(int64_t count) { return round_up(count, kDepthUnit); }

inline float softplus_of(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

/// One value of a float dtype, int8 or E4M3, or the power of two that a uint8 exponent stands for.
float read_scalar(const std::byte* address, DType dtype);

/// Where the items of a plan's tensor lie, whatever its strides. All dims but the last count as
/// rows.
class StridedRows {
 public:
  /// No tensor gives rows that are not present().
  explicit StridedRows(const Tensor& tensor);

  [[nodiscard]] bool present() const { return data_.slot != nullptr; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] int64_t cols() const { return cols_; }
  [[nodiscard]] std::byte* address(int64_t row, int64_t col) const {
    return data_.get() + rows_.offset_of(row) + col * col_stride_;
  }

 protected:
  int64_t col_stride_ = 0;

 private:
  Address<> data_;
  DType dtype_;
  int64_t cols_ = 0;
  ItemOrder rows_;
};

/// Rows of any float dtype, seen as float32.
class FloatRows : public StridedRows {
 public:
  using StridedRows::StridedRows;

  [[nodiscard]] float at(int64_t row, int64_t col) const {
    return read_scalar(address(row, col), dtype());
  }

  /// Fills padded(count) floats.
  void read(int64_t row, int64_t first, int64_t count, float* out) const;
  void write(int64_t row, int64_t first, int64_t count, const float* values) const;
  void write_zeros(int64_t row) const;

 private:
  /// How many of `count` values the vector loops can take.
  [[nodiscard]] int64_t whole_units(int64_t count) const;
};

}  // namespace moemesh::cpu
