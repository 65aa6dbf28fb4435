#include <cstring>

#include "test_runtime/state.h"

namespace acl_test {
namespace {

using Memory = std::vector<uint8_t>;

bool is_device_address(const void* address) {
  return reinterpret_cast<uintptr_t>(address) >= State().next_address;
}

}  // namespace

uint8_t* resolve(const void* address, size_t bytes) {
  require(is_device_address(address), "a host address stands for device memory");
  const auto at = reinterpret_cast<uintptr_t>(address);
  const auto after = state().objects.upper_bound(at);
  Object* object = after == state().objects.begin() ? nullptr : &std::prev(after)->second;
  Memory* memory = object == nullptr ? nullptr : std::any_cast<Memory>(&object->value);
  const size_t offset = memory == nullptr ? 0 : at - std::prev(after)->first;
  require(memory != nullptr && offset <= memory->size(), "device memory is used after aclrtFree");
  require(bytes <= memory->size() - offset, "an access passes the end of an allocation");
  require(object->card == current_card(), "the memory is another card's");
  return memory->data() + offset;
}

}  // namespace acl_test

using namespace acl_test;

aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy /*policy*/) {
  return guarded(__func__, [&] {
    require(bytes > 0, "the size must not be 0");
    ++state().counts.allocations;
    *address = add_object({"memory", current_card(), Memory(bytes, 0xff)}, bytes);
  });
}

// It does not wait for work that uses the memory.
aclError aclrtFree(void* address) {
  return guarded(__func__, [&] { remove_object<Memory>(address, "memory"); });
}

// Nor does this wait for any stream.
aclError aclrtMemcpy(void* target, size_t room, const void* source, size_t bytes,
                     aclrtMemcpyKind kind) {
  return guarded(__func__, [&] {
    require(state().captures == 0, "it is not allowed during a capture");
    require(bytes <= room, "the target is too small");
    const bool to_host = kind == ACL_MEMCPY_DEVICE_TO_HOST;
    const bool from_host = kind == ACL_MEMCPY_HOST_TO_DEVICE;
    require(is_device_address(target) != to_host && is_device_address(source) != from_host,
            "the addresses do not fit the kind of copy");
    ++state().counts.host_copies;
    std::memcpy(to_host ? target : resolve(target, bytes),
                from_host ? source : resolve(source, bytes), bytes);
  });
}

aclError aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t bytes,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  return guarded(__func__, [&] {
    require(bytes <= room, "the target is too small");
    require(kind == ACL_MEMCPY_DEVICE_TO_DEVICE, "the test runtime has no pinned host memory");
    require_aligned(target, "the target");
    require_aligned(source, "the source");
    enqueue(stream, [=] { std::memcpy(resolve(target, bytes), resolve(source, bytes), bytes); });
  });
}
