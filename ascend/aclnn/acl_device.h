// The operators on a card, through the aclnn functions of the installed operator package.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "host/device.h"

namespace moe_ascend {

// May be used from any thread. A thread that has an ACL context gets it back after each call. ACL
// cannot unset one, so a thread that had none is left with this card's.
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

  Stream resolve(Stream stream) const { return stream == nullptr ? stream_ : stream; }
  void* workspace_on(Stream stream, size_t bytes);
  template <typename... Arguments>
  void run(const std::string& op, Stream stream, const LendWorkspace& lend, Arguments... arguments);

  int index_;
  void* context_ = nullptr;
  Stream stream_ = nullptr;
  // A stream runs its operators in turn, so they share one workspace.
  std::mutex launch_mutex_;
  std::map<Stream, Workspace> workspaces_;
};

}  // namespace moe_ascend
