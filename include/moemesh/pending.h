#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "moemesh/export.h"
#include "moemesh/tensor.h"

namespace moemesh {

class Pending;

/// Returns at once, and runs `work` on the library's background thread. Calls run one at a time in
/// the order of submission, each in the context that it was submitted in, and show in the
/// submitter's traces. `work` must not submit or wait for another call, nor use a mesh.
MOEMESH_API Pending submit(std::function<Tensor()> work);

/// A call that runs in the background. Its inputs must keep their values until it is done.
/// Copies share the call, and the last one to go waits for it.
class MOEMESH_API Pending {
 public:
  [[nodiscard]] bool done() const;
  /// Whether the call ended within `timeout`.
  [[nodiscard]] bool wait_for(std::chrono::duration<double> timeout) const;
  /// Stops the call at its next task, or keeps it from starting. Its error is then Interrupted.
  void cancel() const;
  /// Waits for the call, and returns its result or throws its error, as often as it is asked.
  [[nodiscard]] Tensor result() const;

 private:
  friend Pending submit(std::function<Tensor()> work);
  struct Job;
  explicit Pending(std::shared_ptr<Job> job) : job_(std::move(job)) {}

  std::shared_ptr<Job> job_;
};

}  // namespace moemesh
