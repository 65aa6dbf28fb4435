// Which bytes of a buffer a slice has, or needs.
#pragma once

#include <vector>

#include "program/program.h"
#include "spmd/layout.h"

namespace moemesh::lead {

using spmd::Range;

/// A slice's part of a batch is the same in every token's row, so a set is kept as stretches in
/// which a pattern repeats. Its cost then does not grow with the tokens.
class ByteSet {
 public:
  ByteSet() = default;
  explicit ByteSet(Range range);
  /// Those that a view touches. None may lie before its buffer.
  explicit ByteSet(const program::Value& view);

  [[nodiscard]] bool empty() const { return bands_.empty(); }
  /// In ascending order, with gaps between them.
  [[nodiscard]] std::vector<Range> ranges() const;

  friend ByteSet operator|(const ByteSet& left, const ByteSet& right);
  friend ByteSet operator&(const ByteSet& left, const ByteSet& right);
  friend ByteSet operator-(const ByteSet& left, const ByteSet& right);

 private:
  /// Has the bytes of `whole` whose remainder by `period` is in `pattern`; without one, all.
  struct Band {
    Range whole;
    int64_t period = 1;
    std::vector<Range> pattern = {};

    void add_ranges(Range window, std::vector<Range>& ranges) const;
  };
  using Keeps = bool (*)(bool in_left, bool in_right);

  static ByteSet combine(const ByteSet& left, const ByteSet& right, Keeps keeps);
  void add_stretch(Range stretch, const Band* left, const Band* right, Keeps keeps);
  void append(Band band);

  std::vector<Band> bands_;
};

/// Sorted, and joined where they touch.
std::vector<Range> merged(std::vector<Range> ranges);

}  // namespace moemesh::lead
