#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "core/check.h"
#include "moemesh/checkpoint.h"

namespace moemesh::io {

/// A name from a file, for a message: printable, in quotes, and cut short if it is very long.
std::string quote(std::string_view name);

/// Throws "<path>: <message>".
template <class Exception = InvalidArgument, class... Args>
[[noreturn]] void fail_in(std::string_view path, fmt::format_string<Args...> message,
                          Args&&... args) {
  fail<Exception>("{}: {}", printable(path), fmt::format(message, std::forward<Args>(args)...));
}

/// Throws a FileError that says what could not be done to `path`, and errno's reason.
[[noreturn]] void fail_with_errno(std::string_view path, std::string_view action);

/// Runs `body`, and adds the file and the tensor to a complaint from code that knows neither.
template <class Body>
auto about_tensor(std::string_view path, std::string_view tensor, const Body& body) {
  try {
    return body();
  } catch (const InvalidArgument& error) {
    fail_in(path, "tensor {}: {}", quote(tensor), error.what());
  }
}

}  // namespace moemesh::io
