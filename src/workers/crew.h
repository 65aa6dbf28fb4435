#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/context.h"
#include "workers/scratch.h"

namespace moemesh::workers {

struct Arena {
  std::shared_ptr<std::byte> memory;
  int64_t bytes = -1;
};
using Arenas = std::vector<Arena>;

/// The memory that a context keeps for its runs: an arena for each slice, and a seat for each
/// worker.
class Crew : public Resource {
 public:
  /// At least this large, with nothing kept from earlier runs.
  const Arenas& arenas(std::span<const int64_t> bytes);

  /// Starts a run. All seats are free until it ends.
  void open(int threads);
  /// A seat's number for this thread, or -1 if they are all taken.
  int take_seat(bool is_caller);
  void leave_seat(int number) { seats_[number].is_taken.store(false, std::memory_order_release); }
  [[nodiscard]] Scratch& scratch(int number) { return seats_[number].scratch; }
  /// Any worker may get any task of the next run, which then must not allocate. So all get as much
  /// scratch as one of the first `used` has needed.
  void even_out(int used) noexcept;
  /// Frees an arena that only a program of unusual size needed.
  void trim() noexcept;

 private:
  struct alignas(64) Seat {
    std::atomic<bool> is_taken{false};
    Scratch scratch;
  };

  Arenas arenas_;
  std::vector<Seat> seats_;
  bool has_new_seats_ = false;
};

/// One call's use of its context's crew.
class CrewLease {
 public:
  explicit CrewLease(const Settings& settings)
      : lease_(settings.workspace->crew, std::in_place_type<Crew>) {}
  CrewLease(const CrewLease&) = delete;
  CrewLease& operator=(const CrewLease&) = delete;
  ~CrewLease() { crew().trim(); }

  [[nodiscard]] Crew& crew() const { return lease_.as<Crew>(); }

 private:
  Lease lease_;
};

}  // namespace moemesh::workers
