#pragma once

#include <atomic>
#include <utility>

#include "moemesh/context.h"

namespace moemesh {

inline constexpr int kMostThreads = 1024;

/// Something that a context keeps between calls, for a room that core knows nothing of.
struct Resource {
  virtual ~Resource() = default;
};

struct ResourceSlot {
  ~ResourceSlot() { delete held.load(); }
  std::atomic<Resource*> held{nullptr};
};

/// A call's sole use of what a slot holds. A call that finds the slot empty makes its own, and the
/// slot keeps one afterwards, however many threads have called.
class Lease {
 public:
  template <class T>
  Lease(ResourceSlot& slot, std::in_place_type_t<T> /*kind*/)
      : slot_(slot), leased_(slot.held.exchange(nullptr)) {
    if (leased_ == nullptr) leased_ = new T();
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { delete slot_.held.exchange(leased_); }

  template <class T>
  [[nodiscard]] T& as() const {
    return *static_cast<T*>(leased_);
  }

 private:
  ResourceSlot& slot_;
  Resource* leased_;
};

/// A context's memory.
struct Workspace {
  ResourceSlot crew;       ///< the arena, and the workers' scratch
  ResourceSlot schedules;  ///< of the programs that have run
};

/// The settings that the bits of a result may depend on.
struct Arithmetic {
  bool exact_activations = false;
  bool batch_invariant = false;

  bool operator==(const Arithmetic&) const = default;
};

/// What a call that starts now on this thread has. The pointers are never null, but for `executor`.
struct Settings {
  int threads;
  Arithmetic arithmetic;
  const Executor* executor;
  ResourceSlot* thread_pool;
  Workspace* workspace;
};

Settings current_settings();

/// Sets the threads of a call until the user chooses, so that ranks can share a host's cores.
void set_default_num_threads(int count);

/// The check of this thread's innermost InterruptScope, or null.
const std::function<void()>* interrupt_check();

inline void check_interrupt() {
  if (const auto* check = interrupt_check()) (*check)();
}

}  // namespace moemesh
