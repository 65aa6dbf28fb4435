#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "moemesh/device.h"
#include "moemesh/export.h"

namespace moemesh {

/// One change of a tensor's placements.
struct ReshardEvent {
  std::string argument;
  std::string from;
  std::string to;
  int64_t bytes_sent = 0;
};

/// One exchange between ranks.
struct CollectiveEvent {
  std::string name;
  int64_t bytes_sent = 0;
};

/// One call of an op. Byte counts are this rank's.
struct TraceEvent {
  std::string op;
  Backend backend = Backend::Cpu;  ///< Where the kernel ran.
  bool fallback = false;           ///< The inputs asked for a device, but the CPU did the work.
  std::string fallback_reason;
  bool replicated = false;  ///< The op has no sharding rule, so every rank got all the inputs.
  std::vector<ReshardEvent> reshards;
  std::vector<CollectiveEvent> collectives;
  double start = 0;  ///< In seconds since 1970, so that the traces of several ranks line up.
  double seconds = 0;
  int64_t thread = 0;  ///< The operating system's number for it.
  /// Of an op that takes ids and experts: the slots of this rank's tokens that chose each expert.
  std::vector<int64_t> expert_tokens;
  int64_t host_copy_bytes = 0;  ///< Between a device and the host, either way.
};

namespace tracing {
struct Log;
}

/// Records the calls that its thread makes, from construction until stop() or destruction.
/// Traces may overlap, and each then sees every call.
class MOEMESH_API Trace {
 public:
  /// A trace of all threads may run beside a server, and so keeps only its first 200000 events.
  enum class Threads : uint8_t { This, All };

  Trace();
  explicit Trace(Threads threads);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  void stop();
  [[nodiscard]] std::vector<TraceEvent> events() const;
  /// The sum over all the collectives of all the events.
  [[nodiscard]] int64_t bytes_sent() const;
  /// Writes the events as JSON that Perfetto opens.
  void save(const std::string& path) const;

 private:
  std::shared_ptr<tracing::Log> log_;
};

}  // namespace moemesh
