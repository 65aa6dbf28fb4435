#pragma once

#include <cstddef>
#include <cstdint>

#include "core/check.h"
#include "cpu/kernels/contract.h"
#include "moemesh/tensor.h"

namespace moemesh::cpu {

/// The length of a row once zeros pad it to what the kernels take.
constexpr int64_t padded(int64_t count) { return round_up(count, kDepthUnit); }

/// One value of a float dtype, or the power of two that a uint8 exponent stands for.
float read_scalar(const std::byte* address, DType dtype);

/// A matrix of any float dtype and strides, seen as rows of float32.
class FloatRows {
 public:
  /// No tensor gives rows that are not present().
  explicit FloatRows(const Tensor& matrix);

  [[nodiscard]] bool present() const { return matrix_.defined(); }
  [[nodiscard]] int64_t cols() const { return cols_; }
  [[nodiscard]] float at(int64_t row, int64_t col) const {
    return read_scalar(address(row, col), dtype_);
  }

  /// Fills padded(count) floats.
  void read(int64_t row, int64_t first, int64_t count, float* out) const;
  void write(int64_t row, int64_t first, int64_t count, const float* values) const;

 private:
  [[nodiscard]] std::byte* address(int64_t row, int64_t col) const {
    return data_ + row * row_stride_ + col * col_stride_;
  }
  /// How many of `count` values the vector loops can take.
  [[nodiscard]] int64_t whole_units(int64_t count) const;

  Tensor matrix_;
  std::byte* data_ = nullptr;
  DType dtype_ = DType::Float32;
  int64_t cols_ = 0;
  int64_t row_stride_ = 0;
  int64_t col_stride_ = 0;
};

}  // namespace moemesh::cpu
