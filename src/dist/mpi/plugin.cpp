// The Communicator over MPI. It uses standard calls only, so it builds against any MPI 3.
#if defined(MOEMESH_ABI_openmpi) || defined(MOEMESH_ABI_mpich)
#include "dist/mpi/abi.h"
#else
#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <mpi.h>
#endif

#include <algorithm>
#include <chrono>
#include <iterator>
#include <stdexcept>
#include <string>
#include <thread>

#include "dist/communicator.h"

namespace moemesh::dist {
namespace {

// MPI counts are ints. Pieces also let a long transfer show that it is still moving.
constexpr int64_t kPieceBytes = int64_t{16} << 20;

// On MPI_COMM_WORLD, while some of its ranks connect. Every MPI allows tags up to 32767.
constexpr int kGreetingTag = 32766;
constexpr int kCreationTag = 32767;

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

void require_open() {
  if (is_finalized()) throw std::runtime_error("MPI has already been finalized");
}

/// Polls eagerly at first, and then sleeps for a small share of the time already spent, so that a
/// long wait costs no core and ends at most a few percent late.
class Waiter {
 public:
  Waiter(double eager_seconds, const Patience& patience)
      : eager_(std::max(eager_seconds, patience.polling_seconds)), patience_(patience) {}

  void note_progress() { since_ = Clock::now(); }

  /// False once the patience has ended.
  [[nodiscard]] bool pause() {
    const Clock::time_point now = Clock::now();
    // While this process was stopped, the peer may have been too.
    if (now - asked_ > Seconds(1)) since_ = now;
    const Seconds waited = now - since_;
    if (now - asked_ >= Seconds(1e-3)) {
      if (!patience_.lasts()) return false;
      asked_ = Clock::now();
      since_ += asked_ - now;  // A signal handler's time is not the peer's delay.
    }
    if (waited < eager_) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 32, Seconds(patience_.longest_sleep)));
    }
    return waited.count() < patience_.seconds;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  Seconds eager_;
  const Patience& patience_;
  Clock::time_point since_ = Clock::now();
  Clock::time_point asked_ = since_;
};

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator() {
    require_open();
    int initialized = 0;
    check(MPI_Initialized(&initialized));
    owns_mpi_ = initialized == 0;
    int provided = 0;
    // Our calls take turns. Asking for more would rule out a UCX that is built without threads.
    if (owns_mpi_) check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
    if (owns_mpi_ && provided < MPI_THREAD_SERIALIZED) {
      throw std::runtime_error("this MPI takes calls from only one thread");
    }
    check(MPI_Comm_rank(MPI_COMM_WORLD, &rank_));
    check(MPI_Comm_size(MPI_COMM_WORLD, &size_));
    routes_.resize(size_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  // A communicator of our own keeps our messages apart from the host program's.
  std::vector<int> connect(const std::vector<int>& ranks, const Patience& patience) override {
    require_open();
    std::vector<int> late =
        std::ssize(ranks) == size_ ? duplicate_world(ranks, patience) : create(ranks, patience);
    if (!late.empty()) return late;
    check(MPI_Comm_set_errhandler(newest_, MPI_ERRORS_RETURN));
    for (int member = 0; member < std::ssize(ranks); ++member) {
      // Two ranks keep their first route, since only one communicator keeps messages in order.
      Route& route = routes_[ranks[member]];
      if (route.communicator == MPI_COMM_NULL) route = {newest_, member};
    }
    return {};
  }

  std::vector<int> transfer(Channel channel, const std::vector<Message>& sends,
                            const std::vector<Message>& receives,
                            const Patience& patience) override {
    require_open();
    forget_posted();
    const double eager = channel == Channel::Payload ? kEagerForPayloads : kEagerForHeaders;
    return exchange(routes_, static_cast<int>(channel), sends, receives, {eager, patience});
  }

  bool post(Channel channel, const Message& message) override {
    if (is_finalized()) return false;
    const Route& route = routes_[message.peer];
    Posted& posted = posted_.emplace_back(Posted{MPI_REQUEST_NULL, message.owner});
    if (MPI_Isend(message.data, static_cast<int>(message.bytes), MPI_BYTE, route.rank,
                  static_cast<int>(channel), route.communicator, &posted.request) != MPI_SUCCESS) {
      posted_.pop_back();
      return false;
    }
    // MPI moves a message only during its calls, and this rank may make no other for long.
    const Patience brief{kLongestPost};
    int done = 0;
    for (Waiter waiter(kEagerForHeaders, brief);;) {
      if (MPI_Test(&posted.request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS) return false;
      if (done != 0) posted_.pop_back();
      if (done != 0 || !waiter.pause()) return true;
    }
  }

  bool has_arrived(Channel channel, int peer) override {
    const Route& route = routes_[peer];
    int found = 0;
    check(MPI_Iprobe(route.rank, static_cast<int>(channel), route.communicator, &found,
                     MPI_STATUS_IGNORE));
    return found != 0;
  }

  void sum_on_host(std::vector<int>& counts) override {
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(newest_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host));
    check(MPI_Allreduce(MPI_IN_PLACE, counts.data(), static_cast<int>(counts.size()), MPI_INT,
                        MPI_SUM, host));
    check(MPI_Comm_free(&host));
  }

  [[nodiscard]] bool needs_closing() const override { return owns_mpi_ && !is_finalized(); }

  void close() override {
    for (Posted& posted : posted_) MPI_Request_free(&posted.request);
    MPI_Comm_free(&newest_);
    MPI_Finalize();
  }

 private:
  // A header may come late because its rank is still computing. A payload follows its header at
  // once, and moves only while both sides poll.
  static constexpr double kEagerForHeaders = 300e-6;
  static constexpr double kEagerForPayloads = 100e-3;
  static constexpr double kLongestPost = 5e-3;

  struct Route {
    MPI_Comm communicator = MPI_COMM_NULL;
    int rank = 0;
  };

  struct Posted {
    MPI_Request request;
    std::shared_ptr<const void> owner;
  };

  struct Piece {
    const Message* message;
    int bytes;
    bool is_receive;
  };

  std::vector<int> duplicate_world(std::vector<int> ranks, const Patience& patience) {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(MPI_COMM_WORLD, &newest_, &request));
    Waiter waiter(kEagerForPayloads, patience);
    for (int done = 0; check(MPI_Test(&request, &done, MPI_STATUS_IGNORE)), done == 0;) {
      if (waiter.pause()) continue;
      std::erase(ranks, rank_);
      return ranks;
    }
    return {};
  }

  /// MPI_Comm_create_group needs only these ranks, but it has no form that can give up.
  std::vector<int> create(const std::vector<int>& ranks, const Patience& patience) {
    // The first greeting may be from a rank that has given up since; the second is fresh.
    for (int round = 0; round < 2; ++round) {
      if (std::vector<int> late = greet(ranks, patience); !late.empty()) return late;
    }
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    check(MPI_Comm_group(MPI_COMM_WORLD, &all));
    check(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &some));
    check(MPI_Comm_create_group(MPI_COMM_WORLD, some, kCreationTag, &newest_));
    check(MPI_Group_free(&some));
    check(MPI_Group_free(&all));
    return {};
  }

  std::vector<int> greet(const std::vector<int>& ranks, const Patience& patience) {
    uint64_t digest = 0;
    for (const int member : ranks) digest = (digest + member + 1) * 0x9e3779b97f4a7c15;
    const auto digests = std::make_shared<std::vector<uint64_t>>(size_, digest);
    const auto message = [&](int peer, int whose) {
      return Message{peer, reinterpret_cast<std::byte*>(&(*digests)[whose]), sizeof digest,
                     digests};
    };
    std::vector<Route> direct(size_);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const int peer : ranks) {
      if (peer == rank_) continue;
      direct[peer] = {MPI_COMM_WORLD, peer};
      sends.push_back(message(peer, rank_));
      receives.push_back(message(peer, peer));
    }
    std::vector<int> late =
        exchange(direct, kGreetingTag, sends, receives, {kEagerForHeaders, patience});
    if (late.empty() && std::count(digests->begin(), digests->end(), digest) != size_) {
      throw std::runtime_error("the ranks disagree on which of them are in the mesh");
    }
    return late;
  }

  std::vector<int> exchange(const std::vector<Route>& routes, int tag,
                            const std::vector<Message>& sends, const std::vector<Message>& receives,
                            const Waiter& waiter) {
    requests_.clear();
    pieces_.clear();
    try {
      for (const Message& message : receives) start(message, routes[message.peer], tag, true);
      for (const Message& message : sends) start(message, routes[message.peer], tag, false);
      wait(waiter);
    } catch (...) {
      abandon_pending();
      throw;
    }
    return abandon_pending();
  }

  void forget_posted() {
    std::erase_if(posted_, [](Posted& posted) {
      int done = 0;
      MPI_Test(&posted.request, &done, MPI_STATUS_IGNORE);
      return done != 0;
    });
  }

  void start(const Message& message, const Route& route, int tag, bool is_receive) {
    const auto [communicator, peer] = route;
    for (int64_t offset = 0; offset < message.bytes; offset += kPieceBytes) {
      const int bytes = static_cast<int>(std::min(kPieceBytes, message.bytes - offset));
      pieces_.push_back({&message, bytes, is_receive});
      MPI_Request* request = &requests_.emplace_back(MPI_REQUEST_NULL);
      std::byte* data = message.data + offset;
      check(is_receive ? MPI_Irecv(data, bytes, MPI_BYTE, peer, tag, communicator, request)
                       : MPI_Isend(data, bytes, MPI_BYTE, peer, tag, communicator, request));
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

  MPI_Comm newest_ = MPI_COMM_NULL;  // MPI may write it after a wait that gave up.
  std::vector<Route> routes_;        // to each rank of MPI_COMM_WORLD
  int rank_ = 0;
  int size_ = 1;
  bool owns_mpi_ = false;
  std::vector<MPI_Request> requests_;
  std::vector<Piece> pieces_;
  std::vector<Posted> posted_;
  std::vector<std::shared_ptr<const void>> abandoned_;
};

}  // namespace
}  // namespace moemesh::dist

extern "C" __attribute__((visibility("default"))) moemesh::dist::Communicator*
moemesh_open_communicator_3() {
  return new moemesh::dist::MpiCommunicator();
}
