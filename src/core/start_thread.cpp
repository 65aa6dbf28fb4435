#include "core/start_thread.h"

#include <pthread.h>

#include <csignal>
#include <exception>
#include <latch>
#include <memory>
#include <system_error>

#include "core/context.h"
#include "core/memory.h"
#include "moemesh/error.h"

namespace moemesh {
namespace {

/// A new thread inherits the mask of the one that starts it.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t asynchronous;
    sigfillset(&asynchronous);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&asynchronous, fault);
    pthread_sigmask(SIG_SETMASK, &asynchronous, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

int64_t default_stack_bytes() {
  pthread_attr_t attributes;
  size_t bytes = 0;
  pthread_attr_init(&attributes);
  pthread_attr_getstacksize(&attributes, &bytes);
  pthread_attr_destroy(&attributes);
  return static_cast<int64_t>(bytes);
}

}  // namespace

// glibc allocates a loaded library's thread-local data at its first use, and ends the process if it
// cannot. So room is set aside here, where failing is an exception, and freed for that first use.
std::thread start_thread(std::function<void()> body) try {
  constexpr int64_t kRoomBytes = 2 << 20;
  std::shared_ptr<std::byte> room = map_pages(kRoomBytes, "a new thread");
  // Not a promise: if the thread cannot start, its destructor would allocate an error.
  const auto settled = std::make_shared<std::latch>(1);
  const BlockedSignals blocked;
  std::thread thread([room = std::move(room), settled, body = std::move(body)]() mutable {
    room.reset();
    [[maybe_unused]] const volatile int in_the_runtime = std::uncaught_exceptions();
    [[maybe_unused]] const void* const volatile in_this_library = interrupt_check();
    settled->count_down();
    body();
  });
  settled->wait();
  return thread;
} catch (const std::system_error&) {
  throw OutOfMemory(default_stack_bytes(),
                    "a new thread's stack, or the limit on threads is reached");
}

}  // namespace moemesh
