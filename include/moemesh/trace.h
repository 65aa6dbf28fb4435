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
};

namespace tracing {
struct Log;
}

/// Records the calls that its thread makes, from construction until stop() or destruction.
/// Traces may overlap, and each then sees every call.
class MOEMESH_API Trace {
 public:
  Trace();
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  void stop();
  [[nodiscard]] std::vector<TraceEvent> events() const;
  /// The sum over all the collectives of all the events.
  [[nodiscard]] int64_t bytes_sent() const;

 private:
  std::shared_ptr<tracing::Log> log_;
};

}  // namespace moemesh
