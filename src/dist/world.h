// The ranks of a job, and the one way in which they talk.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "dist/communicator.h"
#include "moemesh/tensor.h"

namespace moemesh::dist {

/// What a rank is doing. Ranks that meet with different fingerprints throw.
struct Purpose {
  std::string_view op;
  std::string detail;  ///< For the error message.
  uint64_t fingerprint = 0;
};

class World {
 public:
  /// Without a communicator there is one rank.
  explicit World(std::unique_ptr<Communicator> communicator = nullptr);

  [[nodiscard]] int rank() const { return communicator_ ? communicator_->rank() : 0; }
  [[nodiscard]] int size() const { return communicator_ ? communicator_->size() : 1; }
  [[nodiscard]] bool has_failed() const { return !failure_.empty(); }

  /// Tells the others that this rank is done, so that one that still needs it throws at once.
  /// Returns whether they all said the same within `seconds`.
  bool leave(double seconds);

 private:
  friend class Collective;

  std::unique_ptr<Communicator> communicator_;
  std::mutex mutex_;
  std::vector<bool> has_left_;
  std::string failure_;  // After a timeout, messages may be half way, and no more can be trusted.
};

/// The world of the calling thread: its in-process one, else the process's, joined on first use.
World& world();

/// Makes `world` the calling thread's; null restores the process's.
void set_thread_world(World* world);

/// Contiguous data, on its way to or from a rank.
struct Parcel {
  int peer;
  Tensor data;
};

/// One collective. It opens with a header from each rank to each other, whatever data they have,
/// so no rank can skip it or take it for another. Payloads then go straight to where they belong.
class Collective {
 public:
  /// `group` lists the ranks that meet, this one included, and `counts` what to tell each. If any
  /// rank gives an `error`, all throw it.
  Collective(const Purpose& purpose, const std::vector<int>& group, const Shape& counts = {},
             const std::exception_ptr& error = nullptr);
  ~Collective();
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;

  /// What each member of the group told this rank.
  [[nodiscard]] const Shape& counts() const { return counts_; }

  /// Returns the bytes sent, which the trace books under `name`; repeats make one entry.
  int64_t transfer(std::string_view name, const std::vector<Parcel>& sends,
                   const std::vector<Parcel>& receives);

 private:
  void deliver(Channel channel, const std::vector<Message>& sends,
               const std::vector<Message>& receives);

  std::string_view op_;
  World& world_;
  std::lock_guard<std::mutex> lock_;
  int exceptions_before_;
  Shape counts_;
  std::string_view last_name_;
};

/// Runs `work`, and if it throws on any rank of the group, throws on all.
void run_in_group(const Purpose& purpose, const std::vector<int>& group,
                  const std::function<void()>& work);

}  // namespace moemesh::dist
