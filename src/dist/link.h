// The messages between ranks that are led.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "dist/world.h"

namespace moemesh::dist {

/// A rank that pauses is waited for, since it holds a part of every conversation. Only after this
/// many timeouts is it lost, and the job with it.
inline constexpr double kTimeoutsUntilLost = 10;

/// Its user has the world's turn.
class Link {
 public:
  explicit Link(World& world) : world_(world) {}

  /// Throws, and fails the world for good, if a rank is lost.
  void transfer(Channel channel, const std::vector<Message>& sends,
                const std::vector<Message>& receives);
  /// The same for a rank with nothing to do, which polls only for the first moments.
  void await_order(const Message& header, bool was_busy, bool expects_roll_calls);

  /// One of the exchanges of a program, whose messages lie in `memory`.
  void exchange(std::vector<Message>& sends, std::vector<Message>& receives);
  void start_program(std::shared_ptr<const void> memory);
  [[nodiscard]] int64_t exchanges_made() const { return exchanges_made_; }

  [[nodiscard]] bool has_failed() const { return world_.has_failed(); }
  /// Hears of each wait that outlasts one timeout.
  std::function<void(const std::string& message)> on_stall;

 private:
  friend class Order;
  using Clock = std::chrono::steady_clock;

  void wait(Channel channel, const std::vector<Message>& sends,
            const std::vector<Message>& receives, Patience patience);

  World& world_;
  std::shared_ptr<const void> memory_;
  int64_t exchanges_made_ = 0;
  std::shared_ptr<std::vector<std::byte>>
      order_;  // Fresh pages for each would cost more than the message.
};

}  // namespace moemesh::dist
