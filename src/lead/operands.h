// Where each buffer of a program lives while slices run it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "lead/byte_set.h"
#include "lead/spread.h"
#include "program/memory.h"

namespace moemesh::lead {

using program::Value;

/// Memory of which each slice has its own copy, at the same offsets. A slice fills only the bytes
/// that it needs, so cutting an op changes no stride, whatever views the program has.
struct Space {
  int64_t bytes = 0;
  /// For the caller's memory: a given buffer, and where its first value lies in the space.
  int given = program::kNone;
  int64_t given_offset = 0;
  /// Rank 0's slices read the caller's memory itself, unless this is set.
  bool is_written = false;
};

struct Home {
  enum class Kind : uint8_t { Space, Spread, Fixed };

  Kind kind = Kind::Fixed;
  int space = program::kNone;
  Spread* spread = nullptr;
  int64_t offset = 0;  ///< Of the buffer's first value, in either.
};

struct Operands {
  /// `leaves` are the given buffers, and `aliases` go by their places.
  Operands(const program::Program& program, std::span<const Tensor* const> leaves,
           std::span<const program::Alias> aliases, const Job& job);

  /// A list or weights with sides are Fixed.
  [[nodiscard]] const Home& home_of(const Value& value) const;
  /// With its offset counted from the start of its space or its Spread.
  [[nodiscard]] Value at_home(Value value) const;

  std::vector<Home> homes;  ///< for each buffer
  std::vector<Space> spaces;
};

/// A range of one dim. It must begin on a cell.
Value cut_view(Value view, size_t dim, Range range);

/// The part of whole weights that a view of them is.
spmd::Box box_in(const Tensor& whole, const Value& view);

/// Which bytes of a state's rows a view touches. That is a whole row if it runs on into the next.
Range columns_in(const Tensor& rows, const Value& view);

}  // namespace moemesh::lead
