// Arrays in a device's memory, which are released together.
#pragma once

#include <memory>
#include <vector>

#include "host/device.h"

namespace moe_ascend {

class DeviceArrays {
 public:
  explicit DeviceArrays(Device& device) : device_(device) {}

  Array make_array(Type type, const Shape& shape, const void* values = nullptr) {
    Array array{nullptr, type, shape};
    array.data = device_.allocate(array.bytes());
    memory_.emplace_back(array.data, [&device = device_](void* data) { device.release(data); });
    if (values != nullptr) device_.upload(array.data, values, array.bytes(), nullptr);
    return array;
  }

  // Of an array of floats.
  std::vector<double> values_of(const Array& array) const {
    const size_t size = size_of(array.type);
    std::vector<uint8_t> bytes(array.bytes());
    device_.download(bytes.data(), array.data, bytes.size(), nullptr);
    std::vector<double> values(bytes.size() / size);
    for (size_t i = 0; i < values.size(); ++i) {
      uint32_t bits = 0;  // hosts of these cards are little-endian
      std::memcpy(&bits, &bytes[i * size], size);
      values[i] = decode(array.type, bits);
    }
    return values;
  }

 protected:
  Device& device_;

 private:
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace moe_ascend
