#include "cpu/ops/evaluate.h"

#include <array>
#include <numeric>

#include "core/check.h"

namespace moemesh::cpu {
namespace {

/// The values of a formula, in the order of its operands.
struct Terms {
  Formula formula;
  std::array<Flat, kMostOperands> operands = {};

  void compute(Scratch::Frame& frame, Range values, float* results) const {
    std::array<const float*, kMostOperands> given{};
    for (size_t index = 0; index < kMostOperands && operands[index].present(); ++index) {
      given[index] = operands[index].read(frame, values);
    }
    formula(given.data(), values.size(), results);
  }

  const float* read(Scratch::Frame& frame, Range values) const {
    if (formula == nullptr) return operands[0].read(frame, values);
    auto* results = frame.take<float>(values.size());
    compute(frame, values, results);
    return results;
  }

  /// Each of `sums` is `length` terms. A float32 running sum would stop growing on a long row.
  void add_up(Worker& worker, Range sums, int64_t length, double divisor, float* results) const {
    if (length <= kValuesPerPiece) {
      Scratch::Frame frame(worker.scratch());
      const float* terms = read(frame, {sums.begin * length, sums.end * length});
      for (int64_t row = 0; row < sums.size(); ++row, terms += length) {
        results[row] = static_cast<float>(std::accumulate(terms, terms + length, 0.0) / divisor);
      }
      return;
    }
    double total = 0;
    for (int64_t first = sums.begin * length; first < sums.end * length; first += kValuesPerPiece) {
      worker.poll();
      Scratch::Frame frame(worker.scratch());
      const Range piece{first, std::min(first + kValuesPerPiece, sums.end * length)};
      const float* terms = read(frame, piece);
      total = std::accumulate(terms, terms + piece.size(), total);
    }
    *results = static_cast<float>(total / divisor);
  }
};

}  // namespace

// The summed dims go last, so that a sum is one row, whatever the threads.
void evaluate(Plan& plan, Formula formula, std::initializer_list<Tensor> operands,
              const Dims& shape, Tensor out, double divisor) {
  if (out.numel() == 0) return;
  while (out.shape().size() < shape.size()) out = out.unsqueeze(0);
  Dims order;
  size_t kept = 0;
  for (int dim = 0; dim < out.ndim(); ++dim) {
    order.insert_at(out.size(dim) == shape[dim] ? kept++ : dim, dim);
  }
  Terms terms{formula};
  std::ranges::transform(operands, terms.operands.begin(), [&](const Tensor& operand) {
    return Flat(permuted(operand.broadcast_to(shape), order));
  });
  const Flat totals(permuted(out, order));
  const int64_t length = checked_numel(shape) / out.numel();
  const bool adds_up = kept < shape.size() || formula == nullptr || divisor != 1;
  plan_pieces(plan, out.numel(), length, [=](Range piece, Worker& worker) {
    Scratch::Frame frame(worker.scratch());
    totals.write(frame, piece, [&](float* results) {
      adds_up ? terms.add_up(worker, piece, length, divisor, results)
              : terms.compute(frame, piece, results);
    });
  });
}

}  // namespace moemesh::cpu
