#pragma once

#include <initializer_list>

#include "cpu/ops/flat.h"

namespace moemesh::cpu {

inline constexpr size_t kMostOperands = 3;

/// Writes `count` results from as many values of each operand.
using Formula = void (*)(const float* const* operands, int64_t count, float* results);

/// The Formula of a function of one, two or three floats.
template <auto Function>
void for_each_value(const float* const* operands, int64_t count, float* results) {
  const float* const first = operands[0];
  const float* const second = operands[1];
  const float* const third = operands[2];
  for (int64_t index = 0; index < count; ++index) {
    if constexpr (requires { Function(0.0F); }) {
      results[index] = Function(first[index]);
    } else if constexpr (requires { Function(0.0F, 0.0F); }) {
      results[index] = Function(first[index], second[index]);
    } else {
      results[index] = Function(first[index], second[index], third[index]);
    }
  }
}

/// Evaluates `formula`, or with null takes the one operand, in all of `shape`. The operands and
/// `out` broadcast to that. Where `out` repeats, it gets the sum over `divisor`, rounded once.
/// Without an `out` nothing is done.
void evaluate(Plan& plan, Formula formula, std::initializer_list<Tensor> operands,
              const Dims& shape, Tensor out, double divisor = 1);

}  // namespace moemesh::cpu
