#include "ascend/devices.h"

#include <cstdlib>

#include "ascend/kernels.h"
#include "ascend/stream_scope.h"
#include "ascend/weight_layout.h"
#include "core/check.h"
#include "core/context.h"
#include "core/memory.h"
#include "core/start_thread.h"
#include "core/tracing.h"
#include "emulator/sim_device.h"
#include "moemesh/runtime.h"

namespace moemesh::ascend {
namespace {

ascend_sim::Soc emulated_soc() {
  const char* name = std::getenv("MOEMESH_ASCEND_SOC");
  try {
    return ascend_sim::find_soc(name == nullptr || *name == '\0' ? "910B1" : name);
  } catch (const std::invalid_argument& error) {
    fail("MOEMESH_ASCEND_SOC: {}", error.what());
  }
}

std::shared_ptr<moe_ascend::Device> open_emulator(int /*index*/) {
  ascend_sim::LaunchOptions options;
  options.threads = num_threads();
  options.check_interrupt = check_interrupt;
  options.start_thread = start_thread;
  return std::make_shared<ascend_sim::SimDevice>(emulated_soc(), options);
}

template <class Action>
auto translating_errors(Action action) {
  try {
    return action();
  } catch (const Error&) {
    throw;
  } catch (const std::invalid_argument& error) {
    throw InvalidArgument(error.what());
  } catch (const std::runtime_error& error) {
    throw Error(error.what());
  }
}

class AscendMemory final : public DeviceMemory {
 public:
  AscendMemory(Backend backend, OpenDevice open) : backend_(backend), open_(open) {}

  [[nodiscard]] std::shared_ptr<moe_ascend::Device> open(int index) const { return open_(index); }

  std::shared_ptr<std::byte> allocate(int index, int64_t bytes) override {
    auto borrowed = borrow_workspace({backend_, index}, bytes);
    if (is_queued()) return borrowed;
    return translating_errors([&] {
      const auto device = open(index);
      return std::shared_ptr<std::byte>(
          static_cast<std::byte*>(device->allocate(static_cast<size_t>(bytes))),
          [device, borrowed](std::byte* data) { device->release(data); });
    });
  }

  void upload(int index, std::byte* target, const std::byte* host, int64_t bytes) override {
    cross_to_host(bytes);
    transfer(index, &moe_ascend::Device::upload, target, host, bytes);
  }

  void download(int index, std::byte* host, const std::byte* source, int64_t bytes) override {
    cross_to_host(bytes);
    transfer(index, &moe_ascend::Device::download, host, source, bytes);
  }

  void copy(int index, std::byte* target, const std::byte* source, int64_t bytes) override {
    if (is_aligned_for_card(target) && is_aligned_for_card(source)) {
      return transfer(index, &moe_ascend::Device::copy, target, source, bytes);
    }
    if (is_queued()) {
      fail(
          "a queued call cannot copy {} bytes on the device unless both ends are aligned to 64 "
          "bytes",
          bytes);
    }
    const auto staged = allocate_host(bytes, "a copy between unaligned addresses of a device");
    download(index, staged.get(), source, bytes);
    upload(index, target, staged.get(), bytes);
  }

  [[nodiscard]] bool reaches_host() const override { return !is_queued(); }

 private:
  static void cross_to_host(int64_t bytes) {
    if (is_queued()) {
      fail(
          "a queued call cannot copy {} bytes through the host; its inputs must lie on the "
          "device, in a form that docs/ascend.md lists as read in place",
          bytes);
    }
    if (TraceEvent* event = tracing::current_event()) event->host_copy_bytes += bytes;
  }

  template <class Method>
  void transfer(int index, Method method, std::byte* to, const std::byte* from, int64_t bytes) {
    run_on({backend_, index}, [&](Queue& queue) {
      (queue.operators().*method)(to, from, static_cast<size_t>(bytes), current_stream());
    });
  }

  Backend backend_;
  OpenDevice open_;
};

[[maybe_unused]] const bool kEmulatorRegistered =
    (register_backend(Backend::AscendSim, open_emulator), true);

}  // namespace

void register_backend(Backend backend, OpenDevice open) {
  register_device_memory(backend, *new AscendMemory(backend, open));
  register_ops(backend);
  register_placing(backend);
}

void Queue::launch(const moe_ascend::Call& call) const {
  std::shared_ptr<std::byte> workspace;
  operators_.launch(call, current_stream(), [&](size_t bytes) {
    workspace = borrow_workspace(device_, static_cast<int64_t>(bytes));
    return workspace.get();
  });
}

void run_on(Device device, const std::function<void(Queue&)>& work) {
  translating_errors([&] {
    const auto opened =
        static_cast<AscendMemory&>(device_memory(device.backend)).open(device.index);
    Queue queue(device, *opened);
    if (is_queued()) return work(queue);
    // After a failure too: the caller is about to free what the queued work uses.
    try {
      work(queue);
    } catch (...) {
      opened->synchronize(current_stream());
      throw;
    }
    opened->synchronize(current_stream());
  });
}

}  // namespace moemesh::ascend
