#pragma once

#include <memory>
#include <span>
#include <vector>

#include "program/memory.h"
#include "program/values.h"
#include "workers/crew.h"

namespace moemesh::api {

/// Where a schedule's buffers are during one run: in the caller's memory, in the arena, or in
/// tensors that the run holds. Between runs it holds nobody's memory.
class RunMemory {
 public:
  explicit RunMemory(const program::Program& program);

  /// For a plan, whose tasks then find the data wherever a run has it.
  [[nodiscard]] Tensor indirect(const program::Value& value) const;
  [[nodiscard]] const Slot& workspace(int node) const { return workspaces_[node]; }
  void use_arena(program::Arena arena) { arena_ = std::move(arena); }
  [[nodiscard]] const program::Arena& arena() const { return arena_; }

  /// Starts a run.
  void bind(std::span<const Tensor* const> leaves, const workers::Arenas& arenas);
  void allocate(int buffer);
  /// Gives a value's buffers the memory of `tensor`, or that of a copy if its strides are others.
  void receive(const program::Value& value, const Tensor& tensor);
  void release(int buffer) { held_[buffer] = {}; }
  /// A value outside the arena, as a tensor that keeps its memory alive.
  [[nodiscard]] Tensor tensor(const program::Value& value) const;
  /// Throws if a file that the run has read from has changed meanwhile.
  void require_unchanged() const;
  /// Ends a run.
  void release_all();

 private:
  void hold(int buffer, Tensor tensor);

  const program::Program& program_;
  program::Arena arena_;
  std::vector<std::byte*> arena_starts_;
  std::vector<Slot> slots_;
  std::vector<Slot> workspaces_;
  std::vector<const Tensor*> given_;
  std::vector<Tensor> held_;
  std::vector<int> holding_;
};

}  // namespace moemesh::api
