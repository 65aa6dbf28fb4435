#include "cpu/gemm/outer_sum.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/gemm/selection.h"

namespace moemesh::cpu {
namespace {

constexpr int64_t kMostWaveRows = 1024;
// A tile of the result, whose sums stay in the second-level cache.
constexpr int64_t kTileRows = 192;
constexpr int64_t kTileCols = 160;

/// Columns `cols` of `source`, which is `depth` rows deep, become the rows of `target`.
void transpose_columns(Sums source, int64_t depth, Range cols, Sums target) {
  const RepackFunction transpose = kernels_for(DType::Float32).repack_rows;
  alignas(64) std::byte square[kPanelRows][4 * kPanelRows];
  for (int64_t first = 0; first < depth; first += kPanelRows) {
    for (int64_t col = 0; col < cols.size(); col += kPanelRows) {
      transpose(reinterpret_cast<const std::byte*>(source.row(first) + cols.begin + col),
                4 * source.stride, kPanelRows, square[0], {});
      for (int64_t index = 0; index < kPanelRows; ++index) {
        std::memcpy(target.row(col + index) + first, square[index], sizeof square[index]);
      }
    }
  }
}

}  // namespace

Waves::Waves(Plan& plan, int64_t matrices, int64_t most_tokens, PlacesOf places_of)
    : matrices_(matrices),
      most_tokens_(most_tokens),
      most_padded_tokens_((most_tokens + (kDepthUnit - 1) * std::min(matrices, most_tokens)) /
                          kDepthUnit * kDepthUnit),
      most_rows_(std::min(most_padded_tokens_, kMostWaveRows)),
      places_of_(std::move(places_of)),
      stretches_(plan.take<Stretch>(matrices)),
      place_at_(plan.take<int64_t>(most_rows_)) {}

void Waves::plan_each(Plan& plan, const std::function<void()>& add_stages) {
  // A wave ends only for a stretch that does not fit, so any two in a row are more than full.
  const int64_t full = ceil_div(most_padded_tokens_, kMostWaveRows);
  const int64_t waves = std::max<int64_t>(matrices_ == 1 ? full : 2 * full - 1, 1);
  plan.step([this] { next_matrix_ = tokens_done_ = 0; });
  for (int64_t wave = 0; wave < waves; ++wave) {
    plan.step([this] { advance(); });
    add_stages();
  }
}

void Waves::advance() {
  count_ = rows_ = 0;
  while (next_matrix_ < matrices_) {
    const Range places = places_of_(next_matrix_);
    const int64_t tokens = std::min(places.size() - tokens_done_, most_rows_);
    if (rows_ + tokens > most_rows_) return;
    int64_t* const first = place_at_.get() + rows_;
    std::iota(first, first + tokens, places.begin + tokens_done_);
    std::fill(first + tokens, first + padded(tokens), -1);
    const bool is_last = tokens_done_ + tokens == places.size();
    stretches_[count_++] = {next_matrix_, {rows_, rows_ + tokens}, tokens_done_ == 0, is_last};
    rows_ += padded(tokens);
    tokens_done_ = is_last ? 0 : tokens_done_ + tokens;
    next_matrix_ += is_last ? 1 : 0;
  }
}

void Waves::plan_rows(Plan& plan, int64_t values,
                      std::function<void(Scratch&, int64_t, int64_t)> fill) const {
  constexpr int64_t kTaskRows = 8;
  plan.stage({most_rows_ / kTaskRows, Chunks(most_rows_, values, 1).tasks().are_brief,
              [this] { return rows_ / kTaskRows; }},
             [this, fill = std::move(fill)](int64_t task, Worker& worker) {
               for (int64_t row = task * kTaskRows; row < (task + 1) * kTaskRows; ++row) {
                 fill(worker.scratch(), row, place_at_[row]);
               }
             });
}

OuterSums::OuterSums(Plan& plan, const Waves& waves, SumRows left, SumRows right, const Tensor& out)
    : waves_(waves),
      left_(left),
      right_(right),
      out_(out),
      rows_(out.numel() > 0 ? out.size(-2) : 0),
      totals_(plan, waves.may_continue() ? rows_ : 0, padded(out_.cols())) {}

void OuterSums::plan_wave(Plan& plan) const {
  if (rows_ == 0) return;
  // A task transposes its rows' factors once, so it takes all the columns that the threads allow.
  const int64_t bands = ceil_div(rows_, kTileRows);
  const int64_t tiles = ceil_div(out_.cols(), kTileCols);
  const int64_t task_cols =
      kTileCols * ceil_div(tiles, ceil_div(4 * int64_t{plan.threads()}, bands));
  const int64_t parts = ceil_div(out_.cols(), task_cols);
  const bool are_brief =
      is_brief(waves_.matrices(), waves_.most_rows(), padded(rows_) * padded(out_.cols()));
  plan.stage({waves_.matrices() * bands * parts, are_brief,
              [this, bands, parts] { return std::ssize(waves_.stretches()) * bands * parts; }},
             [this, bands, parts, task_cols](int64_t task, Worker& worker) {
               const int64_t row = task / parts % bands * kTileRows;
               const int64_t col = task % parts * task_cols;
               add(worker.scratch(), waves_.stretches()[task / parts / bands],
                   {row, std::min(row + kTileRows, rows_)},
                   {col, std::min(col + task_cols, padded(out_.cols()))});
             });
}

// The tokens are the depth of a product: the left's columns stand for its activations, and the
// right's for its weights.
void OuterSums::add(Scratch& scratch, const Stretch& stretch, Range rows, Range cols) const {
  const int64_t depth = padded(stretch.rows.size());
  Scratch::Frame frame(scratch);
  const Sums columns{frame.take<float>(kTileRows * output_stride(waves_.most_rows())),
                     output_stride(depth)};
  transpose_columns(left_.from(stretch.rows.begin, 0), depth, {rows.begin, padded(rows.end)},
                    columns);
  const auto tokens = frame.span<const std::byte*>(rows.size());
  for (int64_t index = 0; index < rows.size(); ++index) {
    tokens[index] = reinterpret_cast<const std::byte*>(columns.row(index));
  }
  const Tensor right_columns =
      Tensor::view(right_.row(stretch.rows.begin), {padded(out_.cols()), depth}, DType::Float32,
                   {4, 4 * right_.stride});
  const Matrix weights(right_columns);
  const Sums sums{take_task_sums(frame, kTileRows * output_stride(kTileCols)),
                  output_stride(kTileCols)};
  for (int64_t col = cols.begin; col < cols.end; col += kTileCols) {
    const Range tile{col, std::min(col + kTileCols, cols.end)};
    multiply(scratch, {weights, kernels_for(DType::Float32).exact, tile, tokens, sums, nullptr,
                       /*batch_invariant=*/true});
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* values = sums.row(row - rows.begin);
      if (!stretch.is_first)
        row_kernels().add_scaled(totals_.row(row) + col, 1, tile.size(), values);
      if (stretch.is_last) {
        out_.write(stretch.matrix * rows_ + row, col, std::min(tile.end, out_.cols()) - col,
                   values);
      } else {
        std::copy_n(values, tile.size(), totals_.row(row) + col);
      }
    }
  }
}

void plan_outer_sums(Plan& plan, int64_t most_tokens, const Waves::PlacesOf& places_of,
                     const FloatRows& left, const RowOf& left_of, const FloatRows& right,
                     const RowOf& right_of, const Tensor& out) {
  if (out.numel() == 0) return;
  const Plan::Frame frame(plan);
  auto& waves = plan.keep<Waves>(plan, matrix_count(out), most_tokens, places_of);
  const SumRows lefts = waves.take_rows(plan, left.cols());
  const SumRows rights = waves.take_rows(plan, right.cols());
  const auto& sums = plan.keep<OuterSums>(plan, waves, lefts, rights, out);
  const auto fill = [=](Scratch&, int64_t row, int64_t place) {
    if (place < 0) {
      std::fill_n(lefts.row(row), lefts.stride, 0.0F);
      std::fill_n(rights.row(row), rights.stride, 0.0F);
    } else {
      left.read(left_of(place), 0, left.cols(), lefts.row(row));
      right.read(right_of(place), 0, right.cols(), rights.row(row));
    }
  };
  waves.plan_each(plan, [&] {
    waves.plan_rows(plan, left.cols() + right.cols(), fill);
    sums.plan_wave(plan);
  });
}

}  // namespace moemesh::cpu
