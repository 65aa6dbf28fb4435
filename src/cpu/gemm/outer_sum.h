// The gradient of a matrix: a sum of outer products, one for each token.
#pragma once

#include <algorithm>

#include "cpu/gemm/prepared.h"

namespace moemesh::cpu {

/// Tokens are added in stretches of at most this many, which bounds the scratch memory.
inline constexpr int64_t kMostStretchTokens = 1024;

/// Runs body(range) over the stretches of `tokens`, in order. No tokens are one empty stretch.
template <class Body>
void for_each_stretch(int64_t tokens, const Body& body) {
  for (int64_t first = 0; first == 0 || first < tokens; first += kMostStretchTokens) {
    body(Range{first, std::min(first + kMostStretchTokens, tokens)});
  }
}

/// Room for a row of padded(cols) floats for each token of a stretch, with zeros after those.
Sums take_stretch_rows(Scratch::Frame& frame, int64_t tokens, int64_t cols);

/// out[i, j] is the sum over all tokens of left[token][i] * right[token][j], rounded once.
class OuterSum {
 public:
  /// `out` is a matrix of floats with any strides, or none, for which nothing is done.
  OuterSum(Scratch::Frame& frame, const Tensor& out, int64_t tokens);

  /// `left` and `right` come from take_stretch_rows. The last stretch writes `out`.
  void add(Team& team, Range stretch, Sums left, Sums right) const;

 private:
  FloatRows out_;
  int64_t rows_;
  int64_t tokens_;
  Sums totals_{};  // of the stretches so far, if there are several
};

/// The same for rows left_of(token) of `left` and right_of(token) of `right`.
template <class LeftOf, class RightOf>
void sum_outer_products(Team& team, int64_t tokens, const FloatRows& left, LeftOf left_of,
                        const FloatRows& right, RightOf right_of, const Tensor& out) {
  Scratch::Frame outer(team.scratch());
  const OuterSum sum(outer, out, tokens);
  for_each_stretch(tokens, [&](Range stretch) {
    Scratch::Frame frame(team.scratch());
    const Sums lefts = take_stretch_rows(frame, stretch.size(), left.cols());
    const Sums rights = take_stretch_rows(frame, stretch.size(), right.cols());
    for_chunks(team, stretch.size(), left.cols() + right.cols(), [&](Range chunk, Team&) {
      for (int64_t index = chunk.begin; index < chunk.end; ++index) {
        left.read(left_of(stretch.begin + index), 0, left.cols(), lefts.row(index));
        right.read(right_of(stretch.begin + index), 0, right.cols(), rights.row(index));
      }
    });
    sum.add(team, stretch, lefts, rights);
  });
}

}  // namespace moemesh::cpu
