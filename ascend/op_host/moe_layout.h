// Which strides of the experts' matrices the Cube can read in place.
#pragma once

#include <cstdint>

#include "../op_kernel/moe_enums.h"
#include "moe_limits.h"

namespace moe_ascend {

// As both strides within a matrix, this says that it lies in Order::kFractal.
constexpr int64_t kFractalStride = -1;

// [experts, out, in], with strides that count elements.
struct Matrices {
  int64_t experts, out, in;
  int64_t expert_stride, out_stride, in_stride;

  bool is_fractal() const { return out_stride == kFractalStride && in_stride == kFractalStride; }

  // The elements from the first to the last.
  int64_t span() const {
    if (is_fractal()) return (experts - 1) * expert_stride + out * in;
    return 1 + (experts - 1) * expert_stride + (out - 1) * out_stride + (in - 1) * in_stride;
  }

  // The distance between stored rows, or 0 if the matrices do not lie in this order.
  int64_t pitch(Order order) const {
    if (order == Order::kUnreadable || (experts > 1 && expert_stride < 0)) return 0;
    if (is_fractal() != (order == Order::kFractal)) return 0;
    if (is_fractal()) return out % kStripColumns == 0 && in % kStripColumns == 0 ? out : 0;
    const bool by_row = order == Order::kByRow;
    const int64_t step = order == Order::kInterleaved ? 2 : 1;
    const int64_t length = by_row ? in : out;
    if (length > 1 && (by_row ? in_stride : out_stride) != step) return 0;
    const int64_t found = (by_row ? out : in) == 1 ? step * length
                          : by_row                 ? out_stride
                                                   : in_stride;
    return found >= step * length && found <= kMaxRowLength ? found : 0;
  }
};

// One order serves gate and up.
inline Order order_of(const Matrices& gate, const Matrices& up) {
  auto order = Order::kByRow;
  while (order != Order::kUnreadable && (gate.pitch(order) == 0 || up.pitch(order) == 0)) {
    order = static_cast<Order>(static_cast<int>(order) + 1);
  }
  const bool alike = gate.pitch(order) == up.pitch(order) &&
                     (up.experts == 1 || gate.expert_stride == up.expert_stride);
  return order != Order::kInterleaved || alike ? order : Order::kUnreadable;
}

inline Order order_of(const Matrices& alone) {
  const Order order = order_of(alone, alone);
  return order == Order::kInterleaved ? Order::kUnreadable : order;
}

}  // namespace moe_ascend
