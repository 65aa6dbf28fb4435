// The three operators as a host program calls them, on a card or on the emulator.
#pragma once

#include <cstddef>

#include "host/numbers.h"
#include "op_host/moe_plan.h"

namespace moe_ascend {

// A dense row-major array in device memory.
struct Array {
  void* data = nullptr;
  Type type = Type::kFloat16;
  Shape shape;

  size_t bytes() const {
    size_t total = size_of(type);
    for (const int64_t dim : shape) total *= static_cast<size_t>(dim);
    return total;
  }
};

struct RoutingCall {
  Array x;           // [T, H]
  Array w_gate;      // [H, E]
  Array expert_ids;  // out: [T, K]
  Array weights;     // out: [T, K]
  RoutingOptions options;
};

struct FfnCall {
  Array x;               // [T, H]
  Array expert_ids;      // [T, K]
  Array weights;         // [T, K]
  Array expert_weights;  // [E, 3I, H]
  Array expert_out;      // out: [T, K, H]
  bool weight_input = false;
};

struct CombineCall {
  Array expert_out;  // [T, K, H]
  Array expert_ids;  // [T, K]
  Array weights;     // [T, K]
  Array y;           // out: [T, H]
};

// An aclrtStream. Null is the device's own stream.
using Stream = void*;

// A wrong argument throws std::invalid_argument, any other failure std::runtime_error.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual void* allocate(size_t bytes) = 0;
  // Work that uses the memory must be complete.
  virtual void release(void* data) noexcept = 0;

  // Copies wait for the stream's earlier work, and are complete when they return.
  virtual void upload(void* target, const void* source, size_t bytes, Stream stream) = 0;
  virtual void download(void* target, const void* source, size_t bytes, Stream stream) = 0;

  // Operators may return before they have run.
  virtual void route(const RoutingCall& call, Stream stream) = 0;
  virtual void expert_ffn(const FfnCall& call, Stream stream) = 0;
  virtual void combine(const CombineCall& call, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;
};

}  // namespace moe_ascend
