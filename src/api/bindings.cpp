#include "api/bindings.h"

#include <algorithm>

#include "core/views.h"
#include "dist/kept_sum.h"

namespace moemesh::api {
namespace {

/// What a key says of a tensor that is no strided view. That of a view is not negative.
enum Mark : int64_t { kAbsent = -1, kList = -2, kPlaced = -3, kPlacedAgain = -4 };

template <class Numbers>
void append(std::vector<int64_t>& key, const Numbers& numbers) {
  key.push_back(std::ssize(numbers));
  for (const auto number : numbers) key.push_back(number);
}

}  // namespace

void Bindings::clear() {
  key.clear();
  leaves.clear();
  placed.clear();
  aliases.clear();
}

void Bindings::add(const Tensor& tensor) {
  if (!tensor.defined()) return key.push_back(kAbsent);
  if (tensor.is_distributed()) return add_placed(tensor);
  if (!tensor.is_list()) return add_plain(tensor);
  key.insert(key.end(), {kList, tensor.size(0)});
  for (const Tensor& part : tensor.parts()) add_plain(part);
}

void Bindings::add_plain(const Tensor& tensor) {
  const Storage& storage = tensor.storage();
  const Device device = tensor.device();
  leaves.push_back(&tensor);
  key.push_back(static_cast<int64_t>(storage.dtype) | static_cast<int64_t>(storage.layout) << 8 |
                static_cast<int64_t>(device.backend) << 12 |
                int64_t{storage.scale_dtype.has_value()} << 15 | int64_t{tensor.ndim()} << 16 |
                int64_t{device.index} << 32);
  for (const int64_t size : tensor.shape()) key.push_back(size);
  for (const int64_t stride : tensor.byte_strides()) key.push_back(stride);
  if (!storage.scale_dtype) return;
  key.insert(key.end(), {storage.scale_block.rows, storage.scale_block.cols});
  for (const Side side : kSides) add(tensor.side(side));
}

void Bindings::add_placed(const Tensor& tensor) {
  const dist::State& state = dist::state_of(tensor);
  // A value that is given twice is resharded once.
  const auto is_same = [&](const Tensor* other) { return &dist::state_of(*other) == &state; };
  if (const auto earlier = std::ranges::find_if(placed, is_same); earlier != placed.end()) {
    key.insert(key.end(), {kPlacedAgain, earlier - placed.begin()});
    return;
  }
  placed.push_back(&tensor);
  const auto add_piece = [this](const dist::State& of) {
    for (const Placement& placement : of.placements) {
      key.insert(key.end(),
                 {static_cast<int64_t>(placement.kind), placement.dim, placement.granule});
    }
    add(of.local);
  };
  key.insert(key.end(), {kPlaced, static_cast<int64_t>(tensor.dtype()), state.own_scales ? 1 : 0,
                         state.kept_sum ? 1 : 0, rank()});
  append(key, tensor.shape());
  append(key, state.mesh.shape());
  append(key, state.mesh.ranks());
  key.push_back(std::ssize(state.mesh.names()));
  for (const std::string& name : state.mesh.names()) append(key, name);
  add_piece(state);
  if (state.kept_sum) add_piece(dist::state_of(state.kept_sum->value));
}

void Bindings::find_aliases(std::span<const int> written) {
  if (written.empty()) return;
  spans_.clear();
  for (const Tensor* leaf : leaves) {
    const auto first = reinterpret_cast<intptr_t>(leaf->bytes());
    const auto [begin, end] = spanned_bytes(*leaf);
    spans_.push_back({first, first + begin, first + end, static_cast<int>(spans_.size())});
  }
  bool any_overlap = false;
  for (const int target : written) {
    for (int other = 0; other < std::ssize(spans_); ++other) {
      const Span& left = spans_[target];
      const Span& right = spans_[other];
      if (std::max(left.begin, right.begin) >= std::min(left.end, right.end) ||
          left.group == right.group || leaves[target]->device() != leaves[other]->device()) {
        continue;
      }
      const int kept = std::min(left.group, right.group);
      const int joined = std::max(left.group, right.group);
      for (Span& span : spans_) span.group = span.group == joined ? kept : span.group;
      any_overlap = true;
    }
  }
  for (int leaf = 0; any_overlap && leaf < std::ssize(spans_); ++leaf) {
    const int group = spans_[leaf].group;
    if (group == leaf) continue;
    aliases.push_back({leaf, group, spans_[leaf].first - spans_[group].first});
    key.insert(key.end(), {leaf, group, aliases.back().offset});
  }
}

}  // namespace moemesh::api
