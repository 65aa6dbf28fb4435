#include "dist/orders.h"

#include <algorithm>
#include <map>
#include <thread>

#include "core/check.h"
#include "core/tracing.h"
#include "dist/relay.h"
#include "dist/step.h"
#include "moemesh/mesh.h"

namespace moemesh::dist {
namespace {

using SharedBytes = std::shared_ptr<std::vector<std::byte>>;
using SharedHeader = std::shared_ptr<Header>;

std::map<std::string_view, Task>& registered_tasks() {
  static auto* const tasks = new std::map<std::string_view, Task>();
  return *tasks;
}

Answer run_task(Instructions instructions) {
  const std::string_view name = instructions.read_text();
  const auto task = registered_tasks().find(name);
  if (task == registered_tasks().end()) fail<Error>("this moemesh has no task called {}", name);
  return task->second(instructions);
}

/// The first `count` bytes of `room`, which grows if it must.
std::span<std::byte> take_room(SharedBytes& room, int64_t count) {
  if (!room) room = std::make_shared<Answer>();
  if (count > std::ssize(*room)) room->resize(count);
  return std::span(*room).first(count);
}

Message bytes_message(int peer, const SharedBytes& bytes, int64_t count) {
  return {peer, bytes->data(), count, bytes};
}

Message message_of(int peer, const SharedHeader& header) {
  return {peer, reinterpret_cast<std::byte*>(header.get()), sizeof(Header), header};
}

void require_answer(std::string_view task, int rank, const Header& header) {
  if (header.kind == Header::Kind::CallersMistake) {
    fail("{}: on rank {}: {}", task, rank, header.text.data());
  }
  if (header.kind == Header::Kind::Failed) {
    fail<CommunicationError>("{}: rank {} failed: {}", task, rank, header.text.data());
  }
}

/// The header that rank 0 sends to some ranks, and room for theirs.
struct Round {
  Round(const Header& opening, int first, int end) : answers(end) {
    const auto shared = std::make_shared<Header>(opening);
    for (int rank = first; rank < end; ++rank) {
      openings.push_back(message_of(rank, shared));
      closings.push_back(message_of(rank, answers[rank] = std::make_shared<Header>()));
    }
  }

  std::vector<Message> openings, closings;
  std::vector<SharedHeader> answers;
};

}  // namespace

RegisterTask::RegisterTask(std::string_view name, Task task) { registered_tasks()[name] = task; }

std::span<const std::byte> Instructions::take(int64_t count) {
  if (count < 0 || count > std::ssize(bytes_)) {
    fail<Error>("an order ends too soon; all ranks must run the same build of moemesh");
  }
  return std::exchange(bytes_, bytes_.subspan(count)).first(count);
}

std::string_view Instructions::read_text() {
  const std::span<const std::byte> letters = take(read<int64_t>());
  return {reinterpret_cast<const char*>(letters.data()), letters.size()};
}

Order& Order::operator<<(std::string_view text) {
  *this << std::ssize(text);
  std::ranges::copy(std::as_bytes(std::span(text)), append(std::ssize(text)).begin());
  return *this;
}

std::span<std::byte> Order::append(int64_t count) {
  return take_room(world_.link().order_, length_ += count).last(count);
}

Order::Order(World& world, std::string_view task) : task_(task), world_(world), turn_(world, task) {
  if (world_.rank() != 0) fail("{}: only rank 0 leads; this is rank {}", task, world_.rank());
  if (world_.has_failed()) fail<CommunicationError>("{}: {}", task, world_.failure_);
  *this << task;
}

Order::~Order() {
  if (world_.communicator_) world_.communicator_->end_turn();
}

std::vector<Answer> Order::exchange(int first, int end, const std::function<void()>& own) {
  Link& link = world_.link();
  const auto leader = static_cast<uint64_t>(getpid());
  const Round round({.kind = Header::Kind::Order, .fingerprint = leader, .count = length_}, first,
                    end);
  std::vector<Message> orders, payloads;
  for (const Message& opening : round.openings)
    orders.push_back(bytes_message(opening.peer, link.order_, length_));
  std::vector<Answer> answers(end);
  std::exception_ptr own_error;
  try {
    link.transfer(Channel::Header, round.openings, {});
    link.transfer(Channel::Payload, orders, {});
    try {
      if (own) own();
    } catch (...) {
      if (world_.has_failed()) throw;
      own_error = std::current_exception();  // The answers must still be read.
    }
    link.transfer(Channel::Header, {}, round.closings);
    std::vector<SharedBytes> bytes(end);
    for (const Message& closing : round.closings) {
      const Header& header = *round.answers[closing.peer];
      world_.peers_[closing.peer].has_left = header.kind == Header::Kind::Leaving;
      if (header.kind == Header::Kind::Leaving)
        fail<CommunicationError>("rank {} has exited", closing.peer);
      take_room(bytes[closing.peer], header.count);
      if (header.count > 0)
        payloads.push_back(bytes_message(closing.peer, bytes[closing.peer], header.count));
    }
    link.transfer(Channel::Payload, {}, payloads);
    for (const Message& payload : payloads) answers[payload.peer] = std::move(*bytes[payload.peer]);
  } catch (const std::exception& error) {
    world_.fail_for_good(error.what());
    world_.sound_alarm();
    fail<CommunicationError>("{}: {}", task_, error.what());
  }
  if (TraceEvent* event = tracing::current_event(); event != nullptr && !orders.empty()) {
    event->collectives.push_back({"order", length_ * std::ssize(orders)});
  }
  if (own_error) std::rethrow_exception(own_error);
  for (const Message& closing : round.closings)
    require_answer(task_, closing.peer, *round.answers[closing.peer]);
  return answers;
}

void Order::watch(World& world, std::function<void(const std::string&)> on_stall) {
  {
    const World::Turn turn(world, "watch");
    world.link().on_stall = std::move(on_stall);
  }
  for (;; std::this_thread::sleep_for(std::chrono::duration<double>(std::min(timeout(), 1.0)))) {
    const World::Turn turn(world);
    if (turn && world.peers_[0].has_left) return;
    if (turn) call_roll(world, 0);
  }
}

void Order::relay(World& world, int connection) {
  Relay client(connection, world.size());
  while (client.awaits_turn()) {
    const World::Turn turn(world, "relay");
    try {
      if (world.has_failed()) throw CommunicationError(world.failure_);
      client.pass_turn(world.link());
    } catch (const std::exception& error) {
      world.fail_for_good(error.what());
      world.sound_alarm();
      throw;
    }
  }
  const World::Turn turn(world, "relay");
  if (!world.peers_[0].has_left) call_roll(world, client.process());
}

void Order::call_roll(World& world, pid_t gone) {
  if (world.has_failed()) throw CommunicationError(world.failure_);
  const Round round({.kind = Header::Kind::RollCall, .fingerprint = static_cast<uint64_t>(gone)}, 1,
                    world.size());
  world.link().transfer(Channel::Header, round.openings, round.closings);
  if (world.communicator_) world.communicator_->end_turn();
  for (const Message& closing : round.closings) {
    if (round.answers[closing.peer]->kind == Header::Kind::Ready) continue;
    world.peers_[closing.peer].has_left = true;
    world.fail_for_good(fmt::format("rank {} has exited", closing.peer));
  }
  if (world.has_failed()) throw CommunicationError(world.failure_);
}

void Order::follow() {
  World& joined = world();
  if (joined.rank() == 0) fail("follow: rank 0 leads");
  joined.start_being_led();
  const World::Turn turn(joined, "follow");
  try {
    answer_orders(joined);
  } catch (const std::exception& error) {
    joined.fail_for_good(fmt::format("rank {} is lost: {}", joined.rank(), error.what()));
    joined.sound_alarm();
    throw;
  }
}

void Order::answer_orders(World& joined) {
  Link& link = joined.link();
  // Through a relay, several processes on rank 0's host may lead in turns.
  std::map<uint64_t, std::unique_ptr<Resource>> held_for;
  bool was_busy = true;
  bool expects_roll_calls = false;
  for (const auto header = std::make_shared<Header>();;) {
    link.await_order(message_of(0, header), was_busy, expects_roll_calls);
    joined.peers_[0].has_left = header->kind == Header::Kind::Leaving;
    if (joined.peers_[0].has_left) return;
    was_busy = header->kind == Header::Kind::Order;
    const auto answer = std::make_shared<Answer>();
    if (was_busy) {
      const std::span<std::byte> order = take_room(link.order_, header->count);
      link.transfer(Channel::Payload, {}, {bytes_message(0, link.order_, header->count)});
      try {
        *answer = run_task({order, link, held_for[header->fingerprint]});
        *header = {.kind = Header::Kind::Ready, .count = std::ssize(*answer)};
      } catch (const std::exception&) {
        if (joined.has_failed()) throw;
        *header = header_of_current_exception({});
      }
    } else if (header->kind == Header::Kind::RollCall) {
      expects_roll_calls = true;
      held_for.erase(header->fingerprint);
      *header = {.kind = Header::Kind::Ready};
    } else {
      fail<CommunicationError>("follow: rank 0 does not lead; it calls {}", header->text.data());
    }
    link.transfer(Channel::Header, {message_of(0, header)}, {});
    if (!answer->empty())
      link.transfer(Channel::Payload, {bytes_message(0, answer, header->count)}, {});
  }
}

}  // namespace moemesh::dist
