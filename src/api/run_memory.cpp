#include "api/run_memory.h"

#include "core/check.h"
#include "core/mapped_file.h"
#include "core/memory.h"
#include "core/views.h"

namespace moemesh::api {
namespace {

using program::Buffer;
using program::Value;

/// A null slot would be taken for one that is still being planned.
std::byte* address_or_nowhere(const Tensor& leaf) {
  alignas(64) static std::byte nowhere;
  std::byte* address = leaf.bytes();
  return address != nullptr ? address : &nowhere;
}

bool has_layout(const Tensor& tensor, const Value& value) {
  if (tensor.is_list() || value.buffer == program::kNone) {
    return tensor.is_list() ? std::ranges::equal(tensor.parts(), value.parts, has_layout)
                            : !tensor.defined() && !value.defined();
  }
  bool same = tensor.byte_strides() == value.strides;
  for (size_t side = 0; side < value.sides.size(); ++side) {
    same = same && has_layout(tensor.side(kSides.at(side)), value.sides[side]);
  }
  return same;
}

}  // namespace

RunMemory::RunMemory(const program::Program& program)
    : program_(program),
      slots_(program.buffers.size()),
      workspaces_(program.nodes.size()),
      given_(program.buffers.size()),
      held_(program.buffers.size()) {}

Tensor RunMemory::indirect(const Value& value) const {
  return program::tensor_of(value, [this](const Value& view) {
    return Indirect::at({&slots_[view.buffer], view.offset},
                        program::strided_view(view, nullptr, {}));
  });
}

void RunMemory::bind(std::span<const Tensor* const> leaves, const workers::Arenas& arenas) {
  for (size_t place = 0; place < leaves.size(); ++place) {
    const Tensor& leaf = *leaves[place];
    const int number = program_.given[place];
    const Buffer& buffer = program_.buffers[number];
    const std::string_view name = buffer.written_as;
    if (!name.empty() && std::get_deleter<UnmapFile>(leaf.owner()) != nullptr) {
      fail("{} must be writable; got a view of a mapped file", name);
    }
    if (buffer.begin < buffer.end && leaf.bytes() == nullptr) {
      fail("{} has no data", name.empty() ? describe(leaf) : std::string(name));
    }
    given_[number] = &leaf;
    slots_[number].address = address_or_nowhere(leaf);
  }
  arena_starts_.resize(arena_.bytes.size());
  bool have_moved = false;
  for (size_t slice = 0; slice < arena_starts_.size(); ++slice) {
    std::byte* start = arenas[slice].memory.get();
    have_moved |= std::exchange(arena_starts_[slice], start) != start;
  }
  if (!have_moved) return;
  for (size_t buffer = 0; buffer < slots_.size(); ++buffer) {
    const int64_t offset = arena_.buffer_offsets[buffer];
    if (offset != program::Arena::kOutside)
      slots_[buffer].address = arena_starts_[program_.buffers[buffer].slice] + offset;
  }
  for (size_t node = 0; node < workspaces_.size(); ++node) {
    workspaces_[node].address =
        arena_starts_[std::max(program_.nodes[node].slice, 0)] + arena_.workspace_offsets[node];
  }
}

void RunMemory::hold(int buffer, Tensor tensor) {
  holding_.push_back(buffer);
  slots_[buffer].address = address_or_nowhere(tensor);
  held_[buffer] = std::move(tensor);
}

void RunMemory::allocate(int buffer) {
  const Buffer& wanted = program_.buffers[buffer];
  hold(buffer, Tensor::empty(wanted.shape, wanted.dtype, wanted.device));
}

void RunMemory::receive(const Value& value, const Tensor& tensor) {
  if (has_layout(tensor, value)) {
    std::vector<int> buffers;
    program::for_each_view(value, [&](const Value& view) { buffers.push_back(view.buffer); });
    auto buffer = buffers.begin();
    return for_each_leaf(tensor, [&](const Tensor& leaf) { hold(*buffer++, leaf); });
  }
  program::for_each_view(value, [&](const Value& view) {
    const Buffer& buffer = program_.buffers[view.buffer];
    const Tensor room = Tensor::empty({buffer.end - buffer.begin}, DType::UInt8, buffer.device);
    hold(view.buffer, room.slice(0, -buffer.begin, room.size(0)));
  });
  overwrite(this->tensor(value), tensor);
}

Tensor RunMemory::tensor(const Value& value) const {
  const auto view_of = [this](const Value& view) {
    const Tensor& whole =
        given_[view.buffer] != nullptr ? *given_[view.buffer] : held_[view.buffer];
    std::byte* first = whole.bytes();
    return program::strided_view(view, first != nullptr ? first + view.offset : nullptr,
                                 whole.device(), whole.owner());
  };
  if (value.buffer == program::kNone || !value.sides.empty())
    return program::tensor_of(value, view_of);
  const Tensor& held = held_[value.buffer];
  const bool is_whole = held.defined() && value.offset == 0 && value.shape == held.shape() &&
                        value.strides == held.byte_strides() && value.storage == held.storage();
  return is_whole ? held : view_of(value);
}

void RunMemory::require_unchanged() const {
  for (const int buffer : program_.given) moemesh::require_unchanged(*given_[buffer]);
}

void RunMemory::release_all() {
  for (const int buffer : holding_) release(buffer);
  holding_.clear();
}

}  // namespace moemesh::api
