// Ranks that are led. Rank 0 alone runs a program, and gives orders. The others run an order's
// task, and their answers come back to rank 0, so an error on any rank leaves all in step.
#pragma once

#include <cstring>
#include <functional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "dist/link.h"

namespace moemesh::dist {

template <class Value>
concept SentAsBytes =
    std::is_trivially_copyable_v<Value> && !std::is_pointer_v<Value> && !std::is_array_v<Value>;

/// An order as a task reads it, in the sequence in which it was written.
class Instructions {
 public:
  Instructions(std::span<const std::byte> bytes, Link& link, std::unique_ptr<Resource>& held)
      : bytes_(bytes), link_(link), held_(held) {}

  template <SentAsBytes Value>
  Value read() {
    Value value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view read_text();
  std::span<const std::byte> take(int64_t count);

  [[nodiscard]] Link& link() const { return link_; }
  /// What this rank holds for the leader, from one order to the next.
  template <class Held>
  [[nodiscard]] Held& held() const {
    if (!held_) held_ = std::make_unique<Held>();
    return static_cast<Held&>(*held_);
  }

 private:
  std::span<const std::byte> bytes_;
  Link& link_;
  std::unique_ptr<Resource>& held_;
};

using Answer = std::vector<std::byte>;
using Task = Answer (*)(Instructions&);

struct RegisterTask {
  RegisterTask(std::string_view name, Task task);
};

/// One order of rank 0, which has the other ranks to itself while the order lives.
class Order {
 public:
  /// `task` is a literal, and the name of a registered one.
  Order(World& world, std::string_view task);
  Order(const Order&) = delete;
  Order& operator=(const Order&) = delete;
  ~Order();

  template <SentAsBytes Value>
  Order& operator<<(const Value& value) {
    std::memcpy(append(sizeof value).data(), &value, sizeof value);
    return *this;
  }
  Order& operator<<(std::string_view text);
  /// Room for the caller's own bytes, until more is written.
  std::span<std::byte> append(int64_t count);

  /// Each rank's answer, with none for rank 0. If the task throws on any, so does this.
  std::vector<Answer> run() { return exchange(1, world_.size(), {}); }
  Answer run_on(int rank) { return std::move(exchange(rank, rank + 1, {}).back()); }
  /// The same, while rank 0 does its `own` part.
  void run_beside(const std::function<void()>& own) { exchange(1, world_.size(), own); }

  /// What a rank other than 0 does, until rank 0 exits.
  static void follow();

  /// Calls the roll between orders until this rank leaves, and throws when one is lost. From the
  /// first call on, the others give up on a rank 0 that stays silent.
  static void watch(World& world, std::function<void(const std::string&)> on_stall);
  /// Passes on the orders of another process, whose communicator is a relayed one (relay.h).
  static void relay(World& world, int connection);

 private:
  /// With the turn. The ranks drop what they hold for the process `gone`.
  static void call_roll(World& world, pid_t gone);
  static void answer_orders(World& joined);
  std::vector<Answer> exchange(int first, int end, const std::function<void()>& own);

  std::string_view task_;
  World& world_;
  World::Turn turn_;
  int64_t length_ = 0;
};

}  // namespace moemesh::dist
