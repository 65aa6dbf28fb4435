#include "lead/parts.h"

#include <algorithm>
#include <set>

#include "core/check.h"
#include "program/values.h"

namespace moemesh::lead {
namespace {

using program::Buffer;
using program::kNone;
using program::Move;

constexpr std::string_view kBetweenSlices = "slices";

Value row_major(int buffer, int64_t offset, const Dims& shape, const Storage& storage) {
  const Tensor outline = Tensor::view(nullptr, shape, storage.dtype, {}, {}, {}, storage.layout);
  return {buffer, offset, shape, outline.byte_strides(), storage};
}

Value bytes_at(int buffer, Range range) {
  return row_major(buffer, range.begin, {range.size()}, {DType::UInt8});
}

Value bytes_under(const Value& view) {
  const auto [begin, end] = program::span_of(view);
  return bytes_at(view.buffer, {begin, end});
}

bool is_row_major_floats(const Value& view) {
  return view.storage.dtype == DType::Float32 &&
         program::strided_view(view, nullptr, {}).is_contiguous();
}

}  // namespace

Parts::Parts(const program::Program& whole, const Operands& operands, const Job& job)
    : ranks(job.ranks()),
      operands_(operands),
      job_(job),
      caller_(static_cast<int>(job.slices.size())),
      filled_(operands.spaces.size(), std::vector<ByteSet>(caller_ + 1)) {
  ranks[0].program.buffers = whole.buffers;
  ranks[0].program.given = whole.given;
  for (int space = 0; space < std::ssize(filled_); ++space) {
    const Space& own = operands.spaces[space];
    for (int slice = 0; slice <= caller_ && own.given != kNone; ++slice) {
      if (slice == caller_ || (rank_of(slice) == 0 && !own.is_written))
        filled(space, slice) = ByteSet(Range{0, own.bytes});
    }
  }
}

void Parts::add(int slice, program::Node node, bool is_shared) {
  const bool is_alone = std::ranges::count(job_.slices, rank_of(slice), &Slice::rank) == 1;
  node.slice = is_shared || is_alone ? kNone : job_.slices[slice].local;
  node.is_staged = true;
  ranks[rank_of(slice)].program.nodes.push_back(std::move(node));
}

Value Parts::make(int slice, const Dims& shape, DType dtype) {
  std::vector<Buffer>& buffers = ranks[rank_of(slice)].program.buffers;
  const int64_t bytes = Storage{dtype}.value_bytes(shape);
  buffers.push_back({.kind = Buffer::Kind::Made,
                     .shape = {bytes},
                     .dtype = DType::UInt8,
                     .end = bytes,
                     .slice = job_.slices[slice].local});
  return row_major(static_cast<int>(buffers.size()) - 1, 0, shape, {dtype});
}

Value Parts::bytes_in(int slice, int space, Range range) {
  const Space& own = operands_.spaces[space];
  if (slice == caller_ || (rank_of(slice) == 0 && !own.is_written)) {
    return bytes_at(own.given, {range.begin - own.given_offset, range.end - own.given_offset});
  }
  const auto [known, is_new] = buffers_.try_emplace({slice, space});
  if (is_new) known->second = make(slice, {own.bytes}, DType::UInt8).buffer;
  return bytes_at(known->second, range);
}

Value Parts::in_space(int slice, const Value& view) {
  const Home& home = operands_.home_of(view);
  if (home.kind == Home::Kind::Fixed) return view;
  const Value start = bytes_in(slice, home.space, {});
  Value own = operands_.at_home(view);
  own.buffer = start.buffer;
  own.offset += start.offset;
  return own;
}

Value Parts::piece(const Spread::Piece& held, const Storage& storage) {
  RankPart& part = ranks[rank_of(held.slice)];
  const Dims shape = spmd::box_shape(held.box);
  const auto [known, is_new] = piece_buffers_.try_emplace(held.number, part.program.buffers.size());
  if (is_new) {
    part.program.given.push_back(known->second);
    part.program.buffers.push_back(
        {.kind = Buffer::Kind::Given, .end = storage.value_bytes(shape)});
    part.pieces.push_back(&held);
  }
  return row_major(known->second, 0, shape, storage);
}

void Parts::overwrite(const Value& whole) {
  const int space = operands_.home_of(whole).space;
  if (space == kNone) return;
  const ByteSet written(operands_.at_home(whole));
  for (ByteSet& bytes : filled_[space]) bytes = bytes - written;
}

void Parts::note_filled(int slice, const Value& view) {
  const int space = operands_.home_of(view).space;
  if (space != kNone)
    filled(space, slice) = filled(space, slice) | ByteSet(operands_.at_home(view));
}

/// The runs count from the starts of the two views, which shrink to what they touch.
void Parts::move(int slice, Value source, Value target, std::vector<Move::Run> runs) {
  const Move::Run first = runs.front();
  const Move::Run last = runs.back();
  for (Move::Run& run : runs) run = {run.from - first.from, run.to - first.to, run.count};
  add(slice, {kBetweenSlices,
              Move{std::move(runs)},
              {cut_view(std::move(source), 0, {first.from, last.from + last.count})},
              {cut_view(std::move(target), 0, {first.to, last.to + last.count})}});
}

void Parts::copy_within_rank(const Transfer& transfer) {
  const auto& [space, from, to, ranges] = transfer;
  std::vector<Move::Run> runs;
  runs.reserve(ranges.size());
  for (const Range range : ranges) runs.push_back({range.begin, range.begin, range.size()});
  if (!runs.empty())
    move(to == caller_ ? from : to, bytes_in(from, space, {}), bytes_in(to, space, {}),
         std::move(runs));
}

void Parts::exchange(const std::vector<Letter>& letters) {
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    program::Exchange peers;
    std::vector<Value> sends, receives;
    for (const auto& [from, to, source, target] : letters) {
      if (rank_of(from) == rank) {
        peers.to.push_back(rank_of(to));
        sends.push_back(bytes_under(source));
        if (rank == 0) bytes_sent += sends.back().shape[0];
      }
      if (rank_of(to) == rank) {
        peers.from.push_back(rank_of(from));
        receives.push_back(bytes_under(target));
      }
    }
    if (sends.empty() && receives.empty()) continue;
    const auto first =
        static_cast<int>(std::ranges::find(job_.slices, rank, &Slice::rank) - job_.slices.begin());
    int& keeper = ranks[rank].order_keeper;
    if (keeper == kNone) keeper = make(first, {1}, DType::UInt8).buffer;
    receives.push_back(bytes_at(keeper, {0, 1}));
    add(first, {kBetweenSlices, std::move(peers), std::move(sends), std::move(receives)},
        /*is_shared=*/true);
  }
}

/// All that goes from one rank to another is one message.
void Parts::send(const std::vector<Transfer>& transfers) {
  std::map<std::pair<int, int>, std::vector<const Transfer*>> by_ranks;
  for (const Transfer& transfer : transfers)
    by_ranks[{rank_of(transfer.from), rank_of(transfer.to)}].push_back(&transfer);
  std::vector<Letter> letters;
  std::vector<std::function<void()>> unpackings;
  for (const auto& [between, together] : by_ranks) {
    const Transfer& first = *together.front();
    if (together.size() == 1 && first.ranges.size() == 1) {
      letters.push_back({first.from, first.to, bytes_in(first.from, first.space, first.ranges[0]),
                         bytes_in(first.to, first.space, first.ranges[0])});
      continue;
    }
    int64_t bytes = 0;
    std::vector<std::vector<Move::Run>> packed;
    for (const Transfer* transfer : together) {
      packed.emplace_back();
      for (const Range range : transfer->ranges)
        packed.back().push_back(
            {range.begin, std::exchange(bytes, bytes + range.size()), range.size()});
    }
    const int sender = first.from == caller_ ? 0 : first.from;
    const Letter& letter =
        letters.emplace_back(Letter{sender, first.to, make(sender, {bytes}, DType::UInt8),
                                    make(first.to, {bytes}, DType::UInt8)});
    for (size_t index = 0; index < together.size(); ++index) {
      const Transfer* transfer = together[index];
      move(sender, bytes_in(transfer->from, transfer->space, {}), letter.source, packed[index]);
      for (Move::Run& run : packed[index]) std::swap(run.from, run.to);
      unpackings.emplace_back(
          [this, transfer, message = letter.target, runs = std::move(packed[index])] {
            move(transfer->to, message, bytes_in(transfer->to, transfer->space, {}), runs);
          });
    }
  }
  exchange(letters);
  for (const auto& unpack : unpackings) unpack();
}

void Parts::provide(const Wanted& wanted) {
  std::vector<Transfer> messages;
  std::vector<Transfer> copies;
  for (const auto& [space, of_slice] : wanted) {
    // What a rank will have, once this exchange is over.
    std::vector<ByteSet> coming = filled_[space];
    for (int to = 0; to < caller_; ++to) {
      ByteSet lacking = of_slice[to] - filled(space, to);
      for (const bool is_near : {true, false}) {
        for (int from = caller_; from >= 0 && !lacking.empty(); --from) {
          if ((rank_of(from) == rank_of(to)) != is_near) continue;
          const ByteSet found = lacking & (is_near ? coming[from] : filled(space, from));
          if (found.empty()) continue;
          (is_near ? copies : messages).push_back({space, from, to, found.ranges()});
          coming[to] = coming[to] | found;
          lacking = lacking - found;
        }
      }
    }
    filled_[space] = std::move(coming);
  }
  const auto is_a_result = [&](const Transfer& transfer) { return transfer.from != caller_; };
  if (std::ranges::any_of(messages, is_a_result) || std::ranges::any_of(copies, is_a_result))
    ++gathers;
  send(messages);
  for (const Transfer& copy : copies) copy_within_rank(copy);
}

void Parts::give_to_caller(int space, const ByteSet& bytes) {
  copy_within_rank({space, 0, caller_, bytes.ranges()});
}

void Parts::add_up(int slice, std::vector<Value> terms, const Value& target) {
  const Value sum =
      is_row_major_floats(target) ? target : make(slice, target.shape, DType::Float32);
  add(slice, {kBetweenSlices, program::Sum{}, std::move(terms), {sum}});
  if (sum != target) add(slice, {kBetweenSlices, program::Copy{}, {sum}, {target}});
}

void Parts::reduce(const std::vector<std::optional<Value>>& terms, const Value& sum,
                   std::span<const int> needers) {
  ++reductions;
  std::vector<std::pair<int, Value>> held;
  for (int slice = 0; slice < caller_; ++slice) {
    if (!terms[slice]) continue;
    if (ranks.size() > 1 && !held.empty() && rank_of(held.back().first) == rank_of(slice)) {
      auto& [first, before] = held.back();
      const Value both = make(first, sum.shape, DType::Float32);
      add_up(first, {std::exchange(before, both), *terms[slice]}, both);
    } else {
      held.emplace_back(slice, *terms[slice]);
    }
  }
  std::map<int, int> needer_on_rank;
  for (const int slice : needers) needer_on_rank.emplace(rank_of(slice), slice);
  const int64_t values = checked_numel(sum.shape);
  const bool scatters =
      needer_on_rank.size() > 2 && values >= kLeastScatteredValues && is_row_major_floats(sum);
  const auto share_of = [&](const Value& whole, int rank) {
    if (!scatters) return whole;
    const Range range =
        spmd::split({0, values}, std::ssize(needer_on_rank),
                    std::distance(needer_on_rank.begin(), needer_on_rank.find(rank)));
    return cut_view(row_major(whole.buffer, whole.offset, {values}, whole.storage), 0, range);
  };

  std::vector<Letter> letters;
  std::map<int, std::vector<Value>> terms_on_rank;
  for (const auto& [rank, needer] : needer_on_rank) {
    for (const auto& [holder, term] : held) {
      Value own = share_of(term, rank);
      if (rank_of(holder) != rank) {
        own =
            letters
                .emplace_back(Letter{holder, needer, own, make(needer, own.shape, DType::Float32)})
                .target;
      }
      terms_on_rank[rank].push_back(std::move(own));
    }
  }
  exchange(letters);
  for (const int slice : needers) {
    const Value own = share_of(sum, rank_of(slice));
    add_up(slice, terms_on_rank[rank_of(slice)], in_space(slice, own));
    note_filled(slice, own);
  }
  if (!scatters) return;
  std::vector<ByteSet> whole(caller_);
  for (const int slice : needers) whole[slice] = ByteSet(operands_.at_home(sum));
  provide({{operands_.home_of(sum).space, std::move(whole)}});
  --gathers;
}

}  // namespace moemesh::lead
