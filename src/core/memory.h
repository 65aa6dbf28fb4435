#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "moemesh/tensor.h"

namespace moemesh {

/// Uninitialised host memory, aligned to a cache line. Large blocks ask for huge pages, and their
/// pages belong to the NUMA node that first touches them. `what` is for the OutOfMemory error.
std::shared_ptr<std::byte> allocate_host(int64_t bytes, std::string_view what);

/// The same in fresh pages, which go back to the system when they are freed.
std::shared_ptr<std::byte> map_pages(int64_t bytes, std::string_view what);

/// The same on the NUMA node of one of this process's slices.
std::shared_ptr<std::byte> map_pages_for(int slice, int64_t bytes, std::string_view what);

/// The part of available_memory() that all processes of the host share.
int64_t available_on_host();

/// The deleter of a read-only mapping of a file. Its type is how a tensor is known to view one.
struct UnmapFile {
  size_t length;
  void operator()(void* base) const;
};

/// How a back end other than the CPU holds data.
class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;
  virtual std::shared_ptr<std::byte> allocate(int index, int64_t bytes) = 0;
  virtual void upload(int index, std::byte* device, const std::byte* host, int64_t bytes) = 0;
  virtual void download(int index, std::byte* host, const std::byte* device, int64_t bytes) = 0;
  virtual void copy(int index, std::byte* target, const std::byte* source, int64_t bytes) = 0;
  /// False while this thread's calls may not wait for the device, and so cannot upload or download.
  [[nodiscard]] virtual bool reaches_host() const { return true; }
};

/// `memory` must live as long as the program.
void register_device_memory(Backend backend, DeviceMemory& memory);

/// Throws if this build lacks the back end.
DeviceMemory& device_memory(Backend backend);

/// Tensor::copy_from between any devices. A target that is not on the CPU must be contiguous.
void overwrite(const Tensor& target, const Tensor& values);

}  // namespace moemesh
