#include "core/device_weights.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "core/check.h"
#include "core/views.h"

namespace moemesh {
namespace {

std::span<int32_t> column_numbers(const Tensor& dense_matrix) {
  const Tensor& numbers = dense_matrix.side(Side::ColumnGroups);
  return {numbers.data<int32_t>(), static_cast<size_t>(numbers.numel())};
}

/// Column c of a row-major matrix of nibbles becomes what column sources[c] was.
void gather_nibbles(const Tensor& matrix, const std::vector<int32_t>& sources) {
  std::vector<uint8_t> before(sources.size() / 2);
  const auto nibble = [&](int32_t column) { return before[column / 2] >> (column % 2 * 4) & 15; };
  auto* row = matrix.data<uint8_t>();
  for (int64_t left = matrix.size(0); left > 0; --left, row += before.size()) {
    std::copy_n(row, before.size(), before.begin());
    for (size_t pair = 0; pair < before.size(); ++pair) {
      row[pair] =
          static_cast<uint8_t>(nibble(sources[2 * pair]) | nibble(sources[2 * pair + 1]) << 4);
    }
  }
}

/// A copy whose columns are sorted by their numbers. renumber(old place) gives the new ones.
template <class Renumber>
Tensor sorted_by_number(const Tensor& weight, Renumber renumber) {
  Tensor copy = weight.clone();
  std::vector<int32_t> sources(copy.size(-1));
  for (int64_t index = 0; copy.numel() > 0 && index < matrix_count(copy); ++index) {
    const Tensor matrix = matrix_at(copy, index);
    const std::span<int32_t> numbers = column_numbers(matrix);
    std::iota(sources.begin(), sources.end(), 0);
    std::stable_sort(sources.begin(), sources.end(),
                     [&](int32_t a, int32_t b) { return numbers[a] < numbers[b]; });
    gather_nibbles(matrix, sources);
    std::ranges::transform(sources, numbers.begin(), renumber);
  }
  return copy;
}

}  // namespace

bool has_equal_groups(const Tensor& reordered) {
  const int64_t groups = reordered.storage().scale_groups;
  for (int64_t index = 0; reordered.numel() > 0 && index < matrix_count(reordered); ++index) {
    const Tensor numbers = matrix_at(reordered, index).side(Side::ColumnGroups).clone();
    std::vector<int64_t> sizes(groups);
    for (const int32_t group : std::span(numbers.data<int32_t>(), numbers.numel())) {
      if (++sizes.at(group) * groups > numbers.numel()) return false;
    }
  }
  return true;
}

Tensor with_sorted_columns(const Tensor& reordered) {
  if (!has_equal_groups(reordered)) {
    fail("{} runs on the CPU only, since its groups differ in size", describe(reordered));
  }
  return sorted_by_number(reordered, [](int32_t source) { return source; });
}

Tensor with_original_columns(const Tensor& sorted) {
  return sorted_by_number(sorted, [&](int32_t source) {
    return static_cast<int32_t>(source * sorted.storage().scale_groups / sorted.size(-1));
  });
}

}  // namespace moemesh
