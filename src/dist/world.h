// The ranks of a job, and how they stay in step.
//
// Between two ranks, headers pair off in order. A meeting sends one, and so does a call that fails
// before the peer knows: the peer then throws at its next meeting. If both leave the same call,
// they are in step again. If not, or if a message was left half way, the rank has failed for good
// and sounds an alarm, which ends the waits of the others.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "core/context.h"
#include "dist/communicator.h"
#include "dist/header.h"

namespace moemesh::dist {

class Link;

class World {
 public:
  /// Without a communicator there is one rank.
  explicit World(std::unique_ptr<Communicator> communicator = nullptr);

  [[nodiscard]] int rank() const { return communicator_ ? communicator_->rank() : 0; }
  [[nodiscard]] int size() const { return communicator_ ? communicator_->size() : 1; }
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  /// Whether this is a forked child, which has the parent's state but not its connections.
  [[nodiscard]] bool is_inherited() const { return process_ != getpid(); }

  /// Opens the way to these ranks, unless it is open. They all call it.
  void connect(std::string_view op, const std::vector<int>& ranks);

  /// From now on rank 0 gives orders (orders.h), and the ranks make no other call together.
  void start_being_led();
  [[nodiscard]] bool is_led() const { return is_led_; }
  [[nodiscard]] Link& link();
  /// What rank 0 knows of those that it leads.
  [[nodiscard]] std::shared_ptr<Resource>& job() { return job_; }

  /// Tells the others that this rank is done, so that one that still needs it throws at once.
  /// Returns whether they all said the same within `seconds`.
  bool leave(double seconds);

 private:
  friend class Collective;
  friend class Link;
  friend class Order;
  friend class Step;

  struct Peer {
    /// For each level of nesting, the calls that began since both ranks last came to a meeting.
    std::vector<uint64_t> calls{0};
    uint64_t meetings = 0;  // that ended without an error here
    int64_t unread = 0;     // headers that pair off with errors sent from here
    bool in_doubt = false;  // an error has passed between the two since they last met
    bool knows_error = false;
    bool is_connected = false;
    bool is_alarmed = false;
    bool has_left = false;

    void stamp(Header& header) const;
  };

  /// Sole use of the communicator. It is no mutex, since a signal handler may run during a wait.
  class Turn {
   public:
    /// Waits for the turn.
    Turn(World& world, std::string_view op);
    /// Takes it only if it is free.
    explicit Turn(World& world) : world_(world) { try_to_take(); }
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    explicit operator bool() const { return is_held_; }

   private:
    bool try_to_take();

    World& world_;
    bool is_held_ = false;
  };

  // These need the turn.
  /// Gives each member its header and returns theirs. Throws unless all are ready for the same.
  std::vector<Header> meet(std::string_view op, const std::vector<int>& group,
                           std::vector<Header> own);
  std::vector<Header> swap_headers(std::string_view op, const std::vector<int>& group,
                                   const std::vector<Header>& own);
  /// Books a meeting, and returns why the ranks are out of step if they are.
  std::string note_meeting(const std::vector<int>& group, const std::vector<Header>& own,
                           const std::vector<Header>& theirs);
  void deliver(std::string_view op, const std::vector<int>& group, Channel channel,
               const std::vector<Message>& sends, const std::vector<Message>& receives);
  /// Runs a wait of the communicator that signals and the group's alarms can end.
  void wait(std::string_view op, const std::vector<int>& group,
            const std::function<std::vector<int>(const Patience&)>& action);
  std::string read_alarm(int peer);
  void sound_alarm();

  /// Sends `error` to those of `ranks` that do not know of it, without waiting for them.
  void report(const std::vector<int>& ranks, const Header& error);
  /// The first reason is the one that later calls quote.
  void fail_for_good(std::string reason);
  void require_sound(std::string_view op) const;

  std::unique_ptr<Communicator> communicator_;
  const pid_t process_ = getpid();
  std::atomic<std::thread::id> turn_holder_;
  std::atomic<bool> has_failed_{false};
  std::atomic<bool> is_led_{false};
  std::shared_ptr<Link> link_;
  std::shared_ptr<Resource> job_;
  std::string failure_;  // Written once, before has_failed_.
  // Calls without the turn touch meshes_, and a peer's calls and knows_error, under brief_lock().
  std::vector<std::vector<int>> meshes_;  // the rank lists that connect() has seen
  std::vector<Peer> peers_;
  std::vector<std::vector<int>> groups_;  // those, sorted, that the communicator has connected
  int threads_ = 0;                       // this rank's share of the host's cores
};

/// The world of the calling thread: its in-process one, else the process's, joined on first use.
World& world();

/// The same if it is led, and otherwise null. This joins nothing.
World* led_world();

/// If the process has not joined yet, it will do so through this socket (relay.h).
void join_through(int connection);

/// Makes `world` the calling thread's; null restores the process's.
void set_thread_world(World* world);

}  // namespace moemesh::dist
