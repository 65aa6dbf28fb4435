#include <algorithm>
#include <bit>

#include "cpu/sequence/attention.h"

namespace moemesh::cpu {
namespace {

/// The cells of a block that one token sees. The others are never read.
struct SeenCells {
  static constexpr int kMost = kBlockCells / 2;

  int count = 0;
  alignas(64) std::array<float, kMost + 2 * kMostLanes> mask{};
  std::array<const std::byte*, kMost> keys{};
  std::array<const std::byte*, kMost> values{};

  void find(const Attention& attention, int64_t token, int64_t group, Range columns) {
    attention.read_mask(token, group, columns, mask.data());
    count = 0;
    for (int64_t place = 0; place < columns.size(); ++place) {
      if (mask[place] == kHidden) continue;
      const int64_t cell = attention.cell_of(columns.begin + place);
      mask[count] = mask[place];
      keys[count] = attention.k.cell(cell);
      values[count++] = attention.v.cell(cell);
    }
    for (int place = count; count > 0 && place % kMostLanes != 0; ++place) {
      mask[place] = kHidden;
      keys[place] = keys[0];
    }
  }
};

/// One side of the cache as the kernels read it: in place, or decoded to floats.
class CellReader {
 public:
  CellReader(const Cache& cache, Scratch::Frame& frame)
      : cache_(cache),
        is_direct_(cache.has_whole_units() &&
                   sequence_kernels().head_rows[0].score[cache.format()] != nullptr),
        floats_(frame.take<float>(is_direct_ ? 0 : SeenCells::kMost * cache.size())) {}

  [[nodiscard]] size_t format() const { return is_direct_ ? cache_.format() : 0; }

  CellList read(const std::byte* const* cells, int count, int64_t head) {
    const CellList list = cache_.list(cells, count, head);
    if (is_direct_) return list;
    cache_.decode(list, floats_, list.size);
    for (int place = 0; place < SeenCells::kMost; ++place) {
      decoded_[place] =
          reinterpret_cast<std::byte*>(floats_ + (place < count ? place * list.size : 0));
    }
    return {decoded_.data(), 0, count, list.size};
  }

 private:
  static_assert(kCacheFormats[0] == DType::Float32);

  const Cache& cache_;
  bool is_direct_;
  float* floats_;
  std::array<const std::byte*, SeenCells::kMost> decoded_{};
};

/// Takes a part of the columns for some tokens and groups. A cell's heads lie together, so a task
/// has several groups, and reads the next block ahead as one stream. It has the same `members` of
/// each group's heads.
class TokenTask {
 public:
  TokenTask(const Attention& attention, Scratch::Frame& frame, Range tokens, Range groups,
            Range members)
      : attention_(attention),
        kernels_(sequence_kernels()),
        tokens_(tokens),
        groups_(groups),
        members_(members),
        group_rows_(rows_of_kernels(members.size())),
        rows_(tokens.size() * groups.size() * group_rows_),
        q_(frame.take<float>(rows_ * attention.k.size())),
        out_(frame.take<float>(rows_ * attention.v.size())),
        slopes_(frame.take<float>(3 * rows_)),
        weights_(frame.take<float>(int64_t{kBlockCells} * kernels_.most_head_rows)),
        keys_(attention.k, frame),
        values_(attention.v, frame) {
    std::fill_n(q_, rows_ * attention.k.size(), 0.0F);
    std::fill_n(out_, rows_ * attention.v.size(), 0.0F);
    std::fill_n(slopes_, rows_, 1.0F);
    std::fill_n(tops(), rows_, kNoScore);
    std::fill_n(sums(), rows_, 0.0F);
    for_each_row([&](int64_t row, int64_t token, int64_t head) {
      attention.read_query(token, head, q_ + row * attention.k.size());
      slopes_[row] = attention.slope(head);
    });
  }

  void run(const Parts& parts, int64_t part, Worker& worker) {
    const Range columns = parts[part];
    for (int64_t first = columns.begin; first < columns.end; first += SeenCells::kMost) {
      worker.poll();
      add_block({first, std::min(first + SeenCells::kMost, columns.end)});
    }
    for_each_row([&](int64_t row, int64_t token, int64_t head) {
      parts.deliver(part, token, head, out_ + row * attention_.v.size(), tops()[row], sums()[row]);
    });
  }

 private:
  [[nodiscard]] float* tops() const { return slopes_ + rows_; }
  [[nodiscard]] float* sums() const { return slopes_ + 2 * rows_; }

  /// A kernel takes a power of two.
  [[nodiscard]] int64_t rows_of_kernels(int64_t heads) const {
    const auto rest = static_cast<uint64_t>(heads % kernels_.most_head_rows);
    return heads - static_cast<int64_t>(rest) +
           static_cast<int64_t>(rest == 0 ? 0 : std::bit_ceil(rest));
  }

  [[nodiscard]] int64_t first_row(int64_t token, int64_t group) const {
    return ((token - tokens_.begin) * groups_.size() + group - groups_.begin) * group_rows_;
  }

  template <class Visit>
  void for_each_row(const Visit& visit) const {
    for (int64_t token = tokens_.begin; token < tokens_.end; ++token) {
      for (int64_t group = groups_.begin; group < groups_.end; ++group) {
        const int64_t first_head = group * attention_.group_size() + members_.begin;
        for (int64_t member = 0; member < members_.size(); ++member) {
          visit(first_row(token, group) + member, token, first_head + member);
        }
      }
    }
  }

  void add_block(Range columns) {
    const Attention& attention = attention_;
    // The next block's cells most likely follow this one's.
    const int64_t last =
        attention.cells.present() ? attention.cells.at(0, columns.end - 1) : columns.end - 1;
    const Range heads{attention.key_head(groups_.begin), attention.key_head(groups_.end - 1) + 1};
    next_keys_ = attention.k.cursor_at(last + 1, heads);
    next_values_ = attention.v.cursor_at(last + 1, heads);
    for (int64_t token = tokens_.begin; token < tokens_.end; ++token) {
      for (int64_t group = groups_.begin; group < groups_.end; ++group) {
        if (group == groups_.begin || attention.has_head_masks)
          seen_.find(attention, token, group, columns);
        if (seen_.count > 0) add_group(token, group);
      }
    }
  }

  void add_group(int64_t token, int64_t group) {
    const int64_t head = attention_.key_head(group);
    const CellList keys = keys_.read(seen_.keys.data(), seen_.count, head);
    const CellList values = values_.read(seen_.values.data(), seen_.count, head);
    std::array<float, kMostLanes> kept{};
    const int64_t first = first_row(token, group);
    for (int64_t row = first, count = 0; row < first + group_rows_; row += count) {
      count = std::min<int64_t>(kernels_.most_head_rows, first + group_rows_ - row);
      const auto share = [&](PrefetchCursor& cursor) {
        return PrefetchShare{&cursor, cursor.run_bytes * seen_.count * count / rows_};
      };
      const HeadRowKernels& kernels =
          kernels_.head_rows[std::countr_zero(static_cast<uint64_t>(count))];
      const HeadRows rows{
          q_ + row * keys.size,     slopes_ + row,     tops() + row,       sums() + row,
          out_ + row * values.size, seen_.mask.data(), attention_.softcap, weights_};
      kernels.score[keys_.format()](rows, keys, share(next_keys_));
      kernels.weigh(rows, seen_.count, kept.data());
      kernels.add_values[values_.format()](rows, kept.data(), values, share(next_values_));
    }
  }

  const Attention& attention_;
  const SequenceKernels& kernels_;
  Range tokens_;
  Range groups_;
  Range members_;
  int64_t group_rows_;
  int64_t rows_;
  float* q_;
  float* out_;
  float* slopes_;  // and after them the tops and the sums
  float* weights_;
  CellReader keys_;
  CellReader values_;
  SeenCells seen_;
  PrefetchCursor next_keys_;
  PrefetchCursor next_values_;
};

}  // namespace

void plan_by_token(Plan& plan, const Attention& attention) {
  constexpr int64_t kMostParts = 64;
  constexpr int64_t kTaskTokens = 8;
  // Two blocks of cells with this many bytes each stay in any L2 cache.
  constexpr int64_t kCellBytes = 2048;
  const int64_t token_tasks = ceil_div(attention.tokens, kTaskTokens);
  const int64_t wanted = plan.arithmetic().batch_invariant ? 1 : kMostParts / token_tasks;
  const Parts& parts = plan.keep<Parts>(plan, attention, Range{0, attention.tokens}, wanted);
  const int64_t least_cuts = ceil_div(int64_t{2} * plan.threads(), parts.size() * token_tasks);
  const int64_t most_groups = kCellBytes / (attention.k.head_bytes() + attention.v.head_bytes());
  const int64_t each = std::max<int64_t>(std::min(attention.groups / least_cuts, most_groups), 1);
  const int64_t cuts = ceil_div(attention.groups, each);
  const bool is_brief =
      attention.tokens * attention.heads * attention.columns * attention.k.size() < 1 << 16;
  // Latent attention has one group of many heads. Cut between the kernels' rows, they keep their
  // bits.
  const int64_t group_size = attention.group_size();
  const int64_t spare_workers = ceil_div(plan.threads(), parts.size() * token_tasks * cuts);
  const int64_t members =
      round_up(ceil_div(group_size, spare_workers), sequence_kernels().most_head_rows);
  const int64_t spans = ceil_div(group_size, members);
  plan.stage({parts.size() * token_tasks * cuts * spans, is_brief},
             [=, &attention, &parts](int64_t index, Worker& worker) {
               const int64_t member = index % spans * members;
               const int64_t task = index / spans;
               const int64_t group = task % cuts * each;
               const int64_t token = task / cuts % token_tasks * kTaskTokens;
               Scratch::Frame frame(worker.scratch());
               TokenTask(attention, frame, {token, std::min(token + kTaskTokens, attention.tokens)},
                         {group, std::min(group + each, attention.groups)},
                         {member, std::min(member + members, group_size)})
                   .run(parts, task / cuts / token_tasks, worker);
             });
  parts.plan_join(plan);
}

}  // namespace moemesh::cpu
