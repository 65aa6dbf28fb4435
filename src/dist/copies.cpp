#include "dist/copies.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "core/formats.h"
#include "dist/pieces.h"
#include "dist/state.h"
#include "dist/values.h"

namespace moemesh::dist {
namespace {

/// Only such arrays can be activations, which each rank has computed for itself.
bool may_be_rounded(const Tensor& array) {
  return is_float(array.dtype()) && !array.storage().is_packed();
}

/// Each value may be off by a few percent of the largest in its row, which allows for int8
/// activations in the layers before. Short rows count several at a time.
bool differs_by_rounding(const Tensor& own, const Tensor& original) {
  constexpr float kAllowance = 0.04F;
  constexpr int64_t kLeastValues = 32;
  const auto floats_of = [](const Tensor& array) {
    return array.to(Device{}).to(DType::Float32).clone();
  };
  const Tensor left = floats_of(own);
  const Tensor right = floats_of(original);
  const int64_t row = round_up(kLeastValues, own.numel() <= 1 ? 1 : own.size(-1));
  for (int64_t begin = 0, count = own.numel(); begin < count; begin += row) {
    float largest = 0;
    float difference = 0;
    for (int64_t index = begin; index < std::min(begin + row, count); ++index) {
      const float mine = left.data<float>()[index];
      const float theirs = right.data<float>()[index];
      if (std::isfinite(mine) && std::isfinite(theirs)) {
        largest = std::max(largest, std::abs(theirs));
        difference = std::max(difference, std::abs(mine - theirs));
      } else if (mine != theirs && !(std::isnan(mine) && std::isnan(theirs))) {
        return false;
      }
    }
    if (difference > kAllowance * largest) return false;
  }
  return true;
}

uint64_t fingerprint_all(std::span<const Tensor> arrays) {
  return std::accumulate(
      arrays.begin(), arrays.end(), uint64_t{0},
      [](uint64_t hash, const Tensor& array) { return mix(hash + 1, fingerprint_values(array)); });
}

/// The originals of `arrays`, on the host. Nothing if these have the same `fingerprint`, or other
/// shapes. All the ranks of the mesh call it.
std::vector<Tensor> fetch_originals(const Purpose& purpose, const ProcessMesh& mesh,
                                    const std::vector<int>& mesh_dims,
                                    std::span<const Tensor> arrays, uint64_t fingerprint) {
  const auto to_all = [&](uint64_t word) { return Shape(mesh.size(), static_cast<int64_t>(word)); };
  const Shape marks = Collective(purpose, mesh.ranks(), to_all(fingerprint)).counts();
  std::vector<std::pair<int64_t, int64_t>> strays;  // with their originals
  for (int64_t position = 0; position < mesh.size(); ++position) {
    const int64_t original = original_of(mesh.shape(), mesh_dims, position);
    if (marks[position] != marks[original]) strays.emplace_back(position, original);
  }
  if (strays.empty()) return {};

  Key outlines;
  for (const Tensor& array : arrays) outlines << array;
  const auto own = std::ranges::find(mesh.ranks(), rank()) - mesh.ranks().begin();
  // Prepared before the ranks meet, so that a lack of memory leaves them in step.
  const bool is_stray = marks[own] != marks[original_of(mesh.shape(), mesh_dims, own)];
  std::vector<Tensor> on_host;
  for (const Tensor& array : arrays) {
    on_host.push_back(is_stray ? Tensor::empty(array.shape(), array.dtype())
                               : contiguous_on_host(array));
  }
  Collective collective(purpose, mesh.ranks(), to_all(outlines.fingerprint()));
  std::vector<Parcel> sends;
  std::vector<Parcel> receives;
  for (const auto& [stray, original] : strays) {
    if (collective.counts()[stray] != collective.counts()[original]) continue;
    for (const Tensor& array : on_host) {
      if (own == original) sends.push_back({mesh.ranks()[stray], array});
      if (own == stray) receives.push_back({mesh.ranks()[original], array});
    }
  }
  collective.transfer("broadcast", sends, receives);
  if (receives.empty()) on_host.clear();
  return on_host;
}

}  // namespace

int64_t original_of(const Shape& mesh, const std::vector<int>& mesh_dims, int64_t position) {
  Shape at = spmd::coordinate_at(mesh, position);
  for (const int mesh_dim : mesh_dims) at[mesh_dim] = 0;
  return spmd::position_of(mesh, at);
}

uint64_t settle_rounding(std::string_view op, const ProcessMesh& mesh,
                         const std::vector<int>& mesh_dims, std::span<Tensor> arrays) {
  std::vector<Tensor> floats;
  std::vector<Tensor> exact;
  for (const Tensor& array : arrays) (may_be_rounded(array) ? floats : exact).push_back(array);
  uint64_t fingerprint = fingerprint_all(floats);
  if (!floats.empty()) {
    const Purpose purpose{op, "arrays that must be the same on all ranks",
                          (Key() << op << mesh.shape() << mesh_dims).fingerprint()};
    const std::vector<Tensor> originals =
        fetch_originals(purpose, mesh, mesh_dims, floats, fingerprint);
    if (!originals.empty() && std::ranges::equal(floats, originals, differs_by_rounding)) {
      auto original = originals.begin();
      for (Tensor& array : arrays) {
        if (may_be_rounded(array)) array = (original++)->to(array.device());
      }
      fingerprint = fingerprint_all(originals);
    }
  }
  return mix(fingerprint, fingerprint_all(exact));
}

void settle_choices(const Purpose& purpose, const ProcessMesh& mesh,
                    const std::vector<int>& mesh_dims, std::span<Tensor> results) {
  const std::vector<Tensor> originals =
      fetch_originals(purpose, mesh, mesh_dims, results, fingerprint_all(results));
  for (size_t index = 0; index < originals.size(); ++index) {
    results[index] = originals[index].to(results[index].device());
  }
}

}  // namespace moemesh::dist
