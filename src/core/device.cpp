#include "moemesh/device.h"

#include <charconv>

#include "core/check.h"
#include "core/local_rank.h"

namespace moemesh {

std::string_view backend_name(Backend backend) {
  switch (backend) {
    case Backend::Ascend:
      return "ascend";
    case Backend::AscendSim:
      return "ascend-sim";
    default:
      return "cpu";
  }
}

Device parse_device(std::string_view name) {
  for (const Backend backend : {Backend::Cpu, Backend::Ascend, Backend::AscendSim}) {
    if (name == backend_name(backend)) return {backend, 0};
  }
  if (name == "ascend:local") return parse_device(fmt::format("ascend:{}", local_rank()));
  constexpr std::string_view kCardPrefix = "ascend:";
  if (name.starts_with(kCardPrefix)) {
    int index = -1;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kCardPrefix.size(), end, index);
    if (parsed.ptr == end && index >= 0) return {Backend::Ascend, index};
  }
  fail("unknown device '{}'; expected cpu, ascend, ascend:N, ascend:local or ascend-sim", name);
}

std::string device_name(Device device) {
  if (device.index == 0) return std::string(backend_name(device.backend));
  return fmt::format("{}:{}", backend_name(device.backend), device.index);
}

}  // namespace moemesh
