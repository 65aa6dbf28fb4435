// Objects and errors.
#include "test_runtime/state.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace acl_test {
namespace {

constexpr aclError kInvalidParameter = 107000;

thread_local std::string recent_error;

void fail_on_untaken_faults() {
  if (state().faults.empty()) return;
  std::fprintf(stderr, "ACL's rules were broken:\n%s", state().faults.c_str());
  std::fflush(stdout);
  std::_Exit(3);
}

}  // namespace

State& state() {
  static State& only = *new State();  // outlives calls made during exit
  [[maybe_unused]] static const int kHooked = std::atexit(fail_on_untaken_faults);
  return only;
}

void* new_handle(size_t bytes) {
  constexpr uintptr_t kAlignment = 64;
  const uintptr_t address = state().next_address;
  state().next_address += (bytes / kAlignment + 2) * kAlignment;
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void* add_object(Object object, size_t bytes) {
  void* handle = new_handle(bytes);
  state().objects.emplace(reinterpret_cast<uintptr_t>(handle), std::move(object));
  return handle;
}

aclError guarded(const char* function, const std::function<void()>& body) {
  const std::lock_guard<std::mutex> lock(state().mutex);
  state().function = function;
  try {
    body();
    return ACL_SUCCESS;
  } catch (const std::exception& error) {
    recent_error = std::string(function) + ": " + error.what();
    // An operator that refuses its arguments breaks no rule.
    if (dynamic_cast<const std::invalid_argument*>(&error) == nullptr) {
      state().faults += recent_error + "\n";
    }
    return kInvalidParameter;
  }
}

}  // namespace acl_test

using namespace acl_test;

AclTestCounts acl_test_counts() {
  const std::lock_guard<std::mutex> lock(state().mutex);
  state().counts.live_objects = static_cast<int64_t>(state().objects.size());
  return state().counts;
}

const char* acl_test_take_faults() {
  const std::lock_guard<std::mutex> lock(state().mutex);
  recent_error = std::exchange(state().faults, {});
  return recent_error.c_str();
}

aclError aclInit(const char* /*config*/) {
  const std::lock_guard<std::mutex> lock(state().mutex);
  return std::exchange(state().initialised, true) ? ACL_ERROR_REPEAT_INITIALIZE : ACL_SUCCESS;
}

const char* aclGetRecentErrMsg() { return recent_error.c_str(); }
