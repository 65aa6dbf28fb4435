#include "cpu/gemm/linear.h"

#include <functional>

#include "cpu/gemm/selection.h"

namespace moemesh::cpu {

void linear(Team& team, const Tensor& x, const Matrix& weight, const Tensor& out) {
  if (out.numel() == 0) return;
  const FloatRows inputs(x);
  const FloatRows outputs(out);
  const auto select = weight.turned ? select_transposed_gemm : select_gemm;
  PreparedRows prepared(select({weight.format, weight.layout}, x.dtype(), team.settings()),
                        weight.cols);
  const int64_t round = tokens_per_round(x.size(0), prepared.stride);
  for (int64_t first = 0; first < x.size(0); first += round) {
    const int64_t count = std::min(round, x.size(0) - first);
    Scratch::Frame frame(team.scratch());
    prepared.data = frame.take(count * prepared.stride);
    for_chunks(team, count, weight.cols,
               [&](Range rows, Team& alone) { prepared.fill(alone, rows, inputs, first); });
    Batches batches(frame, 1, count);
    batches.add(0, {0, count});
    multiply_batches(
        team, batches, weight.cols, [&](int64_t) -> const Matrix& { return weight; }, prepared,
        std::identity(), outputs, [first](int64_t place) { return first + place; });
  }
}

}  // namespace moemesh::cpu
