// Cards, contexts, objects and errors.
#include "test_runtime/state.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace acl_test {
namespace {

constexpr aclError kInvalidParameter = 107000;
constexpr aclError kNoContext = 107002;

thread_local int card_of_thread = -1;
thread_local std::string recent_error;

void fail_on_untaken_faults() {
  if (state().faults.empty()) return;
  std::fprintf(stderr, "ACL's rules were broken:\n%s", state().faults.c_str());
  std::fflush(stdout);
  std::_Exit(3);
}

int& users_of(int card) {
  require(state().initialised, "aclInit must come first");
  require(card >= 0 && card < kCards, "there is no such card");
  return state().users_of_card[card];
}

// Destroys what is left on a card, and names it.
std::string take_leaks(int card) {
  std::string leaks;
  const bool is_last = state().users_of_card[1 - card] == 0;
  std::map<uintptr_t, Object>& objects = state().objects;
  for (auto it = objects.begin(); it != objects.end();) {
    const bool leaked = it->second.card == card || (is_last && it->second.card < 0);
    if (leaked) leaks.append(" ").append(it->second.kind);
    it = leaked ? objects.erase(it) : std::next(it);
  }
  return leaks;
}

}  // namespace

State& state() {
  static State& only = *new State();  // outlives calls made during exit
  [[maybe_unused]] static const int kHooked = std::atexit(fail_on_untaken_faults);
  return only;
}

int current_card() {
  require(card_of_thread >= 0 && users_of(card_of_thread) > 0, "this thread has no context");
  return card_of_thread;
}

void* add_object(Object object, size_t bytes) {
  constexpr uintptr_t kAlignment = 64;
  const uintptr_t address = state().next_address;
  state().next_address += (bytes / kAlignment + 2) * kAlignment;
  state().objects.emplace(address, std::move(object));
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

aclError guarded(const char* function, const std::function<void()>& body) {
  const std::lock_guard<std::mutex> lock(state().mutex);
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
const char* aclrtGetSocName() { return "the test runtime's emulated 910B1"; }

aclError aclrtGetDeviceCount(uint32_t* count) {
  *count = kCards;
  return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t card) {
  return guarded(__func__, [&] {
    ++users_of(card);
    card_of_thread = card;
  });
}

aclError aclrtResetDevice(int32_t card) {
  return guarded(__func__, [&] {
    require(users_of(card) > 0, "the card is not in use");
    if (--users_of(card) > 0) return;
    if (card_of_thread == card) card_of_thread = -1;
    const std::string leaks = take_leaks(card);
    require(leaks.empty(), "leaked:" + leaks);
  });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  if (card_of_thread < 0) return kNoContext;
  *context = &state().users_of_card[card_of_thread];
  return ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return guarded(__func__, [&] {
    for (int card = 0; card < kCards; ++card) {
      if (context != &users_of(card) || users_of(card) == 0) continue;
      card_of_thread = card;
      return;
    }
    throw BrokenRule("the context is destroyed, or never was one");
  });
}
