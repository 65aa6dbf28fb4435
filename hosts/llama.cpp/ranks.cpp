#include "ranks.h"

#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <string>
#include <thread>

#include "ggml/slots.h"
#include "library.h"
#include "settings.h"

namespace moemesh::llama {
namespace {

constexpr const char* kTaken = "another process has the ranks";

/// The launcher leaves a file for the ranks. Of the processes that its program may start, the one
/// that removes it has them.
const char* claim_file() { return std::getenv("MOEMESH_LLAMA_RANKS"); }

/// It takes none of the host's signals.
template <class Work>
void in_background(Work work) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  succeeds("cannot start a thread", [&] { std::thread(work).detach(); });
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

/// A socket on which reach(), which is bind or connect, has met the name of that process. Else -1.
int socket_of(pid_t process, int (*reach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{AF_UNIX, {}};
  const std::string name = "moemesh-ranks-" + std::to_string(process);
  name.copy(&address.sun_path[1], name.size());
  const int made = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (made < 0 || reach(made, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0)
    return made;
  close(made);
  return -1;
}

/// Such a name has no permissions, so each end checks the other.
bool leads_to_same_user(int connection) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 &&
         peer.uid == geteuid();
}

int connection_to_parent() {
  static const int connection = [] {
    const int made = socket_of(getppid(), connect);
    if (made < 0 || leads_to_same_user(made)) return made;
    close(made);
    return -1;
  }();
  return connection;
}

void watch_ranks() {
  const auto warn = [](const char* message) { std::fprintf(stderr, "moemesh: %s\n", message); };
  if (!succeeds("the ranks have failed", [&] { check(moemesh_ranks_watch(warn)); })) end_job();
}

void lend_ranks(int connection) {
  succeeds("cannot lend the ranks", [&] {
    take_ranks();
    check(moemesh_ranks_lend(connection));
  });
  close(connection);
}

}  // namespace

bool has_ranks() {
  // It must not change while a model is placed, so only the first answer is the file's.
  static const bool may_lead = [] {
    if (claim_file() == nullptr) return false;
    if (connection_to_parent() >= 0 || access(claim_file(), F_OK) == 0) return true;
    std::fprintf(stderr, "moemesh: %s, so this one runs alone\n", kTaken);
    return false;
  }();
  return may_lead;
}

bool has_slices() {
  static const bool has_nodes = [] {
    moemesh_slices slices{};
    return packing() != Packing::Off && moemesh_slices_describe(&slices) == MOEMESH_OK &&
           slices.count > 1;
  }();
  return ggml::buffer_slots && (has_ranks() || has_nodes);
}

void take_ranks() {
  if (!has_ranks()) return;
  static const bool is_leader = [] {
    if (connection_to_parent() >= 0) {
      check(moemesh_lead_through(connection_to_parent()));
    } else if (unlink(claim_file()) != 0) {
      return false;
    }
    check(moemesh_lead(nullptr, nullptr));
    in_background(watch_ranks);
    return true;
  }();
  if (!is_leader) throw std::runtime_error(kTaken);
}

void offer_ranks_to_children() {
  const int listener = claim_file() == nullptr ? -1 : socket_of(getpid(), bind);
  if (listener < 0 || listen(listener, SOMAXCONN) != 0) return;
  in_background([listener] {
    for (int connection = 0;
         (connection = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      if (leads_to_same_user(connection)) {
        in_background([connection] { lend_ranks(connection); });
      } else {
        close(connection);
      }
    }
  });
}

void dismiss_ranks() {
  const char* launched = std::getenv("MOEMESH_LLAMA_LAUNCHED");
  if (launched == nullptr || std::atol(launched) != getpid() || claim_file() == nullptr) return;
  if (unlink(claim_file()) == 0) moemesh_lead(nullptr, nullptr);
}

void end_job() {
  std::fputs("moemesh: no request could succeed now, so the job ends\n", stderr);
  _exit(1);
}

void check_threads(int threads) {
  static std::atomic<bool> is_told{false};
  int32_t cores = 0;
  check(moemesh_get_num_threads(&cores));
  if (threads <= cores || is_told.exchange(true)) return;
  std::fprintf(stderr,
               "moemesh: llama.cpp runs %d threads, but this process has %d core%s to itself. Give "
               "it -t %d%s\n",
               threads, cores, cores == 1 ? "" : "s", cores,
               has_ranks() ? ", or bind the ranks as docs/serving.md shows" : "");
}

}  // namespace moemesh::llama
