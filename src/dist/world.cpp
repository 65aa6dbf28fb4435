#include "dist/world.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/check.h"
#include "core/tracing.h"
#include "core/views.h"
#include "moemesh/mesh.h"

namespace moemesh::dist {
namespace {

struct Header {
  enum class Kind : uint64_t { Ready, CallersMistake, Failed, Leaving };

  Kind kind = Kind::Leaving;
  uint64_t fingerprint = 0;
  int64_t count = 0;
  std::array<char, 488> text{};  // What the rank is doing, or its error.

  void set_text(std::string_view source) { source.copy(text.data(), text.size() - 1); }
};

using Headers = std::shared_ptr<std::vector<Header>>;

Message header_message(int peer, const Headers& headers, size_t index) {
  return {peer, reinterpret_cast<std::byte*>(&(*headers)[index]), sizeof(Header), headers};
}

Header own_header(const Purpose& purpose, const std::exception_ptr& error) {
  Header header{.kind = Header::Kind::Ready, .fingerprint = purpose.fingerprint};
  try {
    if (error) std::rethrow_exception(error);
    header.set_text(fmt::format("{}({})", purpose.op, purpose.detail));
  } catch (const std::exception& cause) {
    const bool mistake = dynamic_cast<const InvalidArgument*>(&cause) != nullptr;
    header.kind = mistake ? Header::Kind::CallersMistake : Header::Kind::Failed;
    std::string_view text = cause.what();
    const std::string prefix = fmt::format("{}: ", purpose.op);
    header.set_text(text.substr(text.starts_with(prefix) ? prefix.size() : 0));
  }
  return header;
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
          "{}: ranks {} and {} both call {}, but they disagree on a shape, a placement or an "
          "option, here or in an earlier op",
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

/// Each side of quantised weights travels as a message of its own.
std::vector<Message> messages_of(const std::vector<Parcel>& parcels) {
  std::vector<Message> messages;
  for (const Parcel& parcel : parcels) {
    if (parcel.data.numel() == 0) continue;
    const auto add = [&](const Tensor& part) {
      messages.push_back(
          {parcel.peer, part.bytes(), part.storage().value_bytes(part.dims()), part.owner()});
    };
    add(parcel.data);
    for_each_side(parcel.data, add);
  }
  return messages;
}

}  // namespace

World::World(std::unique_ptr<Communicator> communicator)
    : communicator_(std::move(communicator)), has_left_(size()) {}

bool World::leave(double seconds) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return false;
  failure_ = "this rank has left the job";
  const auto headers = std::make_shared<std::vector<Header>>(size());
  std::vector<Message> sends;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) sends.push_back(header_message(peer, headers, rank()));
  }
  // The others may have sent headers of collectives that this rank never entered.
  for (;; sends.clear()) {
    std::vector<Message> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank() && !has_left_[peer])
        receives.push_back(header_message(peer, headers, peer));
    }
    if (sends.empty() && receives.empty()) return true;
    if (!communicator_->transfer(Channel::Header, sends, receives, seconds).empty()) return false;
    for (const Message& message : receives) {
      has_left_[message.peer] = (*headers)[message.peer].kind == Header::Kind::Leaving;
    }
  }
}

Collective::Collective(const Purpose& purpose, const std::vector<int>& group, const Shape& counts,
                       const std::exception_ptr& error)
    : op_(purpose.op),
      world_(world()),
      lock_(world_.mutex_),
      exceptions_before_(std::uncaught_exceptions()) {
  const Header own = own_header(purpose, error);
  const auto sent = std::make_shared<std::vector<Header>>(group.size(), own);
  const auto received = std::make_shared<std::vector<Header>>(group.size());
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (size_t member = 0; member < group.size(); ++member) {
    const int peer = group[member];
    if (!counts.empty()) (*sent)[member].count = counts[member];
    if (peer == world_.rank()) {
      (*received)[member] = (*sent)[member];
    } else if (!world_.has_left_[peer]) {
      sends.push_back(header_message(peer, sent, member));
      receives.push_back(header_message(peer, received, member));
    }
  }
  deliver(Channel::Header, sends, receives);
  for (size_t member = 0; member < group.size(); ++member) {
    world_.has_left_[group[member]] = (*received)[member].kind == Header::Kind::Leaving;
    counts_.push_back((*received)[member].count);
  }
  if (error) std::rethrow_exception(error);
  check_headers(op_, own, world_.rank(), group, *received);
}

Collective::~Collective() {
  if (std::uncaught_exceptions() > exceptions_before_ && !world_.has_failed()) {
    world_.failure_ = "this rank failed in the middle of a collective";
  }
}

void Collective::deliver(Channel channel, const std::vector<Message>& sends,
                         const std::vector<Message>& receives) {
  if (sends.empty() && receives.empty()) return;
  if (world_.has_failed()) {
    fail<CommunicationError>("{}: the ranks are out of step since an earlier error ({})", op_,
                             world_.failure_);
  }
  const double seconds = timeout();
  try {
    const std::vector<int> late = world_.communicator_->transfer(channel, sends, receives, seconds);
    if (late.empty()) return;
    world_.failure_ = fmt::format(
        "{}: rank {} timed out after {} s of waiting for {}, which died, stalled or skipped the "
        "call; set_timeout or MOEMESH_TIMEOUT changes the limit",
        op_, world_.rank(), seconds, ranks_text(late));
  } catch (const std::runtime_error& error) {
    world_.failure_ = fmt::format("{}: {}", op_, error.what());
  }
  throw CommunicationError(world_.failure_);
}

int64_t Collective::transfer(std::string_view name, const std::vector<Parcel>& sends,
                             const std::vector<Parcel>& receives) {
  deliver(Channel::Payload, messages_of(sends), messages_of(receives));
  int64_t bytes = 0;
  for (const Parcel& parcel : sends) bytes += parcel.data.nbytes();
  if (TraceEvent* event = tracing::current_event()) {
    if (name != last_name_) event->collectives.push_back({std::string(name), 0});
    event->collectives.back().bytes_sent += bytes;
  }
  last_name_ = name;
  return bytes;
}

void run_in_group(const Purpose& purpose, const std::vector<int>& group,
                  const std::function<void()>& work) {
  std::exception_ptr error;
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  const Collective meeting(purpose, group, {}, error);
}

}  // namespace moemesh::dist
