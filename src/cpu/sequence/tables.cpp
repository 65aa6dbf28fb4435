// take_rows, set_rows, and what recurrent ops share with them.
#include "cpu/sequence/tables.h"

#include <algorithm>
#include <cmath>

#include "core/formats.h"
#include "core/registry.h"
#include "cpu/quantize/quantize_blocks.h"

namespace moemesh::cpu {
namespace {

// A long row, such as a recurrent state, is shared out in pieces.
constexpr int64_t kRowPiece = 8192;

/// Adds a stage that calls visit(the row's part, its columns, room for their floats). A table's row
/// has `parts` of `cols` values. Tasks take all `count` rows, so equal indices are met in order.
template <class Visit>
void plan_row_pieces(Plan& plan, const Tensor& rows, Visit visit) {
  const int64_t count = rows.size(0);
  const int64_t cols = rows.size(-1);
  // Many rows are shared out by narrower pieces, down to a few cache lines.
  const int64_t width = std::clamp(padded(kRowPiece / count), int64_t{128}, kRowPiece);
  const int64_t pieces = ceil_div(cols, width);
  plan.chunks(rows.numel() / count / cols * pieces, count * std::min(width, cols),
              [=](Range range, Scratch& scratch) {
                Scratch::Frame frame(scratch);
                auto* values = frame.take<float>(width);
                for (int64_t row = 0; row < count; ++row) {
                  for (int64_t piece = range.begin; piece < range.end; ++piece) {
                    const int64_t first = piece % pieces * width;
                    visit(row, piece / pieces, Range{first, std::min(first + width, cols)}, values);
                  }
                }
              });
}

int64_t parts_of_row(const Tensor& rows) { return rows.numel() / rows.size(0) / rows.size(-1); }

void plan_index_check(Plan& plan, const Tensor& indices, int64_t rows) {
  plan.step([=, list = Indices(indices)] {
    for (int64_t place = 0; place < list.cols(); ++place)
      static_cast<void>(list.checked("indices", 0, place, rows));
  });
}

void plan_take_rows(Plan& plan, const Tensor& table, const Tensor& indices, const Tensor& rows) {
  plan_index_check(plan, indices, table.size(0));
  if (rows.numel() == 0) return;
  plan_row_pieces(
      plan, rows,
      [from = FloatRows(table), list = Indices(indices), to = FloatRows(rows),
       parts = parts_of_row(rows)](int64_t row, int64_t part, Range cols, float* values) {
        from.read(list.at(0, row) * parts + part, cols.begin, cols.size(), values);
        to.write(row * parts + part, cols.begin, cols.size(), values);
      });
}

/// A block with a value that is not finite becomes NaN, as its scale does.
void encode_blocks(DType format, const float* values, Range cols, const StridedRows& table,
                   int64_t row) {
  const BlockEncoder encode = block_encoder(format);
  for (int64_t first = cols.begin; first < cols.end; first += kDepthUnit, values += kDepthUnit) {
    auto* block = reinterpret_cast<uint8_t*>(table.address(row, first / kDepthUnit));
    const auto is_special = [](float value) { return !std::isfinite(value); };
    if (std::count_if(values, values + kDepthUnit, is_special) == 0) {
      encode(values, block, nullptr);
    } else {
      std::fill_n(block, format_of(format).block_bytes, 0xff);
    }
  }
}

void plan_set_rows(Plan& plan, const Tensor& table, const Tensor& indices, const Tensor& rows,
                   const Tensor& out) {
  plan_index_check(plan, indices, table.size(0));
  plan_table_copy(plan, table, out);
  if (rows.numel() == 0) return;
  plan_row_pieces(
      plan, rows,
      [from = FloatRows(rows), list = Indices(indices), to = FloatRows(out),
       parts = parts_of_row(rows)](int64_t row, int64_t part, Range cols, float* values) {
        from.read(row * parts + part, cols.begin, cols.size(), values);
        const int64_t target = list.at(0, row) * parts + part;
        if (!is_float(to.dtype())) return encode_blocks(to.dtype(), values, cols, to, target);
        to.write(target, cols.begin, cols.size(), values);
      });
}

const RegisterKernel<kernel::TakeRows> kTakeRowsKernel({.plan = plan_take_rows});
const RegisterKernel<kernel::SetRows> kSetRowsKernel({.plan = plan_set_rows});

}  // namespace

void plan_table_copy(Plan& plan, const Tensor& table, const Tensor& out) {
  if (table.numel() == 0) return;
  const auto differ = [from = Indirect::address_of(table), to = Indirect::address_of(out)] {
    return int64_t{from.get() != to.get() ? 1 : 0};
  };
  plan.stage({1, true, differ}, [=](int64_t, Worker&) { out.copy_from(table); });
}

StatePlaces::StatePlaces(Plan& plan, const Tensor& state, const StateRows& rows, int64_t sequences,
                         const Tensor& out)
    : sources_(rows.sources),
      targets_(rows.destinations),
      snapshots_(rows.destinations.defined() ? rows.destinations.size(0) : 1),
      cross_(plan.take<bool>(1)),
      writers_(plan.take<int64_t>(state.size(0))) {
  plan.step([*this, sequences, count = state.size(0)] { check(sequences, count); });
  plan_table_copy(plan, state, out);
}

void StatePlaces::check(int64_t sequences, int64_t rows) const {
  std::fill_n(writers_.get(), rows, -1);
  bool& cross = *cross_.get() = false;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    if (sources_.present()) static_cast<void>(sources_.checked("sources", 0, sequence, rows));
    cross |= writers_[source(sequence)] >= 0;
    for (int64_t back = 0; back < snapshots_; ++back) {
      const int64_t row = targets_.present()
                              ? targets_.checked("destinations", back, sequence, rows, -1)
                              : source(sequence);
      if (row >= 0 && std::exchange(writers_[row], sequence) >= 0) {
        fail("two states would be written to row {} of state; give each its own in destinations",
             row);
      }
    }
  }
}

}  // namespace moemesh::cpu
