// Trace::save, in the Trace Event Format of Chrome, which Perfetto reads.
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "moemesh/files.h"
#include "moemesh/trace.h"

namespace moemesh {
namespace {

nlohmann::json details_of(const TraceEvent& event) {
  nlohmann::json details = {{"backend", backend_name(event.backend)}};
  if (event.fallback) details["fallback_reason"] = event.fallback_reason;
  if (event.host_copy_bytes != 0) details["host_copy_bytes"] = event.host_copy_bytes;
  if (event.replicated) details["replicated"] = true;
  if (!event.expert_tokens.empty()) details["expert_tokens"] = event.expert_tokens;
  for (const auto& [argument, from, to, bytes] : event.reshards) {
    details["reshards"].push_back(
        {{"argument", argument}, {"from", from}, {"to", to}, {"bytes_sent", bytes}});
  }
  for (const auto& [name, bytes] : event.collectives) {
    details["collectives"].push_back({{"name", name}, {"bytes_sent", bytes}});
  }
  return details;
}

}  // namespace

void Trace::save(const std::string& path) const {
  std::string lines;
  for (const TraceEvent& event : events()) {
    const nlohmann::json slice = {{"name", event.op},         {"ph", "X"},
                                  {"ts", 1e6 * event.start},  {"dur", 1e6 * event.seconds},
                                  {"pid", getpid()},          {"tid", event.thread},
                                  {"args", details_of(event)}};
    lines += (lines.empty() ? "\n" : ",\n") + slice.dump();
  }
  write_file(path, {R"({"traceEvents": [)", lines, "\n]}\n"});
}

}  // namespace moemesh
