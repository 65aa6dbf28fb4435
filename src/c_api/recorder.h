// What the C functions that record go through.
#pragma once

#include <map>
#include <mutex>

#include "api/program_builder.h"
#include "c_api/boundary.h"

struct moemesh_recorder {
  struct Placeholder {
    std::unique_ptr<const moemesh_array> array;
    moemesh::Tensor tensor;
  };

  std::optional<moemesh_context> context;
  std::mutex mutex;
  std::unique_ptr<moemesh::api::ProgramBuilder> builder;  ///< Null once it has finished.
  std::map<const moemesh_array*, Placeholder> placeholders;
};

namespace moemesh::c_api {

/// Reads a recorder's placeholders too.
class RecordedArguments : public Arguments {
 public:
  RecordedArguments(const char* function, moemesh_recorder& recorder);

  using Arguments::tensor;
  [[nodiscard]] Tensor tensor(const char* name, const moemesh_array* array) const;
  template <class Handle>
  [[nodiscard]] Tensor optional_tensor(const char* name, const Handle* handle) const {
    return handle == nullptr ? Tensor() : tensor(name, handle);
  }
  [[nodiscard]] const Tensor& placeholder(const char* name, const moemesh_array* array) const;
  /// The placeholder that a result is written to, or no tensor for a new one.
  [[nodiscard]] Tensor target(const char* name, const moemesh_array** place) const;
  /// Puts a new placeholder for `result` at `place`, unless one is there.
  void give(const Tensor& result, const moemesh_array** place) const;

 private:
  moemesh_recorder& recorder_;
};

/// Runs body(arguments) while the recorder takes this thread's ops.
template <class Body>
moemesh_status record(moemesh_recorder* recorder, const char* function, const Body& body) noexcept {
  const bool has_context = recorder != nullptr && recorder->context;
  return run_in(has_context ? &*recorder->context : nullptr, [&] {
    const std::lock_guard lock(Arguments(function).required("recorder", recorder).mutex);
    const RecordedArguments read(function, *recorder);
    const api::Recorder::Scope scope(recorder->builder->recorder());
    body(read);
  });
}

}  // namespace moemesh::c_api
