// What every C function goes through: its arguments become C++'s, and its exceptions a status.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/check.h"
#include "moemesh/c_api.h"
#include "moemesh/context.h"
#include "moemesh/tensor.h"

namespace moemesh::lead {
class Spread;
}

struct moemesh_context {
  moemesh::Context context;
  int32_t (*should_stop)(void* user);
  void* user;
};

struct moemesh_weights {
  moemesh::Tensor tensor;
  bool has_data = true;
  std::shared_ptr<moemesh::lead::Spread> spread = {};
  std::vector<std::shared_ptr<moemesh::lead::Spread>> kept = {};
};

namespace moemesh::c_api {

inline bool is_spread(const moemesh_weights* weights) {
  return weights != nullptr && weights->spread;
}

/// The status of the exception that is being handled, whose message becomes the thread's last.
moemesh_status status_of_current_exception() noexcept;

/// Runs `body` in a context, or with the thread's own settings if that is null.
template <class Body>
moemesh_status run_in(const moemesh_context* context, const Body& body) noexcept {
  try {
    std::optional<ContextScope> scope;
    std::optional<InterruptScope> interrupts;
    if (context != nullptr) scope.emplace(context->context);
    if (context != nullptr && context->should_stop != nullptr) {
      interrupts.emplace([context] {
        if (context->should_stop(context->user) != 0) throw Interrupted("should_stop said so");
      });
    }
    body();
    return MOEMESH_OK;
  } catch (...) {
    return status_of_current_exception();
  }
}

template <class Body>
moemesh_status run(const Body& body) noexcept {
  return run_in(nullptr, body);
}

/// Converts one function's arguments. An error names the function and the argument.
class Arguments {
 public:
  explicit Arguments(const char* function, bool takes_spread = false)
      : function_(function), takes_spread_(takes_spread) {}

  template <class T>
  T& required(const char* name, T* pointer) const {
    if (pointer == nullptr) fail("{}: {} is null", function_, name);
    return *pointer;
  }

  /// Where a new handle goes. It is null until the function succeeds.
  template <class Handle>
  Handle*& result(const char* name, Handle** place) const {
    return required(name, place) = nullptr;
  }

  template <class Options>
  Options options(const Options* given, const Options& defaults) const {
    if (given == nullptr) return defaults;
    check_options_size(given->size, sizeof defaults);
    return *given;
  }

  template <class Byte, class Pointer>
  std::span<Byte> byte_range(const char* name, Pointer* data, int64_t count) const {
    if (within(name, count, 0, INT64_MAX) == 0) return {static_cast<Byte*>(data), 0};
    return {&required(name, static_cast<Byte*>(data)), static_cast<size_t>(count)};
  }

  /// These two may lack their data.
  [[nodiscard]] Tensor outline(const char* name, const moemesh_array* array) const;
  [[nodiscard]] const Tensor& outline(const char* name, const moemesh_weights* weights) const;
  [[nodiscard]] Tensor tensor(const char* name, const moemesh_array* array) const;
  [[nodiscard]] const Tensor& tensor(const char* name, const moemesh_weights* weights) const;
  template <class Handle>
  [[nodiscard]] Tensor optional_tensor(const char* name, const Handle* handle) const {
    return handle == nullptr ? Tensor() : tensor(name, handle);
  }
  [[nodiscard]] DType dtype(const char* name, moemesh_dtype number) const;
  [[nodiscard]] bool boolean(const char* name, int64_t value) const {
    return within(name, value, 0, 1) != 0;
  }
  static int64_t integer(const char* /*name*/, int64_t value) { return value; }
  static float real(const char* /*name*/, double value) { return static_cast<float>(value); }
  static std::optional<float> optional_real(const char* /*name*/, double value) {
    return value == HUGE_VAL ? std::nullopt : std::optional(static_cast<float>(value));
  }
  template <class Enum>
  [[nodiscard]] Enum choice(const char* name, int64_t value) const {
    return static_cast<Enum>(within(name, value, 0, std::ssize(value_names(Enum{})) - 1));
  }
  [[nodiscard]] int64_t within(const char* name, int64_t value, int64_t least, int64_t most) const {
    if (value >= least && value <= most) return value;
    fail("{}: {} must be from {} to {}; got {}", function_, name, least, most, value);
  }

 protected:
  [[nodiscard]] const char* function() const { return function_; }

 private:
  void check_options_size(size_t given, size_t known) const;

  const char* function_;
  bool takes_spread_;
};

}  // namespace moemesh::c_api
