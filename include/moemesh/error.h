#pragma once

#include <array>
#include <cstdint>
#include <new>
#include <stdexcept>
#include <string_view>

#include "moemesh/export.h"

namespace moemesh {

/// The base of the library's exceptions; RuntimeError in Python.
class MOEMESH_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A caller's mistake, or a damaged or unsupported file; ValueError in Python.
class MOEMESH_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A file that is missing or cannot be read or written; OSError in Python.
class MOEMESH_API FileError : public Error {
 public:
  using Error::Error;
};

/// Ranks disagreed, or one died or stalled; a subclass of RuntimeError in Python.
class MOEMESH_API CommunicationError : public Error {
 public:
  using Error::Error;
};

/// A call that was cancelled or asked to stop.
class MOEMESH_API Interrupted : public Error {
 public:
  using Error::Error;
};

/// A failed allocation, with its size and purpose; MemoryError in Python.
class MOEMESH_API OutOfMemory : public std::bad_alloc {
 public:
  OutOfMemory(int64_t bytes, std::string_view what);
  OutOfMemory(std::string_view function, const OutOfMemory& cause);
  [[nodiscard]] const char* what() const noexcept override { return message_.data(); }

 private:
  std::array<char, 256> message_{};
};

}  // namespace moemesh
