// All that the library needs of a transport. The MPI plug-in is built from this header alone.
#pragma once

#include <cstddef>
#include <cstdint>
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
enum class Channel : uint8_t { Header, Payload };

/// Failures of the transport itself are std::runtime_error.
class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Sends and receives everything at once. Gives up once nothing has moved for `seconds`, and
  /// returns the peers that it was still waiting for.
  virtual std::vector<int> transfer(Channel channel, const std::vector<Message>& sends,
                                    const std::vector<Message>& receives, double seconds) = 0;

  /// Adds up the counts of the ranks on this host. All ranks call it once, as they start.
  virtual void sum_on_host(std::vector<int>& counts) = 0;

  /// Whether the transport is open, and is the library's to close and not its host program's.
  [[nodiscard]] virtual bool needs_closing() const = 0;
  virtual void close() = 0;
};

/// What a plug-in exports. The name changes whenever this header does.
using OpenCommunicator = Communicator* (*)(double seconds);
inline constexpr const char* kOpenCommunicator = "moemesh_open_communicator_1";

}  // namespace moemesh::dist
