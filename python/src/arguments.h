#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bindings.h"
#include "moemesh/error.h"
#include "moemesh/tensor.h"

namespace moemesh::python {

/// Both a ValueError and a TypeError in Python.
class WrongType : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// Both a ValueError and a BufferError, which DLPack asks for.
class NotAnArray : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// Converts one function's arguments. An error names the function, the argument, what was
/// expected and what came, which nanobind's own casts would not.
class Arguments {
 public:
  explicit Arguments(const char* function) : function_(function) {}

  /// Views an array, a Tensor or a list of them, and keeps it alive. A number is a float32 scalar.
  [[nodiscard]] Tensor tensor(const char* name, nb::handle value) const;
  /// None gives an undefined tensor.
  [[nodiscard]] Tensor optional_tensor(const char* name, nb::handle value) const;
  /// One array that can be written through.
  [[nodiscard]] Tensor writable_tensor(const char* name, nb::handle value) const;
  [[nodiscard]] bool boolean(const char* name, nb::handle value) const;
  [[nodiscard]] std::optional<bool> optional_boolean(const char* name, nb::handle value) const;
  [[nodiscard]] int64_t integer(const char* name, nb::handle value) const;
  [[nodiscard]] int thread_count(const char* name, nb::handle value) const;
  /// One integer or a sequence of them; None gives an empty list.
  [[nodiscard]] std::vector<int64_t> integers(const char* name, nb::handle value) const;
  [[nodiscard]] float real(const char* name, nb::handle value) const;
  [[nodiscard]] std::optional<float> optional_real(const char* name, nb::handle value) const;
  [[nodiscard]] std::string text(const char* name, nb::handle value) const;
  [[nodiscard]] DType dtype(const char* name, nb::handle value) const;
  [[nodiscard]] Device device(const char* name, nb::handle value) const;

  /// A value of an enum of op_options.h, by its name.
  template <class Enum>
  [[nodiscard]] Enum choice(const char* name, nb::handle value) const {
    return static_cast<Enum>(index_among(value_names(Enum{}), name, value));
  }

  [[nodiscard]] std::string_view one_of(std::span<const std::string_view> choices, const char* name,
                                        nb::handle value) const {
    return choices[index_among(choices, name, value)];
  }

  [[nodiscard]] std::string subject(const char* name) const;
  [[noreturn]] void fail_type(const char* name, const char* expected, nb::handle value) const;

 private:
  [[nodiscard]] size_t index_among(std::span<const std::string_view> choices, const char* name,
                                   nb::handle value) const;
  /// Runs `convert`, and puts the function and the argument in front of its error.
  template <class Convert>
  auto naming(const char* name, Convert convert) const;

  const char* function_;
};

}  // namespace moemesh::python
