// The device `ascend`. Only a build with CANN, or with the test runtime, has this file.
#include <map>
#include <mutex>

#include "aclnn/acl_device.h"
#include "ascend/devices.h"

namespace moemesh::ascend {
namespace {

/// A card stays open until the process ends, since tensors may be released during exit.
std::shared_ptr<moe_ascend::Device> open_card(int index) {
  static std::mutex mutex;
  static auto& cards = *new std::map<int, std::shared_ptr<moe_ascend::AclDevice>>();
  const std::lock_guard lock(mutex);
  auto& card = cards[index];
  if (!card) card = std::make_shared<moe_ascend::AclDevice>(index);
  return card;
}

[[maybe_unused]] const bool kCardRegistered = (register_backend(Backend::Ascend, open_card), true);

}  // namespace
}  // namespace moemesh::ascend
