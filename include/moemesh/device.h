#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "moemesh/export.h"

namespace moemesh {

enum class Backend : uint8_t { Cpu, Ascend, AscendSim };

struct Device {
  Backend backend = Backend::Cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// Takes "cpu", "ascend", "ascend:N", "ascend:local" (N: the rank on this host) and "ascend-sim".
MOEMESH_API Device parse_device(std::string_view name);
MOEMESH_API std::string device_name(Device device);
MOEMESH_API std::string_view backend_name(Backend backend);

}  // namespace moemesh
