#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "moemesh/trace.h"

namespace moemesh::tracing {

/// The event of one call, which the code below the call fills in through current_event().
class Scope {
 public:
  explicit Scope(std::string_view op);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  /// Hands the event to the thread's traces. A call that throws first leaves no event.
  void commit() const;

 private:
  std::unique_ptr<TraceEvent> event_;
  TraceEvent* outer_;
};

/// The event of this thread's innermost Scope; null if there is none or nothing is tracing.
TraceEvent* current_event();

using Logs = std::vector<std::shared_ptr<Log>>;

/// Where this thread's events go. A thread that works for another takes over that one's logs.
Logs& thread_logs();

}  // namespace moemesh::tracing
