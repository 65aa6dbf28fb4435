// The operators on a card, through the aclnn functions of the installed operator package.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "host/device.h"

namespace moe_ascend {

// May be used from any thread, and leaves the thread's current ACL context as it found it.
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
  void route(const RoutingCall& call, Stream stream) override;
  void expert_ffn(const FfnCall& call, Stream stream) override;
  void combine(const CombineCall& call, Stream stream) override;
  void synchronize(Stream stream) override;

  // The card's time for what `enqueue` puts on the device's own stream.
  float milliseconds_of(const std::function<void()>& enqueue);

 private:
  struct Workspace {
    void* data = nullptr;
    size_t bytes = 0;
  };

  Stream resolve(Stream stream) const { return stream == nullptr ? stream_ : stream; }
  void* workspace_on(Stream stream, size_t bytes);
  template <typename... Arguments>
  void launch(const std::string& op, Stream stream, Arguments... arguments);

  int index_;
  void* context_ = nullptr;
  Stream stream_ = nullptr;
  // A stream runs its operators in turn, so they share one workspace.
  std::mutex launch_mutex_;
  std::map<Stream, Workspace> workspaces_;
};

}  // namespace moe_ascend
