// The test runtime: ACL and aclnn over the emulator, as strict as their documentation allows.
//
// Work runs only when its stream is synchronised, and the host cannot dereference a device address,
// so a missing wait or copy shows at once. Neither an address nor a handle is ever used twice.
#pragma once

#include <any>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "acl_test.h"

namespace acl_test {

constexpr int kCards = 2;

class BrokenRule : public std::logic_error {
  using std::logic_error::logic_error;
};

inline void require(bool holds, const std::string& rule) {
  if (!holds) throw BrokenRule(rule);
}

// Of a copy within a card, and of any piece of a larger allocation.
inline void require_aligned(const void* address, const std::string& what) {
  require(reinterpret_cast<uintptr_t>(address) % 64 == 0, what + " is not aligned to 64 bytes");
}

using Task = std::function<void()>;
using Graph = std::vector<Task>;

struct Stream {
  aclrtContext context = nullptr;
  std::vector<Task> queued{};
  std::optional<Graph> captured{};
};

struct Context {
  int card;
  Stream default_stream;  // what a null stream means

  aclrtContext handle() const { return default_stream.context; }
};

struct Object {
  const char* kind;
  int card;  // -1 for what belongs to none
  std::any value;
};

struct State {
  std::mutex mutex;
  bool initialised = false;
  int users_of_card[kCards] = {};
  aclrtContext default_contexts[kCards] = {};
  std::map<aclrtContext, Context> contexts;
  int captures = 0;
  std::map<uintptr_t, Object> objects;
  uintptr_t next_address = uintptr_t{0xd} << 60U;
  AclTestCounts counts{};
  std::string faults;
  const char* function = "";  // the one that holds the mutex
};

State& state();
Context& current_context();
inline int current_card() { return current_context().card; }

// Memory takes `bytes` of addresses.
void* new_handle(size_t bytes = 1);

// Returns the handle.
void* add_object(Object object, size_t bytes = 1);

template <typename T>
T& object_at(const void* handle, const char* kind) {
  const auto found = state().objects.find(reinterpret_cast<uintptr_t>(handle));
  T* value = found == state().objects.end() ? nullptr : std::any_cast<T>(&found->second.value);
  require(value != nullptr, std::string("the ") + kind + " is destroyed, or never was one");
  const int card = found->second.card;
  require(card < 0 || card == current_card(), std::string("the ") + kind + " is another card's");
  return *value;
}

template <typename T>
void remove_object(const void* handle, const char* kind) {
  object_at<T>(handle, kind);
  state().objects.erase(reinterpret_cast<uintptr_t>(handle));
}

// Where the bytes at a device address are kept.
uint8_t* resolve(const void* address, size_t bytes);

// `task`, or the failure that ACL_TEST_FAILURES names for the function that is running.
Task with_any_failure(Task task);

// Into the graph, while the stream is captured.
void enqueue(aclrtStream stream, Task task);

// Runs the body of a function under the lock, and turns what it throws into a status.
aclError guarded(const char* function, const std::function<void()>& body);

}  // namespace acl_test
