#include "cpu/linear.h"

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/prepared.h"
#include "cpu/tasks.h"
#include "cpu/thread_pool.h"
#include "moemesh/runtime.h"

namespace moemesh::cpu {

void linear(const Tensor& x, const Tensor& weight, const Tensor& out) {
  if (out.numel() == 0) return;
  const Tensor whole_weight = weight.is_list() ? weight.clone() : weight;
  const Matrix matrix(whole_weight);
  const FloatRows inputs(x);
  const FloatRows outputs(out);
  const int threads = num_threads();

  PreparedRows prepared(select_gemm(matrix.format, x.dtype()), matrix.cols);
  const int64_t round = tokens_per_round(x.size(0), prepared.stride);
  Workspace workspace;
  prepared.data = workspace.reserve(round * prepared.stride);

  for (int64_t first = 0; first < x.size(0); first += round) {
    const int64_t count = std::min(round, x.size(0) - first);
    const Chunks chunks(count, matrix.cols, threads);
    parallel_for(chunks.size(),
                 [&](int64_t chunk) { prepared.fill(chunks[chunk], inputs, first); });

    std::vector<Batch> batches;
    add_batches(0, {0, count}, batches);
    const std::vector<Task> tasks = cut_tasks(batches, matrix.rows, matrix.cols, threads);
    parallel_for(std::ssize(tasks), [&](int64_t index) {
      const Range rows = tasks[index].rows;
      const Range tokens = batches[tasks[index].batch].tokens;
      const int64_t stride = output_stride(rows.size());
      thread_local Scratch scratch;
      auto* sums = scratch.reserve<float>(tokens.size() * stride);
      prepared.multiply_by(
          matrix, rows, tokens.size(), [&](int64_t token) { return tokens.begin + token; }, sums,
          stride);
      for (int64_t token = 0; token < tokens.size(); ++token) {
        outputs.write(first + tokens.begin + token, rows.begin,
                      std::min(rows.end, matrix.rows) - rows.begin, sums + token * stride);
      }
    });
  }
}

}  // namespace moemesh::cpu
