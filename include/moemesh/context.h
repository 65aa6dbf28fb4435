#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "moemesh/export.h"

namespace moemesh {

/// Lends the host's threads to one job. It calls work(job) up to `workers` times, on any threads,
/// side by side or in turn, and returns when all those calls have. `work` does not throw.
using Executor = std::function<void(int workers, void (*work)(void* job), void* job)>;

/// What is left out comes from the enclosing context, and in the end from the set_* functions.
struct ContextOptions {
  /// The caller's included; 0 means the cores that this process may use. Unless there is an
  /// executor, the context starts threads of its own, and so runs beside other contexts.
  std::optional<int> threads = {};
  std::optional<bool> exact_activations = {};
  std::optional<bool> batch_invariant = {};
  Executor executor = {};
};

/// Where and how calls run: their settings, threads and workspace. Copies share all three, and any
/// number of threads may use one at once. Its threads end with its last copy.
class MOEMESH_API Context {
 public:
  explicit Context(ContextOptions options = {});

  /// What this thread's calls have now, with nothing left to inherit, to carry to another thread.
  static Context current();

  /// Changes ContextOptions::threads for the calls that start from now on.
  void set_threads(int count) const;

  /// For the library's own use.
  struct State;
  [[nodiscard]] const State& state() const { return *state_; }

 private:
  std::shared_ptr<State> state_;
};

/// While it lives, this thread's calls run in a context. It must end on the thread that made it.
class MOEMESH_API ContextScope {
 public:
  explicit ContextScope(Context context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const ContextScope* enclosing() const { return enclosing_; }

 private:
  Context context_;
  ContextScope* enclosing_;
};

/// While it lives, this thread's long calls run `check` between their tasks, on this thread. It
/// should be quick, and throws to stop the call, whose results are then unspecified.
class MOEMESH_API InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  std::function<void()> check_;
  const std::function<void()>* enclosing_;
};

}  // namespace moemesh
