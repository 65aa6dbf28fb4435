#pragma once

#include <stdexcept>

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

}  // namespace moemesh
