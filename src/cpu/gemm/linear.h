#pragma once

#include <algorithm>

#include "cpu/gemm/prepared.h"
#include "cpu/gemm/tasks.h"

namespace moemesh::cpu {

/// out[M, N] = x[M, K] times the transpose of weight[N, K], summed in float32 or exact integers.
/// x and out are float tensors of any strides. The caller has checked the shapes.
void linear(Team& team, const Tensor& x, const Matrix& weight, const Tensor& out);

/// For each place of each batch, multiplies row input_of(place) of `inputs` by matrix_of(expert),
/// which has `depth` columns, into row output_of(place) of `out`, which is like FloatRows.
template <class MatrixOf, class InputOf, class Out, class OutputOf>
void multiply_batches(Team& team, const Batches& batches, int64_t depth, MatrixOf matrix_of,
                      const PreparedRows& inputs, InputOf input_of, const Out& out,
                      OutputOf output_of) {
  if (batches.list.empty()) return;
  Scratch::Frame frame(team.scratch());
  const std::span<const Task> tasks = cut_tasks(frame, batches, out.cols(), depth, team.size(),
                                                matrix_of(batches.list[0].expert).row_unit());
  const auto run_task = [&](int64_t index, Team& alone) {
    const Range rows = tasks[index].rows;
    const auto [expert, places] = batches.list[tasks[index].batch];
    Scratch::Frame own(alone.scratch());
    const int64_t stride = output_stride(rows.size());
    const Sums sums{take_task_sums(own, places.size() * stride), stride};
    inputs.multiply_by(
        alone, matrix_of(expert), rows, places.size(),
        [&, first = places.begin](int64_t token) { return input_of(first + token); }, sums);
    for (int64_t token = 0; token < places.size(); ++token) {
      out.write(output_of(places.begin + token), rows.begin,
                std::min(rows.end, out.cols()) - rows.begin, sums.row(token));
    }
  };
  team.for_each(std::ssize(tasks), run_task, is_brief(batches, padded(out.cols()) * padded(depth)));
}

}  // namespace moemesh::cpu
