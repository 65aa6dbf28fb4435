#include "core/tracing.h"

#include <atomic>

#include "core/brief_lock.h"

namespace moemesh {
namespace tracing {

struct Log {
  std::atomic<bool> stopped{false};
  std::vector<TraceEvent> events;  // under brief_lock()
};

namespace {
thread_local TraceEvent* innermost_event = nullptr;
}

Logs& thread_logs() {
  thread_local Logs logs;
  // A trace may be stopped from any thread, so each thread tidies its own list.
  std::erase_if(logs, [](const auto& log) { return log->stopped.load(); });
  return logs;
}

TraceEvent* current_event() { return innermost_event; }

Scope::Scope(std::string_view op) : outer_(innermost_event) {
  if (!thread_logs().empty()) {
    event_ = std::make_unique<TraceEvent>();
    event_->op = op;
  }
  innermost_event = event_.get();
}

Scope::~Scope() { innermost_event = outer_; }

void Scope::commit() const {
  if (!event_) return;
  for (const auto& log : thread_logs()) {
    const auto lock = brief_lock();
    log->events.push_back(*event_);
  }
}

}  // namespace tracing

Trace::Trace() : log_(std::make_shared<tracing::Log>()) { tracing::thread_logs().push_back(log_); }

Trace::~Trace() { stop(); }

void Trace::stop() { log_->stopped = true; }

std::vector<TraceEvent> Trace::events() const {
  const auto lock = brief_lock();
  return log_->events;
}

int64_t Trace::bytes_sent() const {
  const auto lock = brief_lock();
  int64_t bytes = 0;
  for (const TraceEvent& event : log_->events) {
    for (const CollectiveEvent& collective : event.collectives) bytes += collective.bytes_sent;
  }
  return bytes;
}

}  // namespace moemesh
