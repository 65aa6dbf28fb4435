// Cards and their contexts.
#include <cstdlib>

#include "test_runtime/state.h"

namespace acl_test {
namespace {

constexpr aclError kNoContext = 107002;

thread_local aclrtContext context_of_thread = nullptr;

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

aclrtContext add_context(int card) {
  aclrtContext handle = new_handle();
  state().contexts.emplace(handle, Context{card, {handle}});
  return handle;
}

Context& context_at(aclrtContext handle) {
  const auto found = state().contexts.find(handle);
  require(found != state().contexts.end(), "the context is destroyed, or never was one");
  return found->second;
}

void remove_context(aclrtContext handle) {
  const bool is_idle = context_at(handle).default_stream.queued.empty();
  state().contexts.erase(handle);
  require(is_idle, "the default stream still has work");
}

// Asking a thread that has no context breaks no rule.
template <typename Answer>
aclError ask_context(Answer answer) {
  const std::lock_guard<std::mutex> lock(state().mutex);
  if (state().contexts.count(context_of_thread) == 0) return kNoContext;
  answer();
  return ACL_SUCCESS;
}

}  // namespace

Context& current_context() {
  require(state().contexts.count(context_of_thread) > 0, "this thread has no context");
  return context_at(context_of_thread);
}

}  // namespace acl_test

using namespace acl_test;

const char* aclrtGetSocName() {
  const char* claimed = std::getenv("ACL_TEST_SOC");
  return claimed == nullptr ? "the test runtime's emulated 910B1" : claimed;
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  *count = kCards;
  return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t card) {
  return guarded(__func__, [&] {
    if (++users_of(card) == 1) state().default_contexts[card] = add_context(card);
    context_of_thread = state().default_contexts[card];
  });
}

aclError aclrtResetDevice(int32_t card) {
  return guarded(__func__, [&] {
    require(users_of(card) > 0, "the card is not in use");
    if (--users_of(card) > 0) return;
    const std::string leaks = take_leaks(card);
    remove_context(state().default_contexts[card]);
    require(leaks.empty(), "leaked:" + leaks);
  });
}

aclError aclrtGetDevice(int32_t* card) {
  return ask_context([&] { *card = current_card(); });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t card) {
  return guarded(__func__, [&] {
    require(users_of(card) > 0, "the test runtime needs aclrtSetDevice first");
    *context = context_of_thread = add_context(card);
  });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return guarded(__func__, [&] {
    require(context != state().default_contexts[context_at(context).card],
            "a default context cannot be destroyed");
    remove_context(context);
  });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return ask_context([&] { *context = context_of_thread; });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return guarded(__func__, [&] {
    context_at(context);
    context_of_thread = context;
  });
}
