// Where a program's buffers lie, and which nodes must therefore wait for which.
#pragma once

#include <bitset>
#include <map>
#include <span>
#include <vector>

#include "program/program.h"

namespace moemesh::program {

/// A given buffer that overlaps an earlier one, where either is written.
struct Alias {
  int buffer;
  int first;       ///< of all those that overlap so
  int64_t offset;  ///< from that one's first value to this one's
};

/// The buffer that holds the memory, if this one is only a part of another.
inline int root_of(std::span<const Buffer> buffers, int buffer) {
  while (buffers[buffer].may_view != kNone) buffer = buffers[buffer].may_view;
  return buffer;
}

/// Which bytes are the same in one run.
class Sharing {
 public:
  explicit Sharing(std::span<const Buffer> buffers, std::span<const Alias> aliases = {})
      : buffers_(buffers), aliases_(aliases) {}

  /// Bytes of a buffer that stands for all that may overlap it.
  struct Extent {
    int space;
    int64_t begin;
    int64_t end;

    [[nodiscard]] bool meets(const Extent& other) const {
      return space == other.space && std::max(begin, other.begin) < std::min(end, other.end);
    }
    bool operator==(const Extent&) const = default;
  };

  [[nodiscard]] Extent extent_of(const Value& view) const;
  [[nodiscard]] bool may_overlap(const Value& view, const Value& other) const;
  /// Whether each value of the one certainly lies where the other has it.
  [[nodiscard]] bool are_same(const Value& view, const Value& other) const;

 private:
  std::span<const Buffer> buffers_;
  std::span<const Alias> aliases_;
};

/// For each slice, one block of memory holds the staged nodes' workspaces and the buffers that only
/// those use.
struct Arena {
  static constexpr int64_t kOutside = -1;

  Arena() = default;
  /// Memory is used again once its last reader has ended.
  Arena(const Program& program, std::vector<int64_t> node_bytes);

  std::vector<int64_t> bytes;
  std::vector<int64_t> buffer_offsets;
  std::vector<int64_t> workspace_offsets;  ///< for each node
  std::vector<int64_t> workspace_bytes;
};

/// Takes the staged nodes of one region in order, and says which each must wait for: those that
/// wrote what it touches, and those that read what it writes.
class Order {
 public:
  Order(const Program& program, const Sharing& sharing, const Arena& arena)
      : program_(program), sharing_(sharing), arena_(arena) {}

  /// Leaves out those that it waits for through another, since each need costs a run some time.
  std::vector<int> needs_of(int node);

 private:
  struct Access {
    Sharing::Extent extent;
    int node;
  };
  struct History {
    std::vector<Access> reads;
    std::vector<Access> writes;
  };

  /// Bit i stands for the node that lies i before.
  using Recent = std::bitset<256>;

  std::vector<int> direct_needs(int node, std::vector<int> needs);

  const Program& program_;
  const Sharing& sharing_;
  const Arena& arena_;
  std::map<int, Recent> ends_after_;
  std::map<int, History> spaces_;
};

}  // namespace moemesh::program
