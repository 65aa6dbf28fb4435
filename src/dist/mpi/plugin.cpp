// The Communicator over MPI. It uses standard calls only, so it builds against any MPI 3.
#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include "dist/communicator.h"

namespace moemesh::dist {
namespace {

// MPI counts are ints. Pieces also let a long transfer show that it is still moving.
constexpr int64_t kPieceBytes = int64_t{16} << 20;

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error("MPI reports: " + text.substr(0, length));
}

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

/// Polls eagerly at first, and then sleeps for a small share of the time already spent, so that a
/// long wait costs no core and ends at most a few percent late.
class Waiter {
 public:
  Waiter(double eager_seconds, double limit_seconds)
      : eager_(eager_seconds), limit_(limit_seconds) {}

  void note_progress() { since_ = Clock::now(); }

  /// False once the limit has passed.
  [[nodiscard]] bool pause() const {
    const Seconds waited = Clock::now() - since_;
    if (waited < eager_) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 32, Seconds(1e-3)));
    }
    return waited < limit_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  Seconds eager_;
  Seconds limit_;
  Clock::time_point since_ = Clock::now();
};

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(double seconds) {
    if (is_finalized()) throw std::runtime_error("MPI has already been finalized");
    int initialized = 0;
    check(MPI_Initialized(&initialized));
    owns_mpi_ = initialized == 0;
    int provided = 0;
    if (owns_mpi_) check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided));
    // A communicator of our own keeps our messages apart from the host program's.
    static MPI_Comm duplicate = MPI_COMM_NULL;  // MPI may write it after a wait that gave up.
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(MPI_COMM_WORLD, &duplicate, &request));
    const Waiter waiter(kEagerForPayloads, seconds);
    for (int done = 0; check(MPI_Test(&request, &done, MPI_STATUS_IGNORE)), done == 0;) {
      if (!waiter.pause()) throw std::runtime_error("not every rank joined within the timeout");
    }
    world_ = duplicate;
    check(MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(world_, &rank_));
    check(MPI_Comm_size(world_, &size_));
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  std::vector<int> transfer(Channel channel, const std::vector<Message>& sends,
                            const std::vector<Message>& receives, double seconds) override {
    if (is_finalized()) throw std::runtime_error("MPI has already been finalized");
    requests_.clear();
    pieces_.clear();
    try {
      for (const Message& message : receives) start(message, channel, true);
      for (const Message& message : sends) start(message, channel, false);
      wait(Waiter(channel == Channel::Header ? kEagerForHeaders : kEagerForPayloads, seconds));
    } catch (...) {
      abandon_pending();
      throw;
    }
    return abandon_pending();
  }

  void sum_on_host(std::vector<int>& counts) override {
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(world_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host));
    check(MPI_Allreduce(MPI_IN_PLACE, counts.data(), static_cast<int>(counts.size()), MPI_INT,
                        MPI_SUM, host));
    check(MPI_Comm_free(&host));
  }

  [[nodiscard]] bool needs_closing() const override { return owns_mpi_ && !is_finalized(); }

  void close() override {
    MPI_Comm_free(&world_);
    MPI_Finalize();
  }

 private:
  // A header may come late because its rank is still computing. A payload follows its header at
  // once, and moves only while both sides poll.
  static constexpr double kEagerForHeaders = 300e-6;
  static constexpr double kEagerForPayloads = 100e-3;

  struct Piece {
    const Message* message;
    int bytes;
    bool is_receive;
  };

  void start(const Message& message, Channel channel, bool is_receive) {
    const int tag = static_cast<int>(channel);
    for (int64_t offset = 0; offset < message.bytes; offset += kPieceBytes) {
      const int bytes = static_cast<int>(std::min(kPieceBytes, message.bytes - offset));
      pieces_.push_back({&message, bytes, is_receive});
      MPI_Request* request = &requests_.emplace_back(MPI_REQUEST_NULL);
      std::byte* data = message.data + offset;
      check(is_receive ? MPI_Irecv(data, bytes, MPI_BYTE, message.peer, tag, world_, request)
                       : MPI_Isend(data, bytes, MPI_BYTE, message.peer, tag, world_, request));
    }
  }

  void wait(Waiter waiter) {
    const int count = static_cast<int>(requests_.size());
    std::vector<int> finished(count);
    std::vector<MPI_Status> statuses(count);
    for (int left = count; left > 0;) {
      int done = 0;
      check(MPI_Testsome(count, requests_.data(), &done, finished.data(), statuses.data()));
      for (int index = 0; index < done; ++index) check_length(finished[index], statuses[index]);
      left -= done;
      if (done > 0) {
        waiter.note_progress();
      } else if (!waiter.pause()) {
        return;
      }
    }
  }

  void check_length(int piece, const MPI_Status& status) const {
    if (!pieces_[piece].is_receive) return;
    int bytes = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &bytes));
    if (bytes != pieces_[piece].bytes) throw std::runtime_error("a message came too short");
  }

  /// MPI may still touch the buffer of a message that has not finished, so each is kept alive.
  std::vector<int> abandon_pending() {
    std::vector<int> peers;
    for (size_t piece = 0; piece < requests_.size(); ++piece) {
      if (requests_[piece] == MPI_REQUEST_NULL) continue;
      if (pieces_[piece].is_receive) MPI_Cancel(&requests_[piece]);
      MPI_Request_free(&requests_[piece]);
      abandoned_.push_back(pieces_[piece].message->owner);
      peers.push_back(pieces_[piece].message->peer);
    }
    return peers;
  }

  MPI_Comm world_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  bool owns_mpi_ = false;
  std::vector<MPI_Request> requests_;
  std::vector<Piece> pieces_;
  std::vector<std::shared_ptr<const void>> abandoned_;
};

}  // namespace
}  // namespace moemesh::dist

extern "C" __attribute__((visibility("default"))) moemesh::dist::Communicator*
moemesh_open_communicator_1(double seconds) {
  return new moemesh::dist::MpiCommunicator(seconds);
}
