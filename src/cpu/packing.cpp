// pack() and dequantize(), which run on the same decoders as the products.
#include <algorithm>
#include <functional>
#include <numeric>

#include "core/check.h"
#include "cpu/float_rows.h"
#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "cpu/scratch.h"
#include "cpu/tasks.h"
#include "cpu/thread_pool.h"
#include "moemesh/runtime.h"
#include "moemesh/weights.h"

namespace moemesh {
namespace cpu {
namespace {

// Whole blocks of every format, and little enough to stay in the cache.
constexpr int64_t kPackingDepth = 256;

void require_weight(const char* function, const Tensor& weight, int least_dims) {
  if (weight.is_distributed() || weight.ndim() < least_dims || !weight.defined() ||
      !is_weight_format(weight.dtype()) || weight.device() != Device{}) {
    fail(
        "{}: w must be float or quantised weights of {} or more dims, in one piece on the CPU; got "
        "{} on {}",
        function, least_dims, describe(weight), device_name(weight.device()));
  }
}

using MatrixPair = std::function<void(const Tensor& source, const Tensor& target)>;

void for_each_matrix(const Tensor& source, const Tensor& target, const MatrixPair& visit) {
  if (source.numel() == 0) return;
  if (source.ndim() == 2) return visit(source.is_list() ? source.clone() : source, target);
  for (int64_t index = 0; index < source.size(0); ++index) {
    for_each_matrix(source.select(0, index), target.select(0, index), visit);
  }
}

void pack_matrix(const Tensor& source, const Tensor& target, const PackOptions& options) {
  constexpr int64_t kStepBytes = 8 << 20;
  const Matrix matrix(source);
  const int64_t depth = padded(matrix.cols);
  // A band of a column-major matrix would touch all of its pages, so that is read in one step.
  const int64_t unit = std::lcm(source.granule(0), int64_t{kPanelRows});
  const int64_t step =
      matrix.is_column_major()
          ? matrix.rows
          : round_up(1 + kStepBytes / panel_bytes(matrix.format, depth) * kPanelRows, unit);
  for (int64_t first = 0; first < matrix.rows; first += step) {
    const int64_t end = std::min(first + step, matrix.rows);
    const Chunks chunks(ceil_div(end - first, kPanelRows), depth, num_threads());
    parallel_for(chunks.size(), [&](int64_t chunk) {
      for (int64_t panel = chunks[chunk].begin; panel < chunks[chunk].end; ++panel) {
        const int64_t row = first + panel * kPanelRows;
        PrefetchCursor cursor;
        matrix.repack(row, {0, depth}, target.bytes() + row / kPanelRows * target.stride(0),
                      matrix.locate({row + kPanelRows, std::min(row + 2 * kPanelRows, end)},
                                    {0, depth}, cursor));
      }
    });
    const Tensor piece = source.slice(0, first, end);
    if (piece.scales().defined()) target.slice(0, first, end).scales().copy_from(piece.scales());
    if (options.on_read) options.on_read(piece);
  }
}

void dequantize_matrix(const Tensor& source, const Tensor& target) {
  const Matrix matrix(source);
  const int64_t depth = padded(matrix.cols);
  auto* out = target.data<float>();
  parallel_for(ceil_div(matrix.rows, kPanelRows), [&](int64_t panel) {
    const int64_t row = panel * kPanelRows;
    thread_local Scratch scratch;
    auto* columns = scratch.reserve<float>(kPackingDepth * kPanelRows);
    for (int64_t first = 0; first < depth; first += kPackingDepth) {
      const PanelPiece piece =
          matrix.piece(row, {first, std::min(first + kPackingDepth, depth)}, {});
      kernels_for(matrix.format).to_float(piece, reinterpret_cast<std::byte*>(columns), {});
      const int64_t count = std::min(kPackingDepth, matrix.cols - first);
      for (int64_t index = 0; index < std::min<int64_t>(kPanelRows, matrix.rows - row); ++index) {
        float* values = out + (row + index) * matrix.cols + first;
        for (int64_t col = 0; col < count; ++col) values[col] = columns[col * kPanelRows + index];
      }
    }
  });
}

}  // namespace
}  // namespace cpu

Tensor pack(const Tensor& weight, const PackOptions& options) {
  cpu::require_weight("pack", weight, 2);
  if (weight.layout() == Layout::Packed) return weight;
  Tensor packed = Tensor::empty_like(weight, Layout::Packed);
  cpu::for_each_matrix(weight, packed, [&](const Tensor& source, const Tensor& target) {
    cpu::pack_matrix(source, target, options);
  });
  return packed;
}

Tensor dequantize(const Tensor& weight) {
  cpu::require_weight("dequantize", weight, 1);
  if (weight.ndim() == 1) return dequantize(weight.unsqueeze(0)).select(0, 0);
  Tensor values = Tensor::empty(weight.shape(), DType::Float32);
  cpu::for_each_matrix(weight, values, cpu::dequantize_matrix);
  return values;
}

}  // namespace moemesh
