// What the general ops share. They see a tensor as one run of values in row-major order, and take
// it in cache-sized pieces, so that strides, dtypes and threads are dealt with once.
#pragma once

#include "core/row_copy.h"
#include "core/views.h"
#include "workers/kernels.h"

namespace moemesh::cpu {

/// Three float32 operands of this many values stay in a core's L2 cache.
inline constexpr int64_t kValuesPerPiece = 16384;

/// Adds a stage that runs body(range, worker) over `count` items of `values` values, in pieces.
template <class Body>
void plan_pieces(Plan& plan, int64_t count, int64_t values, Body body) {
  const int64_t each = std::max<int64_t>(kValuesPerPiece / std::max<int64_t>(values, 1), 1);
  plan.stage({(count + each - 1) / each, count * values <= kValuesPerPiece},
             [=](int64_t piece, Worker& worker) {
               body(Range{piece * each, std::min((piece + 1) * each, count)}, worker);
             });
}

/// A plan's tensor, as values of type T.
class Flat {
 public:
  Flat() = default;
  /// `seen_as` is the dtype of T. No tensor gives values that are not present().
  explicit Flat(const Tensor& tensor, DType seen_as = DType::Float32);

  [[nodiscard]] bool present() const { return data_.slot != nullptr; }

  /// Those values, dense and aligned: in place if they lie so, else in `frame`.
  template <class T = float>
  const T* read(Scratch::Frame& frame, Range values) const {
    if (const T* in_place = dense<T>(values)) return in_place;
    T* copy = frame.take<T>(values.size());
    transfer(values, reinterpret_cast<std::byte*>(copy), /*is_write=*/false);
    return copy;
  }

  /// Lets `fill` write those values.
  template <class T = float, class Fill>
  void write(Scratch::Frame& frame, Range values, const Fill& fill) const {
    if (T* in_place = dense<T>(values)) return fill(in_place);
    T* copy = frame.take<T>(values.size());
    fill(copy);
    transfer(values, reinterpret_cast<std::byte*>(copy), /*is_write=*/true);
  }

  /// Copies between those values and a dense run of them.
  void transfer(Range values, std::byte* run, bool is_write) const;

 private:
  template <class T>
  [[nodiscard]] T* dense(Range values) const {
    std::byte* first = data_.get();
    if (!is_dense_ || reinterpret_cast<uintptr_t>(first) % alignof(T) != 0) return nullptr;
    return reinterpret_cast<T*>(first) + values.begin;
  }

  Address<> data_;
  ItemOrder order_;
  DType dtype_ = DType::Float32;
  DType seen_as_ = DType::Float32;
  bool is_dense_ = false;
};

}  // namespace moemesh::cpu
