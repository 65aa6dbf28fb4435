// All that the library needs of a transport. The MPI plug-in is built from this header alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace moemesh::dist {

struct Message {
  int peer;
  std::byte* data;
  int64_t bytes;
  std::shared_ptr<const void> owner;  ///< Kept for ever if the message cannot be called back.
};

/// Between two ranks, the messages of one channel arrive in order.
enum class Channel : uint8_t { Header, Payload, Alarm };

/// How long a wait goes on.
struct Patience {
  double seconds;  ///< since anything last moved
  /// Asked about once a millisecond. It may call has_arrived.
  std::function<bool()> lasts = [] { return true; };
  /// The least time for which it polls before it sleeps, and the longest of those sleeps.
  double polling_seconds = 0;
  double longest_sleep = 1e-3;
};

/// Failures of the transport itself are std::runtime_error.
class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Opens the way between these sorted ranks, which all call it; no other rank need. Returns the
  /// peers that it was still waiting for when its patience ended.
  virtual std::vector<int> connect(const std::vector<int>& ranks, const Patience& patience) = 0;

  /// Sends and receives everything at once. Returns what connect does.
  virtual std::vector<int> transfer(Channel channel, const std::vector<Message>& sends,
                                    const std::vector<Message>& receives,
                                    const Patience& patience) = 0;

  /// Starts to send a short message, and returns at once with whether it could.
  virtual bool post(Channel channel, const Message& message) = 0;
  virtual bool has_arrived(Channel channel, int peer) = 0;

  /// Adds up the counts of those on this host among the ranks just connected. They all call it.
  virtual void sum_on_host(std::vector<int>& counts) = 0;

  /// The ranks have done all that this one has asked, so another process may lead them.
  virtual void end_turn() {}

  /// Whether the transport is open, and is the library's to close and not its host program's.
  [[nodiscard]] virtual bool needs_closing() const = 0;
  virtual void close() = 0;
};

/// What a plug-in exports. The name changes whenever this header does.
using OpenCommunicator = Communicator* (*)();
inline constexpr const char* kOpenCommunicator = "moemesh_open_communicator_3";

}  // namespace moemesh::dist
