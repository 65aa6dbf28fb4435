// The operators as a host program calls them, on a card or on the emulator.
#pragma once

#include <functional>
#include <variant>

#include "host/calls.h"

namespace moe_ascend {

using Call = std::variant<RouteCall<>, FfnCall<>, QuantFfnCall<>, CombineCall<>, MatmulCall,
                          MoeRoutingTopKCall, MoeExpertFfnCall, MoeCombineCall>;

// Calls use(the operator's name, its arguments...).
template <typename Use>
void spell_out(const Call& call, Use use) {
  std::visit(
      [&use](const auto& one) {
        std::apply([&](const auto&... all) { use(one.kOperator, all...); }, one.arguments());
      },
      call);
}

// Returns device memory for one launch. Null, or no function, leaves that to the device.
using LendWorkspace = std::function<void*(size_t bytes)>;

// An aclrtStream of the calling thread's context. A null handle is that context's default stream.
struct CallerStream {
  void* handle;
};

// Without a caller's stream, the device uses one of its own.
using Stream = const CallerStream*;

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

  // These two may return before they have run.
  virtual void copy(void* target, const void* source, size_t bytes, Stream stream) = 0;
  virtual void launch(const Call& call, Stream stream, const LendWorkspace& lend) = 0;
  virtual void synchronize(Stream stream) = 0;
};

}  // namespace moe_ascend
