#include "lead/needs.h"

#include "core/check.h"

namespace moemesh::lead {
namespace {

/// Finds the indices of one dim whose values a slice needs.
class Projection {
 public:
  Projection(Value view, size_t dim, const ByteSet& needed)
      : view_(std::move(view)), dim_(dim), needed_(needed) {}

  /// False if the need does not follow this dim.
  bool add_to(std::vector<Range>& indices) { return search({0, view_.shape[dim_]}, indices); }

 private:
  bool search(Range range, std::vector<Range>& indices) {
    // A cut may fall inside an index, as inside a group that one norm covers.
    constexpr int kMostPartlyNeeded = 4;
    const ByteSet own(cut_view(view_, dim_, range));
    if ((own & needed_).empty()) return true;
    const bool is_whole = (own - needed_).empty();
    if (is_whole || range.size() == 1) {
      indices.push_back(range);
      return is_whole || ++partly_needed_ <= kMostPartlyNeeded;
    }
    const int64_t middle = range.begin + range.size() / 2;
    return search({range.begin, middle}, indices) && search({middle, range.end}, indices);
  }

  Value view_;
  size_t dim_;
  const ByteSet& needed_;
  int partly_needed_ = 0;
};

/// Calls visit(operand, what each slice needs of its space) for the outputs that lie in one.
template <class Visit>
void for_each_needed_output(const Operation& op, const Operands& operands, const Needs& needs,
                            Visit visit) {
  for (size_t operand = op.inputs(); operand < op.operands(); ++operand) {
    const Home& home = operands.home_of(op.value(operand));
    if (home.kind == Home::Kind::Space) visit(operand, needs[home.space]);
  }
}

std::optional<std::vector<Part>> parts_along(char letter, int64_t size, const Operation& op,
                                             const Operands& operands, const Needs& needs,
                                             std::span<const int> needers) {
  for (size_t operand = 0; operand < op.operands(); ++operand) {
    const size_t dim = op.letters(operand).find(letter);
    const bool has_letter = dim != std::string::npos;
    const bool cuts_blocks = has_letter && dim + 1 == op.value(operand).shape.size() &&
                             !op.value(operand).storage.is_plain();
    if (cuts_blocks || (!has_letter && operand >= op.inputs())) return std::nullopt;
  }
  std::vector<Part> parts;
  bool spares_work = false;
  for (const int slice : needers) {
    std::vector<Range> indices;
    bool follows = true;
    for_each_needed_output(
        op, operands, needs, [&](size_t operand, const std::vector<ByteSet>& needed) {
          follows = follows && Projection(operands.at_home(op.value(operand)),
                                          op.letters(operand).find(letter), needed[slice])
                                   .add_to(indices);
        });
    if (!follows) return std::nullopt;
    for (const Range range : merged(std::move(indices))) {
      spares_work |= range.size() < size;
      op.add_parts(slice, letter, range, parts);
    }
  }
  return spares_work ? std::optional(std::move(parts)) : std::nullopt;
}

/// The indices of a dim that lie in those columns of a state's rows. Nothing if one lies across.
std::optional<Range> indices_in(Range held, const Tensor& rows, const Value& view, size_t dim) {
  const int64_t cell =
      view.storage.values_per_cell(static_cast<int>(dim) - static_cast<int>(view.shape.size()));
  const int64_t cells = view.storage.cells_along(view.shape, dim);
  const int64_t stride = view.strides[dim];
  const Range first = columns_in(rows, cut_view(view, dim, {0, cell}));
  if (stride <= 0 || first.end + (cells - 1) * stride > rows.size(1)) return std::nullopt;
  const auto before = [&](int64_t distance) {
    return std::min(ceil_div(std::max<int64_t>(distance, 0), stride), cells) * cell;
  };
  const Range touching{before(held.begin - first.end + 1), before(held.end - first.begin)};
  const Range inside{before(held.begin - first.begin), before(held.end - first.end + 1)};
  return touching == inside || touching.size() == 0 ? std::optional(touching) : std::nullopt;
}

}  // namespace

std::vector<int> needers_of(const Operation& op, const Operands& operands, const Needs& needs) {
  std::vector<int> needers;
  for_each_needed_output(
      op, operands, needs, [&](size_t operand, const std::vector<ByteSet>& needed) {
        const ByteSet written(operands.at_home(op.value(operand)));
        for (int slice = 0; slice < std::ssize(needed); ++slice) {
          if (!(needed[slice] & written).empty() && std::ranges::count(needers, slice) == 0)
            needers.push_back(slice);
        }
      });
  return needers;
}

std::vector<Part> parts_by_need(const Operation& op, const Operands& operands, const Needs& needs,
                                std::span<const int> needers) {
  const std::string& letters = op.letters(op.inputs());
  for (size_t dim = 0; dim < letters.size(); ++dim) {
    const int64_t size = op.value(op.inputs()).shape[dim];
    // Slices never share out tokens, which would move weights or states.
    if (letters[dim] == spmd::kWhole || letters[dim] == 't' || letters[dim] == 'm' || size == 1)
      continue;
    if (auto parts = parts_along(letters[dim], size, op, operands, needs, needers))
      return *std::move(parts);
  }
  std::vector<Part> parts;
  for (const int slice : needers) parts.push_back({slice});
  return parts;
}

std::optional<std::vector<Part>> parts_by_state(const Operation& op, size_t operand,
                                                const Operands& operands,
                                                std::span<const Share> shares) {
  const Value view = operands.at_home(op.value(operand));
  const Tensor& rows = operands.home_of(view).spread->whole();
  const Range all = columns_in(rows, view);
  const auto try_dim = [&](size_t dim) -> std::optional<std::vector<Part>> {
    std::vector<Part> parts;
    for (const auto& [slice, box] : shares) {
      if (box[1].end <= all.begin || all.end <= box[1].begin) continue;
      if (box[1].begin <= all.begin && all.end <= box[1].end) {
        parts.push_back({slice});
        continue;
      }
      const char letter = op.letters(operand)[dim];
      const auto indices =
          letter != spmd::kWhole ? indices_in(box[1], rows, view, dim) : std::nullopt;
      if (!indices) return std::nullopt;
      op.add_parts(slice, letter, op.range_for(operand, letter, *indices), parts);
    }
    const bool sums =
        std::ranges::any_of(parts, [&](const Part& part) { return op.gives_term(part); });
    return sums ? std::nullopt : std::optional(std::move(parts));
  };
  for (size_t dim = 0; dim < view.shape.size(); ++dim) {
    if (auto parts = try_dim(dim)) return parts;
  }
  return std::nullopt;
}

std::vector<Part> parts_by_weights(const Operation& op, size_t operand, const Operands& operands,
                                   std::span<const Share> shares) {
  const Value view = operands.at_home(op.value(operand));
  const spmd::Box used = box_in(operands.home_of(view).spread->whole(), view);
  std::vector<Part> parts;
  for (const auto& [slice, box] : shares) {
    const spmd::Box own = spmd::intersect(box, used);
    if (spmd::box_numel(own) == 0) continue;
    Part& part = parts.emplace_back(Part{slice});
    for (size_t dim = 0; dim < own.size(); ++dim) {
      if (own[dim] == used[dim]) continue;
      part.ranges.push_back(
          std::pair(op.letters(operand)[dim],
                    Range{own[dim].begin - used[dim].begin, own[dim].end - used[dim].begin}));
    }
  }
  return parts;
}

}  // namespace moemesh::lead
