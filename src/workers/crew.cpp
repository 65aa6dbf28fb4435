#include "workers/crew.h"

#include <algorithm>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "core/check.h"
#include "core/memory.h"

namespace moemesh::workers {

const Arenas& Crew::arenas(std::span<const int64_t> bytes) {
  // Untouched pages cost nothing, and the slack serves a few more tokens too.
  constexpr int64_t kStepBytes = 1 << 20;
  if (arenas_.size() < bytes.size()) {
    arenas_.clear();
    arenas_.resize(bytes.size());
  }
  for (int slice = 0; slice < std::ssize(bytes); ++slice) {
    Arena& arena = arenas_[slice];
    if (bytes[slice] > arena.bytes) {
      // The old one goes first, so that the two are never held together.
      arena = {};
      const int64_t room = round_up(bytes[slice] + 1, kStepBytes);
      arena = {arenas_.size() > 1 ? map_pages_for(slice, room, "scratch memory")
                                  : allocate_host(room, "scratch memory"),
               room};
    }
#ifdef __SANITIZE_ADDRESS__
    ASAN_UNPOISON_MEMORY_REGION(arena.memory.get(), bytes[slice]);
    ASAN_POISON_MEMORY_REGION(arena.memory.get() + bytes[slice],
                              std::min<int64_t>(arena.bytes - bytes[slice], 4096));
#endif
  }
  return arenas_;
}

void Crew::trim() noexcept {
  for (Arena& arena : arenas_) {
    if (arena.bytes > kMostKeptBytes) arena = {};
  }
}

void Crew::open(int threads) {
  if (std::ssize(seats_) == threads) return;
  std::vector<Seat> fresh(threads);
  for (size_t number = 0; number < std::min(fresh.size(), seats_.size()); ++number) {
    fresh[number].scratch = std::move(seats_[number].scratch);
  }
  seats_ = std::move(fresh);
  has_new_seats_ = true;
}

int Crew::take_seat(bool is_caller) {
  // The scratch of a thread's last seat is still in its cache.
  thread_local size_t last = 1;
  const size_t first = is_caller ? 0 : last;
  for (size_t step = 0; step < seats_.size(); ++step) {
    const size_t number = (first + step) % seats_.size();
    if (seats_[number].is_taken.exchange(true, std::memory_order_acquire)) continue;
    if (!is_caller) last = number;
    return static_cast<int>(number);
  }
  return -1;
}

void Crew::even_out(int used) noexcept {
  bool is_uneven = std::exchange(has_new_seats_, false);
  for (int number = 0; number < used; ++number) is_uneven |= scratch(number).has_grown();
  if (!is_uneven) return;
  try {
    for (Seat& seat : seats_) seat.scratch.trim();
    for (Seat& seat : seats_) scratch(0).grow_like(seat.scratch);
    for (Seat& seat : seats_) {
      seat.scratch.grow_like(scratch(0));
      seat.scratch.has_grown();
    }
  } catch (const std::bad_alloc&) {
    // A worker that lacks memory asks again when it needs it.
  }
}

}  // namespace moemesh::workers
