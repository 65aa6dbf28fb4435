#include "cpu/ops/evaluate.h"

#include <array>
#include <numeric>

#include "core/check.h"

namespace moemesh::cpu {

// The summed dims go last, so that a sum is one row, whatever the threads.
void evaluate(Team& team, Formula formula, std::initializer_list<Tensor> operands,
              const Dims& shape, Tensor out, double divisor) {
  if (out.numel() == 0) return;
  while (out.shape().size() < shape.size()) out = out.unsqueeze(0);
  Dims order;
  size_t kept = 0;
  for (int dim = 0; dim < out.ndim(); ++dim) {
    order.insert_at(out.size(dim) == shape[dim] ? kept++ : dim, dim);
  }
  const bool sums = kept < shape.size();
  SmallVector<Tensor, kMostOperands> arranged;
  for (const Tensor& operand : operands) {
    arranged.push_back(sums ? permuted(operand.broadcast_to(shape), order)
                            : operand.broadcast_to(shape));
  }
  if (sums) out = permuted(out, order);
  const int64_t length = checked_numel(shape) / out.numel();

  const auto run_piece = [&](const Piece& piece, Scratch::Frame& frame) {
    std::array<const float*, kMostOperands> values{};
    for (size_t index = 0; index < arranged.size(); ++index) {
      values.at(index) = as_floats(frame, piece.of(arranged[index])).data<float>();
    }
    const Tensor totals = piece.of(out);
    const int64_t count = totals.numel();
    write_floats(frame, totals, [&](float* results) {
      const float* terms = values[0];
      if (formula != nullptr) {
        float* computed = sums ? frame.take<float>(count * length) : results;
        formula(values.data(), count * length, computed);
        if (!sums && divisor == 1) return;
        terms = computed;
      }
      // A float32 running sum would stop growing on a long row.
      for (int64_t row = 0; row < count; ++row, terms += length) {
        results[row] = static_cast<float>(std::accumulate(terms, terms + length, 0.0) / divisor);
      }
    });
  };
  for_each_piece(team, arranged[0].shape(), static_cast<int>(kept), run_piece);
}

}  // namespace moemesh::cpu
