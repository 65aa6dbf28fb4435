// MPI can be joined only once. So processes that come and go, as llama-server's router starts one
// for each model, lead the ranks through a lasting process on rank 0's host.
#pragma once

#include <sys/types.h>

#include <memory>
#include <vector>

#include "dist/link.h"

namespace moemesh::dist {

/// Rank 0's communicator, for the process at one end of a connected Unix socket.
std::unique_ptr<Communicator> open_relayed(int connection);

/// The lasting process's end of that socket.
class Relay {
 public:
  Relay(int connection, int ranks);

  [[nodiscard]] pid_t process() const { return process_; }
  /// Waits for the other end. False once that has closed.
  [[nodiscard]] bool awaits_turn() const;
  /// Makes its transfers until it ends its turn. Throws if it closes before.
  void pass_turn(Link& link);

 private:
  int connection_;
  pid_t process_ = 0;
  std::shared_ptr<std::vector<std::byte>> bytes_ = std::make_shared<std::vector<std::byte>>();
};

}  // namespace moemesh::dist
