#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "moemesh/device.h"

namespace moemesh {

/// Uninitialised host memory, aligned to a cache line. Large blocks ask for huge pages, and their
/// pages belong to the NUMA node that first touches them. Throws std::bad_alloc.
std::shared_ptr<std::byte> allocate_host(int64_t bytes);

/// How a back end other than the CPU holds data.
class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;
  virtual std::shared_ptr<std::byte> allocate(int index, int64_t bytes) = 0;
  virtual void upload(int index, std::byte* device, const std::byte* host, int64_t bytes) = 0;
  virtual void download(int index, std::byte* host, const std::byte* device, int64_t bytes) = 0;
};

/// `memory` must live as long as the program.
void register_device_memory(Backend backend, DeviceMemory& memory);

/// Throws if this build lacks the back end.
DeviceMemory& device_memory(Backend backend);

}  // namespace moemesh
