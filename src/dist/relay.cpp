#include "dist/relay.h"

#include <sys/socket.h>

#include <cerrno>
#include <span>

#include "core/check.h"

namespace moemesh::dist {
namespace {

/// Then come an Envelope for each message, and the bytes of the sends. One without any ends a turn.
struct Request {
  int32_t channel = 0;
  int32_t sends = 0;
  int32_t receives = 0;
};

struct Envelope {
  int64_t peer;
  int64_t bytes;
};

template <class Byte, class Call>
void move_all(Call call, int connection, std::span<Byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = call(connection, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0)
      fail<CommunicationError>(
          "a process that shares the ranks has ended in the middle of an order");
    bytes = bytes.subspan(count);
  }
}

template <class Item>
void send_items(int connection, Item* items, size_t count = 1) {
  move_all(send, connection, std::as_bytes(std::span(items, count)));
}

template <class Item>
void receive_items(int connection, Item* items, size_t count = 1) {
  move_all(recv, connection, std::as_writable_bytes(std::span(items, count)));
}

class RelayedCommunicator final : public Communicator {
 public:
  explicit RelayedCommunicator(int connection) : connection_(connection) {
    const pid_t process = getpid();
    send_items(connection, &process);
    receive_items(connection, &size_);
  }

  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return size_; }

  // The other end has the patience, and hears the alarms.
  std::vector<int> transfer(Channel channel, const std::vector<Message>& sends,
                            const std::vector<Message>& receives,
                            const Patience& /*patience*/) override {
    const Request request{static_cast<int32_t>(channel), static_cast<int32_t>(sends.size()),
                          static_cast<int32_t>(receives.size())};
    std::vector<Envelope> envelopes;
    for (const auto* messages : {&sends, &receives}) {
      for (const Message& message : *messages) envelopes.push_back({message.peer, message.bytes});
    }
    has_turn_ = true;
    send_items(connection_, &request);
    send_items(connection_, envelopes.data(), envelopes.size());
    for (const Message& message : sends) send_items(connection_, message.data, message.bytes);
    for (const Message& message : receives) receive_items(connection_, message.data, message.bytes);
    return {};
  }

  void end_turn() override {
    const Request last;
    if (std::exchange(has_turn_, false)) send(connection_, &last, sizeof last, MSG_NOSIGNAL);
  }

  std::vector<int> connect(const std::vector<int>& /*ranks*/,
                           const Patience& /*patience*/) override {
    return {};
  }
  bool post(Channel /*channel*/, const Message& /*message*/) override { return false; }
  bool has_arrived(Channel /*channel*/, int /*peer*/) override { return false; }
  void sum_on_host(std::vector<int>& /*counts*/) override {}
  [[nodiscard]] bool needs_closing() const override { return false; }
  void close() override {}

 private:
  int connection_;
  int size_ = 0;
  bool has_turn_ = false;
};

}  // namespace

std::unique_ptr<Communicator> open_relayed(int connection) {
  return std::make_unique<RelayedCommunicator>(connection);
}

Relay::Relay(int connection, int ranks) : connection_(connection) {
  receive_items(connection, &process_);
  send_items(connection, &ranks);
}

bool Relay::awaits_turn() const {
  char first = 0;
  return TEMP_FAILURE_RETRY(recv(connection_, &first, 1, MSG_PEEK)) == 1;
}

void Relay::pass_turn(Link& link) {
  for (Request request;
       receive_items(connection_, &request), request.sends + request.receives > 0;) {
    std::vector<Envelope> envelopes(request.sends + request.receives);
    receive_items(connection_, envelopes.data(), envelopes.size());
    size_t total = 0;
    for (const Envelope& envelope : envelopes) total += envelope.bytes;
    bytes_->resize(std::max(bytes_->size(), total));
    std::vector<Message> sends, receives;
    std::byte* next = bytes_->data();
    for (const auto [peer, bytes] : envelopes) {
      const bool is_send = std::ssize(sends) < request.sends;
      (is_send ? sends : receives)
          .push_back({static_cast<int>(peer), std::exchange(next, next + bytes), bytes, bytes_});
    }
    for (const Message& message : sends) receive_items(connection_, message.data, message.bytes);
    link.transfer(static_cast<Channel>(request.channel), sends, receives);
    for (const Message& message : receives) send_items(connection_, message.data, message.bytes);
  }
}

}  // namespace moemesh::dist
