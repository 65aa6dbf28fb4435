#include "dist/world.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "core/brief_lock.h"
#include "core/check.h"
#include "core/context.h"
#include "dist/host_cores.h"
#include "dist/key.h"
#include "moemesh/mesh.h"

namespace moemesh::dist {
namespace {

using Headers = std::shared_ptr<std::vector<Header>>;

Message header_message(int peer, const Headers& headers, size_t index) {
  return {peer, reinterpret_cast<std::byte*>(&(*headers)[index]), sizeof(Header), headers};
}

void check_headers(std::string_view op, const Header& own, int own_rank,
                   const std::vector<int>& group, const std::vector<Header>& headers) {
  for (size_t member = 0; member < group.size(); ++member) {
    const Header& header = headers[member];
    if (header.kind == Header::Kind::CallersMistake) {
      fail("{}: on rank {}: {}", op, group[member], header.text.data());
    }
    if (header.kind == Header::Kind::Failed) {
      fail<CommunicationError>("{}: rank {} failed: {}", op, group[member], header.text.data());
    }
  }
  for (size_t member = 0; member < group.size(); ++member) {
    const Header& header = headers[member];
    if (header.kind == Header::Kind::Leaving) {
      fail<CommunicationError>("{}: rank {} has exited, and rank {} needs it for {}", op,
                               group[member], own_rank, own.text.data());
    }
    if (header.fingerprint == own.fingerprint) continue;
    if (header.text == own.text) {
      fail<CommunicationError>(
          "{}: ranks {} and {} both call {}, but they disagree on the values of an array, the "
          "weights, a shape, a placement or an option, here or in an earlier op",
          op, own_rank, group[member], own.text.data());
    }
    fail<CommunicationError>("{}: the ranks disagree: rank {} calls {}, but rank {} calls {}", op,
                             own_rank, own.text.data(), group[member], header.text.data());
  }
}

std::string ranks_text(const std::vector<int>& ranks) {
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (distinct.size() == 1) return fmt::format("rank {}", ranks.front());
  return "ranks " + shape_text(Shape(distinct.begin(), distinct.end()));
}

}  // namespace

void World::Peer::stamp(Header& header) const {
  header.meetings = meetings;
  header.outer_call = calls.front();
  header.position = calls.size();
  for (const uint64_t count : calls) header.position = mix(mix(header.position, 0), count);
}

World::Turn::Turn(World& world, std::string_view op) : world_(world) {
  if (world.is_inherited()) {
    fail<CommunicationError>("{}: a forked child cannot reach the other ranks", op);
  }
  if (world.turn_holder_ == std::this_thread::get_id()) {
    fail<CommunicationError>("{}: a signal handler cannot reach the other ranks during a wait", op);
  }
  while (!try_to_take()) {
    check_interrupt();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

World::Turn::~Turn() {
  if (is_held_) world_.turn_holder_ = std::thread::id();
}

bool World::Turn::try_to_take() {
  std::thread::id nobody;
  is_held_ = world_.turn_holder_.compare_exchange_strong(nobody, std::this_thread::get_id());
  return is_held_;
}

World::World(std::unique_ptr<Communicator> communicator)
    : communicator_(std::move(communicator)), peers_(size()) {}

void World::connect(std::string_view op, const std::vector<int>& ranks) {
  {
    const auto lock = brief_lock();
    if (std::ranges::find(meshes_, ranks) != meshes_.end()) return;
    if (std::ranges::any_of(meshes_, [&](auto& mesh) { return std::ssize(mesh) == size(); }))
      return;
  }
  if (has_failed() || is_inherited()) return;
  const Turn turn(*this, op);
  std::vector<int> group = ranks;
  std::ranges::sort(group);
  // Every member of this group is in one that covers it, so all decide alike.
  const auto covers = [&](const auto& known) { return std::ranges::includes(known, group); };
  if (std::ranges::none_of(groups_, covers)) {
    wait(op, group, [&](const Patience& patience) {
      std::vector<int> late = communicator_->connect(group, patience);
      if (!late.empty()) return late;
      const int share = share_of_cores(*communicator_);
      threads_ = groups_.empty() ? share : std::min(threads_, share);
      return late;
    });
    set_default_num_threads(threads_);
    for (const int member : group) peers_[member].is_connected = member != rank();
    groups_.push_back(std::move(group));
  }
  const auto lock = brief_lock();
  meshes_.push_back(ranks);
}

void World::start_being_led() {
  std::vector<int> ranks(size());
  std::iota(ranks.begin(), ranks.end(), 0);
  if (size() > 1) connect("lead", ranks);
  static_cast<void>(link());
  is_led_ = true;
}

bool World::leave(double seconds) {
  // Another thread may be calling the roll.
  std::optional<Turn> turn;
  for (int tries = is_led() ? 500 : 0; !turn.emplace(*this); --tries) {
    if (tries == 0) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  fail_for_good("this rank has left the job");
  peers_[rank()].has_left = true;
  const auto headers = std::make_shared<std::vector<Header>>(size());
  std::vector<Message> sends;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) sends.push_back(header_message(peer, headers, rank()));
  }
  // The others may have sent headers of collectives that this rank never entered.
  for (;; sends.clear()) {
    std::vector<Message> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank() && !peers_[peer].has_left)
        receives.push_back(header_message(peer, headers, peer));
    }
    if (sends.empty() && receives.empty()) return true;
    if (!communicator_->transfer(Channel::Header, sends, receives, {seconds}).empty()) return false;
    for (const Message& message : receives) {
      peers_[message.peer].has_left = (*headers)[message.peer].kind == Header::Kind::Leaving;
    }
  }
}

std::vector<Header> World::meet(std::string_view op, const std::vector<int>& group,
                                std::vector<Header> own) {
  require_sound(op);
  {
    const auto lock = brief_lock();
    for (size_t member = 0; member < group.size(); ++member) {
      peers_[group[member]].stamp(own[member]);
    }
  }
  std::vector<Header> theirs = swap_headers(op, group, own);
  if (std::ranges::any_of(group, [&](int member) { return peers_[member].has_left; })) {
    // If that rank sounded an alarm first, the alarm has the cause.
    wait(op, group, [](const Patience& patience) {
      patience.lasts();
      return std::vector<int>();
    });
  }
  if (std::string reason = note_meeting(group, own, theirs); !reason.empty()) {
    fail_for_good(std::move(reason));
    require_sound(op);
  }
  check_headers(op, own.front(), rank(), group, theirs);
  const auto lock = brief_lock();
  for (const int member : group) {
    peers_[member].knows_error = false;
    ++peers_[member].meetings;
  }
  return theirs;
}

std::vector<Header> World::swap_headers(std::string_view op, const std::vector<int>& group,
                                        const std::vector<Header>& own) {
  const auto sent = std::make_shared<std::vector<Header>>(own);
  const auto received = std::make_shared<std::vector<Header>>(group.size());
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (size_t member = 0; member < group.size(); ++member) {
    const int peer = group[member];
    if (peer == rank()) {
      (*received)[member] = own[member];
    } else if (!peers_[peer].has_left) {
      sends.push_back(header_message(peer, sent, member));
      receives.push_back(header_message(peer, received, member));
    }
  }
  for (; !receives.empty(); sends.clear()) {
    deliver(op, group, Channel::Header, sends, receives);
    std::vector<Message> again;
    for (Message& message : receives) {
      Peer& peer = peers_[message.peer];
      peer.has_left = reinterpret_cast<const Header*>(message.data)->kind == Header::Kind::Leaving;
      if (peer.has_left || peer.unread == 0) continue;
      --peer.unread;
      again.push_back(std::move(message));
    }
    receives = std::move(again);
  }
  return std::move(*received);
}

std::string World::note_meeting(const std::vector<int>& group, const std::vector<Header>& own,
                                const std::vector<Header>& theirs) {
  std::string reason;
  const auto lock = brief_lock();
  for (size_t member = 0; member < group.size(); ++member) {
    Peer& peer = peers_[group[member]];
    const Header& header = theirs[member];
    peer.knows_error = true;  // Whatever makes this rank throw now, the member sees too.
    if (header.is_error()) {
      peer.in_doubt = true;
      if (header.outer_call == own[member].outer_call) continue;
      reason = fmt::format("rank {} failed in another call than rank {} is in: {}", group[member],
                           rank(), header.text.data());
    } else if (header.kind == Header::Kind::Ready) {
      // Without an error, a call that only one rank made has sent nothing and done no harm.
      const bool has_strayed = peer.in_doubt && header.position != own[member].position;
      if (reason.empty() && (has_strayed || header.meetings != own[member].meetings)) {
        reason = fmt::format("ranks {} and {} went on from different calls", rank(), group[member]);
      }
      peer.in_doubt = false;
      std::ranges::fill(peer.calls, 0);
    }
  }
  return reason;
}

void World::deliver(std::string_view op, const std::vector<int>& group, Channel channel,
                    const std::vector<Message>& sends, const std::vector<Message>& receives) {
  if (sends.empty() && receives.empty()) return;
  wait(op, group, [&](const Patience& patience) {
    std::vector<int> late = communicator_->transfer(channel, sends, receives, patience);
    // A rank that gave up may have changed its data before the last of it was fetched.
    if (channel == Channel::Payload && late.empty()) patience.lasts();
    return late;
  });
}

void World::wait(std::string_view op, const std::vector<int>& group,
                 const std::function<std::vector<int>(const Patience&)>& action) {
  std::exception_ptr interrupt;
  int alarmed_by = -1;
  const auto lasts = [&] {
    try {
      check_interrupt();
    } catch (...) {
      interrupt = std::current_exception();
    }
    for (const int member : group) {
      if (peers_[member].is_connected && communicator_->has_arrived(Channel::Alarm, member)) {
        alarmed_by = member;
      }
    }
    return !interrupt && alarmed_by < 0 && !has_failed();
  };
  const double seconds = timeout();
  std::string failure;
  try {
    const std::vector<int> late = action({seconds, std::ref(lasts)});
    if (interrupt) {
      fail_for_good(fmt::format("{}: rank {} was interrupted while it waited", op, rank()));
    } else if (alarmed_by >= 0) {
      fail_for_good(read_alarm(alarmed_by));
    } else if (!late.empty() && !has_failed()) {
      failure = fmt::format(
          "{}: rank {} timed out after {} s of waiting for {}, which died, stalled or skipped the "
          "call; set_timeout or MOEMESH_TIMEOUT changes the limit",
          op, rank(), seconds, ranks_text(late));
    }
  } catch (const std::runtime_error& error) {
    failure = fmt::format("{}: on rank {}: {}", op, rank(), error.what());
  } catch (const std::bad_alloc&) {
    fail_for_good(fmt::format("{}: rank {} ran out of memory while it waited", op, rank()));
    throw;
  }
  if (!failure.empty()) {
    fail_for_good(failure);
    throw CommunicationError(failure);
  }
  if (interrupt) std::rethrow_exception(interrupt);
  require_sound(op);
}

std::string World::read_alarm(int peer) {
  const auto alarm = std::make_shared<std::vector<Header>>(1);
  const Message message = header_message(peer, alarm, 0);
  if (!communicator_->transfer(Channel::Alarm, {}, {message}, {timeout()}).empty()) {
    return fmt::format("rank {} failed", peer);
  }
  return alarm->front().text.data();
}

void World::report(const std::vector<int>& ranks, const Header& error) {
  if (is_inherited()) return;
  const Turn turn(*this);
  if (!turn) {
    // The wait that holds the turn sees this, and sounds the alarm.
    return fail_for_good(
        fmt::format("rank {} failed while another call waited: {}", rank(), error.text.data()));
  }
  for (const int member : ranks) {
    Peer& peer = peers_[member];
    if (has_failed() || !peer.is_connected || peer.has_left) continue;
    const auto header = std::make_shared<std::vector<Header>>(1, error);
    {
      const auto lock = brief_lock();
      if (std::exchange(peer.knows_error, true)) continue;
      peer.stamp(header->front());
    }
    peer.in_doubt = true;
    ++peer.unread;
    if (!communicator_->post(Channel::Header, header_message(member, header, 0))) {
      fail_for_good(fmt::format("rank {} could not report: {}", rank(), error.text.data()));
    }
  }
  if (has_failed()) sound_alarm();
}

void World::sound_alarm() {
  const auto alarm = std::make_shared<std::vector<Header>>(1);
  alarm->front().set_text(failure_);
  for (int member = 0; member < size(); ++member) {
    Peer& peer = peers_[member];
    if (!peer.is_connected || peer.has_left || peer.is_alarmed) continue;
    peer.is_alarmed = communicator_->post(Channel::Alarm, header_message(member, alarm, 0));
  }
}

void World::fail_for_good(std::string reason) {
  const auto lock = brief_lock();
  if (has_failed()) return;
  failure_ = std::move(reason);
  has_failed_ = true;
}

void World::require_sound(std::string_view op) const {
  if (!has_failed()) return;
  fail<CommunicationError>("{}: the ranks are out of step since an earlier error ({})", op,
                           failure_);
}

}  // namespace moemesh::dist
