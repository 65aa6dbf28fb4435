#include "ascend/devices.h"

#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "core/check.h"
#include "core/context.h"
#include "core/memory.h"
#include "core/start_thread.h"
#include "emulator/sim_device.h"
#include "moemesh/ascend.h"
#include "moemesh/runtime.h"

#ifdef MOEMESH_WITH_CANN
#include "aclnn/acl_device.h"
#endif

namespace moemesh {
namespace ascend {
namespace {

thread_local moe_ascend::Stream thread_stream = nullptr;

ascend_sim::Soc emulated_soc() {
  const char* name = std::getenv("MOEMESH_ASCEND_SOC");
  try {
    return ascend_sim::find_soc(name == nullptr || *name == '\0' ? "910B1" : name);
  } catch (const std::invalid_argument& error) {
    fail("MOEMESH_ASCEND_SOC: {}", error.what());
  }
}

/// A card stays open until the process ends, since tensors may be released during exit.
std::shared_ptr<moe_ascend::Device> open_device([[maybe_unused]] Device device) {
#ifdef MOEMESH_WITH_CANN
  if (device.backend == Backend::Ascend) {
    static std::mutex mutex;
    static auto& cards = *new std::map<int, std::shared_ptr<moe_ascend::AclDevice>>();
    const std::lock_guard lock(mutex);
    auto& card = cards[device.index];
    if (!card) card = std::make_shared<moe_ascend::AclDevice>(device.index);
    return card;
  }
#endif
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
  explicit AscendMemory(Backend backend) : backend_(backend) {}

  std::shared_ptr<std::byte> allocate(int index, int64_t bytes) override {
    return translating_errors([&] {
      const auto device = open_device({backend_, index});
      return std::shared_ptr<std::byte>(
          static_cast<std::byte*>(device->allocate(static_cast<size_t>(bytes))),
          [device](std::byte* data) { device->release(data); });
    });
  }

  void upload(int index, std::byte* target, const std::byte* host, int64_t bytes) override {
    run_on({backend_, index}, [&](moe_ascend::Device& device, moe_ascend::Stream stream) {
      device.upload(target, host, static_cast<size_t>(bytes), stream);
    });
  }

  void download(int index, std::byte* host, const std::byte* source, int64_t bytes) override {
    run_on({backend_, index}, [&](moe_ascend::Device& device, moe_ascend::Stream stream) {
      device.download(host, source, static_cast<size_t>(bytes), stream);
    });
  }

 private:
  Backend backend_;
};

[[maybe_unused]] const bool kMemoryRegistered = [] {
  for (const Backend backend : backends()) {
    register_device_memory(backend, *new AscendMemory(backend));
  }
  return true;
}();

}  // namespace

std::vector<Backend> backends() {
#ifdef MOEMESH_WITH_CANN
  return {Backend::AscendSim, Backend::Ascend};
#else
  return {Backend::AscendSim};
#endif
}

void run_on(Device device, const Work& work) {
  translating_errors([&] {
    const auto opened = open_device(device);
    // After a failure too: the caller is about to free what the queued work uses.
    try {
      work(*opened, thread_stream);
    } catch (...) {
      opened->synchronize(thread_stream);
      throw;
    }
    opened->synchronize(thread_stream);
  });
}

}  // namespace ascend

AscendStreamScope::AscendStreamScope(void* stream)
    : previous_(std::exchange(ascend::thread_stream, stream)) {}

AscendStreamScope::~AscendStreamScope() { ascend::thread_stream = previous_; }

}  // namespace moemesh
