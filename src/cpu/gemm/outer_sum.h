// The gradients of a stack of matrices: for each, a sum of outer products, one for each token.
#pragma once

#include <functional>
#include <span>

#include "cpu/gemm/prepared.h"

namespace moemesh::cpu {

/// Tokens of one matrix that are added together.
struct Stretch {
  int64_t matrix;
  Range rows;  ///< of its wave; zeros pad them to whole units
  bool is_first;
  bool is_last;
};

/// Takes the matrices' tokens in waves of as many whole stretches as fit, which bounds the memory.
/// A matrix with more tokens than a wave has rows fills waves of its own, so neither the other
/// matrices nor the threads change a bit of its sum. One without tokens has an empty stretch.
class Waves {
 public:
  /// Gives a matrix's places in some order of all the tokens. It is asked in a run.
  using PlacesOf = std::function<Range(int64_t matrix)>;

  Waves(Plan& plan, int64_t matrices, int64_t most_tokens, PlacesOf places_of);

  /// For as many waves as there can be, adds a step that fills it, and calls add_stages().
  void plan_each(Plan& plan, const std::function<void()>& add_stages);

  [[nodiscard]] int64_t matrices() const { return matrices_; }
  [[nodiscard]] int64_t most_rows() const { return most_rows_; }
  /// Whether a matrix may have several stretches.
  [[nodiscard]] bool may_continue() const { return most_tokens_ > most_rows_; }
  /// Memory for a row of padded(cols) floats for each of a wave's rows.
  [[nodiscard]] SumRows take_rows(Plan& plan, int64_t cols) const {
    return {plan, most_rows_, output_stride(cols)};
  }
  /// Adds a stage that runs fill(scratch, row, its token's place) for the wave's rows. The place is
  /// -1 for one that must be cleared. Each row takes `values` values of work.
  void plan_rows(Plan& plan, int64_t values,
                 std::function<void(Scratch& scratch, int64_t row, int64_t place)> fill) const;

  /// Of the current wave.
  [[nodiscard]] std::span<const Stretch> stretches() const {
    return {stretches_.get(), stretches_.get() + count_};
  }

 private:
  void advance();

  int64_t matrices_;
  int64_t most_tokens_;
  int64_t most_padded_tokens_;
  int64_t most_rows_;
  PlacesOf places_of_;
  Address<Stretch> stretches_;
  Address<int64_t> place_at_;
  int64_t count_ = 0;
  int64_t rows_ = 0;
  int64_t next_matrix_ = 0;
  int64_t tokens_done_ = 0;  // of that matrix
};

/// out[matrix, i, j] is the sum over its tokens of left[token][i] * right[token][j], rounded once.
class OuterSums {
 public:
  /// `out` holds floats with any strides, or is none, for which nothing is done. `left` and `right`
  /// come from take_rows.
  OuterSums(Plan& plan, const Waves& waves, SumRows left, SumRows right, const Tensor& out);

  /// Adds the stage for one wave. A matrix's last stretch writes `out`.
  void plan_wave(Plan& plan) const;

 private:
  void add(Scratch& scratch, const Stretch& stretch, Range rows, Range cols) const;

  const Waves& waves_;
  SumRows left_;
  SumRows right_;
  FloatRows out_;
  int64_t rows_;
  SumRows totals_;  // of the stretches so far, if there are several
};

/// Gives the row of a token's factor.
using RowOf = std::function<int64_t(int64_t place)>;

/// All of that, for rows left_of(place) of `left` and right_of(place) of `right`.
void plan_outer_sums(Plan& plan, int64_t most_tokens, const Waves::PlacesOf& places_of,
                     const FloatRows& left, const RowOf& left_of, const FloatRows& right,
                     const RowOf& right_of, const Tensor& out);

}  // namespace moemesh::cpu
