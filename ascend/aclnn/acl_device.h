// The operators on a card, through the aclnn functions of the installed operator package.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "host/device.h"

struct aclOpExecutor;

namespace moe_ascend {

// May be used from any thread. A thread that has an ACL context gets it back after each call. ACL
// cannot unset one, so a thread that had none is left with this card's. A caller's stream is used
// in the thread's context if that is on this card, and else in the card's default context.
class AclDevice final : public Device {
 public:
  explicit AclDevice(int index);
  ~AclDevice() override;

  static int count();
  std::string soc_name() const;

  void* allocate(size_t bytes) override;
  void release(void* data) noexcept override;
  void upload(void* target, const void* source, size_t bytes, Stream stream) override;
  void download(void* target, const void* source, size_t bytes, Stream stream) override;
  void copy(void* target, const void* source, size_t bytes, Stream stream) override;
  void launch(const Call& call, Stream stream, const LendWorkspace& lend) override;
  void synchronize(Stream stream) override;

  // Any aclnn operator, by its two functions.
  using Prepare = std::function<int(uint64_t* workspace_bytes, aclOpExecutor**)>;
  using Execute = int(void* workspace, uint64_t bytes, aclOpExecutor*, void* stream);
  void launch_aclnn(const std::string& op, const Prepare& prepare, Execute* execute, Stream stream,
                    const LendWorkspace& lend);

  // The card's time for what `enqueue` puts on the device's own stream.
  float milliseconds_of(const std::function<void()>& enqueue);

  // Captures the same in a graph, and runs none of it. The function that it returns queues a
  // replay. The stream's workspace must be large enough already.
  std::function<void()> capture(const std::function<void()>& enqueue);

 private:
  struct Workspace {
    void* data = nullptr;
    size_t bytes = 0;
  };

  void* resolve(Stream stream) const { return stream == nullptr ? stream_ : stream->handle; }
  void* context_of(Stream stream) const;
  void* workspace_on(Stream stream, size_t bytes);
  template <typename... Arguments>
  void run(const std::string& op, Stream stream, const LendWorkspace& lend, Arguments... arguments);

  int index_;
  void* context_ = nullptr;
  void* stream_ = nullptr;
  // A stream runs its operators in turn, so they share one workspace.
  std::mutex launch_mutex_;
  std::map<std::pair<void*, void*>, Workspace> workspaces_;  // by context and stream
};

}  // namespace moe_ascend
