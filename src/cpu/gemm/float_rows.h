#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/check.h"
#include "cpu/gemm/kernels/contract.h"
#include "moemesh/tensor.h"

namespace moemesh::cpu {

/// The length of a row once zeros pad it to what the kernels take.
constexpr int64_t padded(int64_t count) { return round_up(count, kDepthUnit); }

/// One value of a float dtype, int8 or E4M3, or the power of two that a uint8 exponent stands for.
float read_scalar(const std::byte* address, DType dtype);

/// Where the items of a tensor of up to three dims lie, whatever its strides. All dims but the last
/// count as rows. The tensor's memory must outlive this.
class StridedRows {
 public:
  /// No tensor gives rows that are not present().
  explicit StridedRows(const Tensor& tensor);

  [[nodiscard]] bool present() const { return present_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] int64_t cols() const { return cols_; }
  [[nodiscard]] std::byte* address(int64_t row, int64_t col) const {
    const int64_t start = inner_rows_ == 0
                              ? row * row_stride_
                              : row / inner_rows_ * outer_stride_ + row % inner_rows_ * row_stride_;
    return data_ + start + col * col_stride_;
  }

 protected:
  int64_t col_stride_ = 0;

 private:
  std::shared_ptr<const void> joined_list_;
  std::byte* data_ = nullptr;
  bool present_;
  DType dtype_;
  int64_t cols_ = 0;
  int64_t inner_rows_ = 0;  // the middle dim of three
  int64_t outer_stride_ = 0;
  int64_t row_stride_ = 0;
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
