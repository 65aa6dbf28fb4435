// The kernels of pack(), unpack() and dequantize(), on the same decoders as the products.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/views.h"
#include "core/weight_kernels.h"
#include "cpu/gemm/awq_words.h"
#include "cpu/gemm/float_rows.h"
#include "cpu/gemm/from_fast.h"
#include "cpu/gemm/matrix.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {
namespace {

// Whole blocks of every format, and little enough to stay in the cache.
constexpr int64_t kPackingDepth = 256;

template <class Visit>
void for_each_matrix(const Tensor& source, const Tensor& target, Visit visit) {
  if (source.numel() == 0) return;
  for (int64_t index = 0; index < matrix_count(source); ++index) {
    visit(joined(matrix_at(source, index)), matrix_at(target, index));
  }
}

/// Runs visit(first row, a scratch) for each panel of `rows`.
template <class Visit>
void for_each_panel(Range rows, int64_t depth, Visit visit) {
  const Chunks chunks(ceil_div(rows.size(), kPanelRows), depth * kPanelRows,
                      current_settings().threads);
  workers::run_tasks(chunks.size(), [&](int64_t task, Worker& worker) {
    for (int64_t panel = chunks[task].begin; panel < chunks[task].end; ++panel) {
      visit(rows.begin + panel * kPanelRows, worker.scratch());
    }
  });
}

void pack_matrix(const Tensor& source, const Tensor& target, const kernel::OnRead& on_read) {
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
    for_each_panel({first, end}, depth, [&](int64_t row, Scratch& scratch) {
      PrefetchCursor cursor;
      const Range next{row + kPanelRows, std::min(row + 2 * kPanelRows, end)};
      const PrefetchShare prefetch = side_by_side(matrix.locate(next, {0, depth}, cursor));
      std::byte* panel = target.bytes() + row / kPanelRows * target.stride(0);
      if (target.layout() == Layout::Packed) {
        return matrix.repack(scratch, row, {0, depth}, panel, prefetch);
      }
      Scratch::Frame frame(scratch);
      kernels_for(matrix.format, Layout::Fast)
          .from_compact(matrix.piece(frame, row, {0, depth}, {}), panel, prefetch);
    });
    if (on_read) on_read(source.slice(0, first, end));
  }
}

/// One row's share of one block of a panel.
void gather_block(const std::byte* block, int64_t row, PanelFields fields, int row_bytes,
                  std::byte* out) {
  const int words_end = row_bytes - fields.tail_bytes;
  for (int64_t offset = 0; offset < row_bytes;) {
    const int64_t bytes = offset < fields.head_bytes ? fields.head_bytes
                          : offset < words_end       ? fields.word_bytes
                                                     : fields.tail_bytes;
    const std::byte* field = block + offset * kPanelRows + row * bytes;
    // A constant size makes the usual case one move.
    bytes == 4 ? std::memcpy(out + offset, field, 4) : std::memcpy(out + offset, field, bytes);
    offset += bytes;
  }
}

void unpack_awq(const Matrix& matrix, const Tensor& target) {
  for_each_panel({0, matrix.rows}, matrix.cols, [&](int64_t first, Scratch&) {
    const std::byte* panel = matrix.data + first / kPanelRows * matrix.row_stride;
    for (int64_t row = first; row < std::min(first + kPanelRows, matrix.rows); row += 8) {
      for (int64_t col = 0; col < matrix.cols; col += 8) {
        uint32_t words[8];
        for (int64_t index = 0; index < 8; ++index) {
          std::memcpy(&words[kAwqNibbleOfRow.at(index)],
                      panel + col / 2 * kPanelRows + 4 * (row - first + index), 4);
        }
        transpose_nibbles(words);
        std::memcpy(target.bytes() + row / 8 * target.stride(0) + 4 * col, words, sizeof words);
      }
    }
  });
}

void unpack_matrix(const Tensor& source, const Tensor& target) {
  const Matrix matrix(source);
  if (matrix.format == DType::INT4_AWQ) return unpack_awq(matrix, target);
  const PanelFields fields = kernels_for(matrix.format, matrix.layout).fields;
  const int block_bytes = panel_block_row_bytes(matrix.format, matrix.layout);
  const int64_t blocks = ceil_div(matrix.cols, panel_block_values(matrix.format));
  const int64_t row_bytes = Storage{matrix.format}.value_bytes({matrix.cols});
  for_each_panel({0, matrix.rows}, matrix.cols, [&](int64_t first, Scratch& scratch) {
    Scratch::Frame frame(scratch);
    std::byte* padded_row = frame.take(blocks * block_bytes);
    const std::byte* panel = matrix.data + first / kPanelRows * matrix.row_stride;
    for (int64_t row = first; row < std::min(first + kPanelRows, matrix.rows); ++row) {
      for (int64_t block = 0; block < blocks; ++block) {
        gather_block(panel + block * matrix.col_stride, row - first, fields, block_bytes,
                     padded_row + block * block_bytes);
      }
      std::byte* stored = target.bytes() + row * target.stride(0);
      if (matrix.layout == Layout::Packed) std::memcpy(stored, padded_row, row_bytes);
      for (int64_t block = 0; matrix.layout == Layout::Fast && block < blocks; ++block) {
        restore_block(matrix.format, padded_row + block * block_bytes,
                      stored + block * target.stride(1));
      }
    }
  });
}

void dequantize_matrix(const Tensor& source, const Tensor& target) {
  const Matrix matrix(source);
  const int64_t depth = padded(matrix.cols);
  auto* out = target.data<float>();
  for_each_panel({0, matrix.rows}, depth, [&](int64_t row, Scratch& scratch) {
    for (int64_t first = 0; first < depth; first += kPackingDepth) {
      Scratch::Frame frame(scratch);
      auto* columns = frame.take<float>(kPackingDepth * kPanelRows);
      const PanelPiece piece =
          matrix.piece(frame, row, {first, std::min(first + kPackingDepth, depth)}, {});
      kernels_for(matrix.format, matrix.layout)
          .to_float(piece, reinterpret_cast<std::byte*>(columns), {});
      const int64_t count = std::min(kPackingDepth, matrix.cols - first);
      for (int64_t index = 0; index < std::min<int64_t>(kPanelRows, matrix.rows - row); ++index) {
        float* values = out + (row + index) * matrix.cols + first;
        for (int64_t col = 0; col < count; ++col) values[col] = columns[col * kPanelRows + index];
      }
    }
  });
}

void run_pack(const Tensor& weight, const Tensor& packed, const kernel::OnRead& on_read) {
  for_each_matrix(weight, packed, [&](const Tensor& source, const Tensor& target) {
    pack_matrix(source, target, on_read);
  });
}

template <auto Convert>
void run_on_matrices(const Tensor& source, const Tensor& target) {
  for_each_matrix(source, target, Convert);
}

const RegisterKernel<kernel::Pack> kPack({.run = run_pack});
const RegisterKernel<kernel::Unpack> kUnpack({.run = run_on_matrices<unpack_matrix>});
const RegisterKernel<kernel::Dequantize> kDequantize({.run = run_on_matrices<dequantize_matrix>});

}  // namespace
}  // namespace moemesh::cpu
