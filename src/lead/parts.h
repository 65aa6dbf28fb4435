// The programs of all ranks as they are written, and what each slice has in its spaces so far.
#pragma once

#include <map>
#include <optional>

#include "lead/operands.h"

namespace moemesh::lead {

struct RankPart {
  program::Program program;
  /// They follow the caller's own among the given buffers.
  std::vector<const Spread::Piece*> pieces;
  int order_keeper = program::kNone;
};

/// For some spaces, what each slice wants there.
using Wanted = std::map<int, std::vector<ByteSet>>;

class Parts {
 public:
  /// Rank 0's program keeps the numbers of the whole one's buffers.
  Parts(const program::Program& whole, const Operands& operands, const Job& job);

  [[nodiscard]] int rank_of(int slice) const {
    return slice == caller_ ? 0 : job_.slices[slice].rank;
  }
  /// `is_shared` lets any worker of the rank run it.
  void add(int slice, program::Node node, bool is_shared = false);
  /// Fresh, row-major memory.
  Value make(int slice, const Dims& shape, DType dtype);
  /// A view of the whole program, in a slice's copy of its space.
  Value in_space(int slice, const Value& view);
  Value piece(const Spread::Piece& held, const Storage& storage);

  /// From now on the others' copies of `whole` are stale.
  void overwrite(const Value& whole);
  void note_filled(int slice, const Value& view);
  /// Adds the copies and messages that bring each slice what it lacks.
  void provide(const Wanted& wanted);
  void give_to_caller(int space, const ByteSet& bytes);

  /// Adds up contiguous terms in the same order for each of `needers`, so all get the same bits.
  void reduce(const std::vector<std::optional<Value>>& terms, const Value& sum,
              std::span<const int> needers);

  std::vector<RankPart> ranks;
  int64_t reductions = 0;
  int64_t gathers = 0;     ///< The other times that a slice waits for another's results.
  int64_t bytes_sent = 0;  ///< By rank 0.

 private:
  struct Transfer {
    int space;
    int from;
    int to;
    std::vector<Range> ranges;
  };
  struct Letter {
    int from;
    int to;
    Value source;
    Value target;
  };

  Value bytes_in(int slice, int space, Range range);
  ByteSet& filled(int space, int slice) { return filled_[space][slice]; }
  void move(int slice, Value source, Value target, std::vector<program::Move::Run> runs);
  void copy_within_rank(const Transfer& transfer);
  void send(const std::vector<Transfer>& transfers);
  void exchange(const std::vector<Letter>& letters);
  void add_up(int slice, std::vector<Value> terms, const Value& target);

  const Operands& operands_;
  const Job& job_;
  const int caller_;                            // Stands for the caller's memory, after the slices.
  std::map<std::pair<int, int>, int> buffers_;  // by slice and space
  std::map<uint64_t, int> piece_buffers_;
  std::vector<std::vector<ByteSet>> filled_;
};

}  // namespace moemesh::lead
