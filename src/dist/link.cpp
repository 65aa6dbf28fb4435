#include "dist/link.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <limits>
#include <set>

#include "core/check.h"
#include "moemesh/mesh.h"

namespace moemesh::dist {
namespace {

// A rank polls between two tokens, and in an idle server wakes 50 times a second.
constexpr double kPollingSeconds = 0.2;
constexpr double kLongestSleep = 20e-3;

}  // namespace

void Link::wait(Channel channel, const std::vector<Message>& sends,
                const std::vector<Message>& receives, Patience patience) try {
  Communicator& transport = *world_.communicator_;
  int alarmed_by = -1;
  Clock::time_point warning_time =
      Clock::now() + std::chrono::duration_cast<Clock::duration>(
                         std::chrono::duration<double>(std::min(timeout(), 1e6)));
  const auto lasts = [&] {
    if (on_stall && Clock::now() > warning_time) {
      warning_time = Clock::time_point::max();
      std::set<int> peers;
      for (const Message& message : receives.empty() ? sends : receives) peers.insert(message.peer);
      on_stall(fmt::format("rank {} has not answered for {} s. The job ends after {} s",
                           fmt::join(peers, " or "), timeout(), patience.seconds));
    }
    for (int rank = 0; rank < world_.size(); ++rank) {
      if (rank != world_.rank() && transport.has_arrived(Channel::Alarm, rank)) alarmed_by = rank;
    }
    return alarmed_by < 0;
  };
  patience.lasts = std::ref(lasts);
  const std::vector<int> late = transport.transfer(channel, sends, receives, patience);
  if (alarmed_by >= 0) throw CommunicationError(world_.read_alarm(alarmed_by));
  if (late.empty()) return;
  fail<CommunicationError>(
      "rank {} is lost: it has not answered for {} s, which MOEMESH_TIMEOUT changes",
      fmt::join(std::set(late.begin(), late.end()), " or "), patience.seconds);
} catch (const std::exception& error) {
  world_.fail_for_good(error.what());
  world_.sound_alarm();
  throw CommunicationError(error.what());
}

void Link::transfer(Channel channel, const std::vector<Message>& sends,
                    const std::vector<Message>& receives) {
  if (sends.empty() && receives.empty()) return;
  // Rank 0 gives up first, since it is the one that can tell the user.
  const double timeouts = kTimeoutsUntilLost + (world_.rank() == 0 ? 0 : 1);
  wait(channel, sends, receives,
       {.seconds = timeouts * timeout(), .polling_seconds = kPollingSeconds});
}

void Link::await_order(const Message& header, bool was_busy, bool expects_roll_calls) {
  wait(Channel::Header, {}, {header},
       {.seconds = expects_roll_calls ? 2 * kTimeoutsUntilLost * timeout()
                                      : std::numeric_limits<double>::infinity(),
        .polling_seconds = was_busy ? kPollingSeconds : 0,
        .longest_sleep = kLongestSleep});
}

void Link::start_program(std::shared_ptr<const void> memory) {
  memory_ = std::move(memory);
  exchanges_made_ = 0;
}

void Link::exchange(std::vector<Message>& sends, std::vector<Message>& receives) {
  // A message that cannot be called back must keep its memory.
  const auto set_owners = [&](const std::shared_ptr<const void>& owner) {
    for (Message& message : sends) message.owner = owner;
    for (Message& message : receives) message.owner = owner;
  };
  set_owners(memory_);
  transfer(Channel::Payload, sends, receives);
  set_owners(nullptr);
  ++exchanges_made_;
}

Link& World::link() {
  if (!link_) link_ = std::make_shared<Link>(*this);
  return *link_;
}

}  // namespace moemesh::dist
