#include "core/start_thread.h"

#include <pthread.h>

#include <csignal>
#include <exception>
#include <future>

#include "core/context.h"
#include "core/memory.h"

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

}  // namespace

// glibc allocates a loaded library's thread-local data at its first use, and ends the process if it
// cannot. So room is set aside here, where failing is an exception, and freed for that first use.
std::thread start_thread(std::function<void()> body) {
  constexpr int64_t kRoomBytes = 2 << 20;
  std::shared_ptr<std::byte> room = map_pages(kRoomBytes, "a new thread");
  std::promise<void> settled;
  std::future<void> has_settled = settled.get_future();
  const BlockedSignals blocked;
  std::thread thread(
      [room = std::move(room), settled = std::move(settled), body = std::move(body)]() mutable {
        room.reset();
        [[maybe_unused]] const volatile int in_the_runtime = std::uncaught_exceptions();
        [[maybe_unused]] const void* const volatile in_this_library = interrupt_check();
        settled.set_value();
        body();
      });
  has_settled.wait();
  return thread;
}

}  // namespace moemesh
