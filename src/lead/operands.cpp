#include "lead/operands.h"

#include <map>

#include "api/op_type.h"
#include "core/check.h"
#include "core/views.h"
#include "program/values.h"

namespace moemesh::lead {
namespace {

using program::Buffer;
using program::kNone;

/// Larger weights that are not spread would have to travel in every run.
constexpr int64_t kMostSentWeightBytes = 4 << 10;

struct Uses {
  bool as_weights = false;
  bool as_array = false;
  bool is_plain_view = true;
};

std::vector<Uses> uses_in(const program::Program& program) {
  std::vector<Uses> uses(program.buffers.size());
  for (const program::Node& node : program.nodes) {
    const auto* compute = std::get_if<program::Compute>(&node.work);
    const auto note = [&](const Value& value, bool is_weight) {
      program::for_each_view(value, [&](const Value& view) {
        (is_weight ? uses[view.buffer].as_weights : uses[view.buffer].as_array) = true;
        uses[view.buffer].is_plain_view &=
            &view == &value && value.sides.empty() && !view.storage.is_packed();
      });
    };
    for (size_t input = 0; input < node.inputs.size(); ++input)
      note(node.inputs[input],
           compute != nullptr && api::op_types()[compute->op].inputs[input].is_weight);
    for (const Value& output : node.outputs) note(output, false);
  }
  return uses;
}

/// The given buffers that are written, or read where another has been.
std::vector<bool> changing_buffers(const program::Program& program,
                                   const program::Sharing& sharing) {
  std::vector<bool> changes(program.buffers.size());
  std::map<int, ByteSet> written;
  const auto bytes_of = [&](const Value& view) {
    const program::Sharing::Extent extent = sharing.extent_of(view);
    return std::pair(extent.space, ByteSet(Range{extent.begin, extent.end}));
  };
  for (const program::Node& node : program.nodes) {
    program::for_each_view_of(node.inputs, [&](const Value& view) {
      if (program.buffers[view.buffer].kind != Buffer::Kind::Given) return;
      const auto [group, bytes] = bytes_of(view);
      if (written.contains(group) && !(written[group] & bytes).empty()) changes[view.buffer] = true;
    });
    program::for_each_view_of(node.outputs, [&](const Value& view) {
      if (program.buffers[view.buffer].kind != Buffer::Kind::Given) return;
      const auto [group, bytes] = bytes_of(view);
      written[group] = written[group] | bytes;
      changes[view.buffer] = true;
    });
  }
  return changes;
}

/// Nothing for an array that goes to the slices with each run.
std::optional<Home> lasting_home(Spread* spread, const Tensor& leaf, Uses uses, bool changes) {
  if (!uses.is_plain_view) return Home{};
  // An argument may run on past the memory in which it begins.
  if (spread != nullptr && spanned_bytes(leaf).second >
                               spread->whole().bytes() + spread->whole().nbytes() - leaf.bytes()) {
    if (spread->options().role != MOEMESH_ROLE_CONSTANT)
      fail("{} lies only partly in spread memory", describe(leaf));
    spread = nullptr;
  }
  if (spread == nullptr) {
    return uses.as_weights && leaf.nbytes() > kMostSentWeightBytes ? std::optional(Home{})
                                                                   : std::nullopt;
  }
  const moemesh_role role = spread->options().role;
  if (changes && role != MOEMESH_ROLE_STATE && role != MOEMESH_ROLE_FIXED) {
    fail("a program cannot write to {}, which is spread as a constant", describe(leaf));
  }
  if (role == MOEMESH_ROLE_FIXED || (spread->holds_weights() && uses.as_array)) return Home{};
  return Home{Home::Kind::Spread, kNone, spread, leaf.bytes() - spread->whole().bytes()};
}

}  // namespace

Operands::Operands(const program::Program& program, std::span<const Tensor* const> leaves,
                   std::span<const program::Alias> aliases, const Job& job)
    : homes(program.buffers.size()) {
  std::vector<program::Alias> by_buffer;
  for (const auto& [place, first, offset] : aliases)
    by_buffer.push_back({program.given[place], program.given[first], offset});
  const program::Sharing sharing(program.buffers, by_buffer);
  const std::vector<Uses> uses = uses_in(program);
  const std::vector<bool> changes = changing_buffers(program, sharing);

  std::map<int, std::vector<size_t>> places_of_group;
  for (size_t place = 0; place < leaves.size(); ++place) {
    const int buffer = program.given[place];
    const Tensor& leaf = *leaves[place];
    if (const auto home =
            lasting_home(job.spread_at(leaf.bytes()), leaf, uses[buffer], changes[buffer])) {
      homes[buffer] = *home;
      continue;
    }
    // One that stays as it came has a space of its own, even if a result later takes its memory.
    const auto alias = std::ranges::find(by_buffer, buffer, &program::Alias::buffer);
    places_of_group[!changes[buffer]           ? ~buffer
                    : alias != by_buffer.end() ? alias->first
                                               : buffer]
        .push_back(place);
  }
  for (const auto& [group, places] : places_of_group) {
    const auto address = [&](size_t place) {
      return reinterpret_cast<intptr_t>(leaves[place]->bytes());
    };
    Range all{INT64_MAX, INT64_MIN};
    for (const size_t place : places) {
      const Buffer& buffer = program.buffers[program.given[place]];
      all = {std::min(all.begin, address(place) + buffer.begin),
             std::max(all.end, address(place) + buffer.end)};
    }
    for (const size_t place : places) {
      homes[program.given[place]] = {Home::Kind::Space, static_cast<int>(spaces.size()), nullptr,
                                     address(place) - all.begin};
    }
    spaces.push_back(
        {all.size(), program.given[places[0]], address(places[0]) - all.begin, group >= 0});
  }
  for (size_t buffer = 0; buffer < homes.size(); ++buffer) {
    if (program.buffers[buffer].kind == Buffer::Kind::Given) continue;
    homes[buffer] = {Home::Kind::Space, static_cast<int>(spaces.size())};
    spaces.push_back({.bytes = program.buffers[buffer].end, .is_written = true});
  }
}

const Home& Operands::home_of(const Value& value) const {
  static const Home kFixed;
  return value.buffer == kNone ? kFixed : homes[value.buffer];
}

Value Operands::at_home(Value value) const {
  value.offset += home_of(value).offset;
  return value;
}

Value cut_view(Value view, size_t dim, Range range) {
  const int64_t cell =
      view.storage.values_per_cell(static_cast<int>(dim) - static_cast<int>(view.shape.size()));
  if (range.begin % cell != 0) {
    fail("{} in {} cannot be cut at {}", shape_text(view.shape), dtype_name(view.storage.dtype),
         range.begin);
  }
  view.offset += range.begin / cell * view.strides[dim];
  view.shape[dim] = range.size();
  return view;
}

spmd::Box box_in(const Tensor& whole, const Value& view) {
  if (view.strides != whole.byte_strides() || view.storage != whole.storage()) {
    fail("spread weights {} can only be used whole, or as ranges of their dims", describe(whole));
  }
  spmd::Box box;
  int64_t offset = view.offset;
  for (int dim = 0; dim < whole.ndim(); ++dim) {
    const int64_t begin = offset / whole.stride(dim) * whole.granule(dim);
    offset %= whole.stride(dim);
    box.push_back({begin, begin + view.shape[dim]});
  }
  return box;
}

Range columns_in(const Tensor& rows, const Value& view) {
  const int64_t row = rows.size(1);
  Range columns{view.offset % row, view.offset % row + view.storage.cell_bytes()};
  for (size_t dim = 0; dim < view.shape.size(); ++dim) {
    const int64_t cells = view.storage.cells_along(view.shape, dim);
    if (view.strides[dim] < 0) return {0, row};
    if (view.strides[dim] % row != 0) columns.end += (cells - 1) * view.strides[dim];
  }
  return columns.end <= row ? columns : Range{0, row};
}

}  // namespace moemesh::lead
