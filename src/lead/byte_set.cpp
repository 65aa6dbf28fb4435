#include "lead/byte_set.h"

#include <algorithm>
#include <numeric>

namespace moemesh::lead {
namespace {

void extend(std::vector<Range>& ranges, Range next) {
  if (next.size() <= 0) return;
  if (ranges.empty() || ranges.back().end < next.begin) return ranges.push_back(next);
  ranges.back().end = std::max(ranges.back().end, next.end);
}

/// Calls visit(stretch, left's item or null, right's) for each stretch in which those stay the
/// same.
template <class Item, class RangeOf, class Visit>
void sweep(const std::vector<Item>& left, const std::vector<Item>& right, RangeOf range_of,
           Visit visit) {
  auto one = left.begin();
  auto other = right.begin();
  for (int64_t at = INT64_MIN; one != left.end() || other != right.end();) {
    constexpr Range kNever{INT64_MAX, INT64_MAX};
    const Range first = one != left.end() ? range_of(*one) : kNever;
    const Range second = other != right.end() ? range_of(*other) : kNever;
    at = std::max(at, std::min(first.begin, second.begin));
    const int64_t end = std::min(first.begin <= at ? first.end : first.begin,
                                 second.begin <= at ? second.end : second.begin);
    visit(Range{at, end}, first.begin <= at ? &*one : nullptr,
          second.begin <= at ? &*other : nullptr);
    at = end;
    if (first.end == end) ++one;
    if (second.end == end) ++other;
  }
}

struct Repeat {
  int64_t stride;
  int64_t count;
};

std::vector<Range> repeated(const std::vector<Range>& ranges, Repeat repeat) {
  std::vector<Range> all;
  for (int64_t shift = 0; shift < repeat.count * repeat.stride; shift += repeat.stride) {
    for (const auto [begin, end] : ranges) all.push_back({begin + shift, end + shift});
  }
  return merged(std::move(all));
}

}  // namespace

std::vector<Range> merged(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::begin);
  std::vector<Range> joined;
  for (const Range range : ranges) extend(joined, range);
  return joined;
}

ByteSet::ByteSet(Range range) {
  if (range.size() > 0) bands_.push_back({range});
}

ByteSet::ByteSet(const program::Value& view) {
  int64_t first = view.offset;
  SmallVector<Repeat, 5> dims;
  for (size_t dim = 0; dim < view.shape.size(); ++dim) {
    const int64_t cells = view.storage.cells_along(view.shape, dim);
    if (cells == 0) return;
    if (cells == 1 || view.strides[dim] == 0) continue;
    first += std::min<int64_t>(view.strides[dim], 0) * (cells - 1);
    dims.push_back(Repeat{std::abs(view.strides[dim]), cells});
  }
  std::ranges::sort(dims, {}, &Repeat::stride);
  std::vector<Range> inner = {{first, first + view.storage.cell_bytes()}};
  Repeat outer{1, 1};
  for (const Repeat dim : dims) {
    if (outer.count == 1 && inner.size() == 1 && dim.stride <= inner[0].size()) {
      inner[0].end += (dim.count - 1) * dim.stride;
    } else if (outer.count > 1 && dim.stride == outer.stride * outer.count) {
      outer.count *= dim.count;
    } else {
      inner = repeated(inner, std::exchange(outer, dim));
    }
  }
  if (outer.count == 1 || inner.back().end - first > outer.stride) {
    for (const Range range : repeated(inner, outer)) bands_.push_back({range});
    return;
  }
  std::vector<Range> pattern;
  for (const Range range : inner) {
    const int64_t begin = range.begin % outer.stride;
    pattern.push_back({begin, std::min(begin + range.size(), outer.stride)});
    pattern.push_back({0, begin + range.size() - outer.stride});
  }
  append({{first, inner.back().end + (outer.count - 1) * outer.stride},
          outer.stride,
          merged(pattern)});
}

void ByteSet::Band::add_ranges(Range window, std::vector<Range>& ranges) const {
  if (pattern.empty()) return extend(ranges, window);
  for (int64_t row = window.begin / period * period; row < window.end; row += period) {
    for (const auto [begin, end] : pattern)
      extend(ranges, {std::max(row + begin, window.begin), std::min(row + end, window.end)});
  }
}

std::vector<Range> ByteSet::ranges() const {
  std::vector<Range> all;
  for (const Band& band : bands_) band.add_ranges(band.whole, all);
  return all;
}

void ByteSet::append(Band band) {
  if (band.pattern.size() == 1 && band.pattern[0].size() == band.period) band = {band.whole};
  const bool goes_on = !bands_.empty() && bands_.back().whole.end == band.whole.begin &&
                       bands_.back().period == band.period && bands_.back().pattern == band.pattern;
  if (!goes_on) return bands_.push_back(std::move(band));
  bands_.back().whole.end = band.whole.end;
}

void ByteSet::add_stretch(Range stretch, const Band* left, const Band* right, Keeps keeps) {
  const auto period_of = [](const Band* band) { return band != nullptr ? band->period : 1; };
  const int64_t period = std::lcm(period_of(left), period_of(right));
  if (period == 1) {
    if (keeps(left != nullptr, right != nullptr)) append({stretch});
    return;
  }
  // A band is never shorter than its period, so none is empty.
  const bool repeats = stretch.size() >= 2 * period;
  const Range window = repeats ? Range{0, period} : stretch;
  std::vector<Range> ones, others, kept;
  if (left != nullptr) left->add_ranges(window, ones);
  if (right != nullptr) right->add_ranges(window, others);
  sweep(ones, others, std::identity(), [&](Range range, const Range* one, const Range* other) {
    if (keeps(one != nullptr, other != nullptr)) extend(kept, range);
  });
  if (repeats && !kept.empty()) return append({stretch, period, std::move(kept)});
  for (const Range range : kept) append({range});
}

ByteSet ByteSet::combine(const ByteSet& left, const ByteSet& right, Keeps keeps) {
  ByteSet result;
  sweep(left.bands_, right.bands_, std::mem_fn(&Band::whole),
        [&](Range stretch, const Band* one, const Band* other) {
          result.add_stretch(stretch, one, other, keeps);
        });
  return result;
}

ByteSet operator|(const ByteSet& left, const ByteSet& right) {
  return ByteSet::combine(left, right, [](bool one, bool other) { return one || other; });
}

ByteSet operator&(const ByteSet& left, const ByteSet& right) {
  return ByteSet::combine(left, right, [](bool one, bool other) { return one && other; });
}

ByteSet operator-(const ByteSet& left, const ByteSet& right) {
  return ByteSet::combine(left, right, [](bool one, bool other) { return one && !other; });
}

}  // namespace moemesh::lead
