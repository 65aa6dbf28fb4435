#include "program/memory.h"

#include <algorithm>
#include <deque>

#include "core/check.h"
#include "program/values.h"

namespace moemesh::program {
namespace {

int slice_of(const Node& node) { return std::max(node.slice, 0); }

/// Beside the numbers of buffers.
int arena_space(int slice) { return -2 - slice; }

/// Hands out the lowest offset that fits.
class Blocks {
 public:
  int64_t take(int64_t bytes) {
    constexpr int64_t kCacheLine = 64;
    if (bytes == 0) return 0;
    int64_t begin = 0;
    for (const auto& [next, end] : ends_) {
      if (next - begin >= bytes) break;
      begin = end;
    }
    ends_[begin] = begin + round_up(bytes, kCacheLine);
    peak_ = std::max(peak_, ends_[begin]);
    return begin;
  }

  /// Whoever takes a block must wait for its last user. So one that is small rests for some nodes,
  /// which leaves those free to run side by side. Nodes with large ones fill the threads anyway.
  void give_back(int64_t begin, int64_t bytes, int node) {
    constexpr int64_t kLargeBytes = 1 << 20;
    if (bytes >= kLargeBytes) ends_.erase(begin);
    if (bytes > 0 && bytes < kLargeBytes) resting_.emplace_back(node, begin);
  }

  void start(int node) {
    constexpr int kRestingNodes = 8;
    for (; !resting_.empty() && resting_.front().first + kRestingNodes < node;
         resting_.pop_front()) {
      ends_.erase(resting_.front().second);
    }
  }

  [[nodiscard]] int64_t peak() const { return peak_; }

 private:
  std::map<int64_t, int64_t> ends_;  // by their beginnings
  std::deque<std::pair<int, int64_t>> resting_;
  int64_t peak_ = 0;
};

}  // namespace

Sharing::Extent Sharing::extent_of(const Value& view) const {
  const auto [begin, end] = span_of(view);
  const int buffer = root_of(buffers_, view.buffer);
  const auto found = std::ranges::find(aliases_, buffer, &Alias::buffer);
  const Alias alias = found != aliases_.end() ? *found : Alias{buffer, buffer, 0};
  if (buffer != view.buffer && begin < end) return {alias.first, INT64_MIN, INT64_MAX};
  return {alias.first, alias.offset + begin, alias.offset + end};
}

bool Sharing::may_overlap(const Value& view, const Value& other) const {
  if (!view.defined()) return false;
  const Extent extent = extent_of(view);
  bool meets = false;
  for_each_view(other, [&](const Value& part) { meets = meets || extent.meets(extent_of(part)); });
  return meets;
}

bool Sharing::are_same(const Value& view, const Value& other) const {
  if (view == other) return true;
  return other.buffer != kNone && view.shape == other.shape && view.strides == other.strides &&
         view.storage == other.storage && extent_of(view) == extent_of(other) &&
         extent_of(view).begin != INT64_MIN;
}

Arena::Arena(const Program& program, std::vector<int64_t> node_bytes)
    : buffer_offsets(program.buffers.size(), kOutside),
      workspace_offsets(program.nodes.size()),
      workspace_bytes(std::move(node_bytes)) {
  constexpr int kForEver = INT32_MAX;
  std::vector<int> last_use(program.buffers.size(), kNone);
  const auto use = [&](int node) {
    return [&, node](const Value& view) {
      last_use[view.buffer] = std::max(last_use[view.buffer], node);
    };
  };
  for (int number = 0; number < std::ssize(program.nodes); ++number) {
    const Node& node = program.nodes[number];
    // Any other node may hold on to a buffer, or hand back a view of it.
    for_each_view_of(node.inputs, use(node.is_staged ? number : kForEver));
    for_each_view_of(node.outputs, use(node.is_staged ? number : kForEver));
  }
  for_each_result(program, use(kForEver));

  int slices = 1;
  for (const Node& node : program.nodes) slices = std::max(slices, node.slice + 1);
  for (const Buffer& buffer : program.buffers) slices = std::max(slices, buffer.slice + 1);
  std::vector<Blocks> all(slices);
  for (int number = 0; number < std::ssize(program.nodes); ++number) {
    const Node& node = program.nodes[number];
    for (Blocks& each : all) each.start(number);
    Blocks& blocks = all[slice_of(node)];
    for_each_view_of(node.outputs, [&](const Value& view) {
      const Buffer& buffer = program.buffers[view.buffer];
      if (buffer.kind != Buffer::Kind::Made || last_use[view.buffer] == kForEver) return;
      if (buffer_offsets[view.buffer] == kOutside)
        buffer_offsets[view.buffer] = all[buffer.slice].take(buffer.end);
    });
    workspace_offsets[number] = blocks.take(workspace_bytes[number]);
    blocks.give_back(workspace_offsets[number], workspace_bytes[number], number);
    const auto release = [&](const Value& view) {
      if (last_use[view.buffer] != number || buffer_offsets[view.buffer] == kOutside) return;
      last_use[view.buffer] = kNone;
      const Buffer& buffer = program.buffers[view.buffer];
      all[buffer.slice].give_back(buffer_offsets[view.buffer], buffer.end, number);
    };
    for_each_view_of(node.inputs, release);
    for_each_view_of(node.outputs, release);
  }
  for (const Blocks& each : all) bytes.push_back(each.peak());
}

std::vector<int> Order::needs_of(int node) {
  using Extent = Sharing::Extent;
  const auto extents_of = [&](const std::vector<Value>& values) {
    std::vector<Extent> extents;
    for_each_view_of(values, [&](const Value& view) {
      const Extent own = sharing_.extent_of(view);
      const int64_t offset = arena_.buffer_offsets[view.buffer];
      extents.push_back(offset == Arena::kOutside
                            ? own
                            : Extent{arena_space(program_.buffers[view.buffer].slice),
                                     offset + own.begin, offset + own.end});
    });
    return extents;
  };
  const std::vector<Extent> reads = extents_of(program_.nodes[node].inputs);
  std::vector<Extent> writes = extents_of(program_.nodes[node].outputs);
  const int64_t workspace = arena_.workspace_offsets[node];
  writes.push_back({arena_space(slice_of(program_.nodes[node])), workspace,
                    workspace + arena_.workspace_bytes[node]});

  std::vector<int> needs;
  const auto wait_for = [&](const std::vector<Access>& earlier, const Extent& extent) {
    for (const Access& access : earlier) {
      if (access.extent.meets(extent)) needs.push_back(access.node);
    }
  };
  for (const Extent& extent : reads) wait_for(spaces_[extent.space].writes, extent);
  for (const Extent& extent : writes) {
    wait_for(spaces_[extent.space].writes, extent);
    wait_for(spaces_[extent.space].reads, extent);
  }
  for (const Extent& extent : reads) spaces_[extent.space].reads.push_back({extent, node});
  for (const Extent& extent : writes) {
    // Whoever would wait for one of these later waits for this node, which waits for that.
    const auto is_covered = [&](const Access& access) {
      return extent.begin <= access.extent.begin && access.extent.end <= extent.end;
    };
    History& history = spaces_[extent.space];
    std::erase_if(history.reads, is_covered);
    std::erase_if(history.writes, is_covered);
    history.writes.push_back({extent, node});
  }
  return direct_needs(node, std::move(needs));
}

std::vector<int> Order::direct_needs(int node, std::vector<int> needs) {
  std::ranges::sort(needs, std::greater());
  needs.erase(std::unique(needs.begin(), needs.end()), needs.end());
  Recent& earlier = ends_after_[node];
  std::vector<int> direct;
  for (const int need : needs) {
    const auto back = static_cast<size_t>(node - need);
    if (back < earlier.size() && earlier[back]) continue;
    direct.push_back(need);
    earlier |= Recent(ends_after_[need]).set(0) << back;
  }
  return direct;
}

}  // namespace moemesh::program
