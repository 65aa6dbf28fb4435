#include "core/tracing.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>

#include "core/brief_lock.h"
#include "core/recording.h"

namespace moemesh {
namespace tracing {

struct Log {
  std::atomic<bool> stopped{false};
  std::vector<TraceEvent> events;  // under brief_lock()
};

namespace {

thread_local TraceEvent* innermost_event = nullptr;

Logs* logs_of_all_threads = nullptr;  // under brief_lock(); never freed, since ops may run at exit
std::atomic<bool> traces_all_threads{false};

/// Counts from 1970, but never jumps.
double seconds_now() {
  using namespace std::chrono;
  static std::atomic<double> offset{0};
  const double steady = duration<double>(steady_clock::now().time_since_epoch()).count();
  if (offset == 0)
    offset = duration<double>(system_clock::now().time_since_epoch()).count() - steady;
  return steady + offset;
}

}  // namespace

Logs& thread_logs() {
  thread_local Logs logs;
  // A trace may be stopped from any thread, so each thread tidies its own list.
  std::erase_if(logs, [](const auto& log) { return log->stopped.load(); });
  return logs;
}

TraceEvent* current_event() { return innermost_event; }

Scope::Scope(std::string_view op) : outer_(innermost_event) {
  if ((!thread_logs().empty() || traces_all_threads) && Recording::current() == nullptr) {
    event_ = std::make_unique<TraceEvent>();
    event_->op = op;
    event_->thread = static_cast<int>(syscall(SYS_gettid));  // glibc has gettid() only since 2.30.
    event_->start = seconds_now();
  }
  innermost_event = event_.get();
}

Scope::~Scope() { innermost_event = outer_; }

void Scope::commit() const {
  constexpr size_t kMostEventsOfAllThreads = 200'000;
  if (!event_) return;
  event_->seconds = seconds_now() - event_->start;
  const Logs& own = thread_logs();
  const auto lock = brief_lock();
  for (const auto& log : own) log->events.push_back(*event_);
  if (!traces_all_threads) return;
  for (const auto& log : *logs_of_all_threads) {
    if (log->events.size() < kMostEventsOfAllThreads) log->events.push_back(*event_);
  }
}

}  // namespace tracing

Trace::Trace() : Trace(Threads::This) {}

Trace::Trace(Threads threads) : log_(std::make_shared<tracing::Log>()) {
  if (threads == Threads::This) {
    tracing::thread_logs().push_back(log_);
    return;
  }
  const auto lock = brief_lock();
  if (tracing::logs_of_all_threads == nullptr) tracing::logs_of_all_threads = new tracing::Logs();
  tracing::logs_of_all_threads->push_back(log_);
  tracing::traces_all_threads = true;
}

Trace::~Trace() { stop(); }

void Trace::stop() {
  log_->stopped = true;
  if (!tracing::traces_all_threads) return;
  const auto lock = brief_lock();
  std::erase(*tracing::logs_of_all_threads, log_);
  tracing::traces_all_threads = !tracing::logs_of_all_threads->empty();
}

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
