#include "lead/cuts.h"

#include <cmath>
#include <numeric>

#include "core/check.h"

namespace moemesh::lead {
namespace {

using spmd::Range;

/// By how much the largest range exceeds its portion.
double imbalance(std::span<const Range> ranges, std::span<const double> portions) {
  const double each =
      static_cast<double>(ranges.back().end) / std::reduce(portions.begin(), portions.end());
  double most = 0;
  for (size_t slice = 0; slice < ranges.size(); ++slice)
    most = std::max(most, static_cast<double>(ranges[slice].size()) / (each * portions[slice]));
  return most;
}

}  // namespace

std::vector<Range> cut_range(int64_t size, int64_t granule, std::span<const double> portions) {
  const double units =
      static_cast<double>(ceil_div(size, granule)) / std::reduce(portions.begin(), portions.end());
  std::vector<Range> ranges;
  double before = 0;
  for (const double portion : portions) {
    const int64_t end = std::llround((before += portion) * units + 1e-6) * granule;
    ranges.push_back({ranges.empty() ? 0 : ranges.back().end, std::min(end, size)});
  }
  return ranges;
}

std::vector<Share> cut_dim(const Dims& shape, int dim, std::span<const Range> ranges,
                           int64_t period) {
  std::vector<Share> shares;
  for (int slice = 0; slice < std::ssize(ranges); ++slice) {
    const Range own = ranges[slice].size() == period ? Range{0, shape[dim]} : ranges[slice];
    for (int64_t shift = 0; own.size() > 0 && shift + own.end <= shape[dim]; shift += period) {
      shares.push_back({slice, spmd::whole_box(shape)});
      shares.back().box[dim] = {shift + own.begin, shift + own.end};
    }
  }
  return shares;
}

int64_t width_granule(const Tensor& down) {
  constexpr int64_t kPanel = 32;
  return std::lcm(down.granule(-1), kPanel);
}

std::vector<Share> cut_by_head(const Tensor& matrix, Heads heads,
                               std::span<const double> portions) {
  const int64_t columns = matrix.size(-1);
  const int64_t block = matrix.granule(-1);
  const int64_t head = columns / heads.count;
  int64_t granule = width_granule(matrix);
  int64_t period = columns;
  if (heads.count > 1 && columns % heads.count == 0) {
    if (heads.period * head % block == 0) period = heads.period * head;
    granule = std::lcm(block, heads.group * head);
    if (period / granule < std::ssize(portions)) granule = std::lcm(block, head);
  }
  return cut_dim(matrix.shape(), matrix.ndim() - 1, cut_range(period, granule, portions), period);
}

std::vector<Share> cut_experts(const Dims& shape, int width, int64_t granule, bool whole_experts,
                               std::span<const double> portions) {
  // A second call for each layer costs about as much.
  constexpr double kBearable = 1.05;
  const int64_t experts = shape[0];
  if (whole_experts) return cut_dim(shape, 0, cut_range(experts, 1, portions), experts);
  const std::vector<Range> even = cut_range(shape[width], granule, portions);
  if (imbalance(even, portions) <= kBearable) return cut_dim(shape, width, even, shape[width]);

  // The blocks are counted through all experts: first each one's first, and then each one's second.
  const std::vector<Range> blocks =
      cut_range(ceil_div(shape[width], granule) * experts, 1, portions);
  std::vector<Share> shares;
  for (int slice = 0; slice < std::ssize(blocks); ++slice) {
    const auto [first, end] = blocks[slice];
    std::array<int64_t, 4> edges = {0, first % experts, end % experts, experts};
    std::ranges::sort(edges);
    for (size_t edge = 0; edge + 1 < edges.size(); ++edge) {
      const auto column = [&](int64_t block) {
        return std::min((block - edges.at(edge) + experts - 1) / experts * granule, shape[width]);
      };
      Share share{slice, spmd::whole_box(shape)};
      share.box[0] = {edges.at(edge), edges.at(edge + 1)};
      share.box[width] = {column(first), column(end)};
      if (spmd::box_numel(share.box) > 0) shares.push_back(std::move(share));
    }
  }
  return shares;
}

}  // namespace moemesh::lead
