#include "cpu/moe/slots.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/check.h"

namespace moemesh::cpu {
namespace {

constexpr int64_t kValuesPerSlot = 16;

}  // namespace

ExpertIds::ExpertIds(Team& team, const Tensor& ids, int64_t experts)
    : ids_(ids), experts_(experts) {
  for_chunks(team, ids.size(0), top_k(), [&](Range tokens, Team&) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t slot = 0; slot < top_k(); ++slot) static_cast<void>(at(token, slot));
    }
  });
}

int64_t ExpertIds::at(int64_t token, int64_t slot) const {
  const std::byte* address = ids_.address(token, slot);
  int32_t narrow = 0;
  std::memcpy(&narrow, address, sizeof narrow);
  int64_t id = narrow;
  if (ids_.dtype() == DType::Int64) std::memcpy(&id, address, sizeof id);
  if (id >= -1 && id < experts_) return id;
  if (experts_ == kAnyCount)
    fail("ids[{}, {}] must be -1 or an expert's id; got {}", token, slot, id);
  fail("ids[{}, {}] must be -1 or in 0..{}; got {}", token, slot, experts_ - 1, id);
}

// A counting sort whose two passes over the ids run in parallel.
SortedSlots::SortedSlots(Team& team, Scratch::Frame& frame, const ExpertIds& ids, Range tokens)
    : slot_at(frame.span<int64_t>(tokens.size() * ids.top_k())),
      place_of(frame.span<int64_t>(std::ssize(slot_at))),
      batches(frame, ids.experts(), std::ssize(slot_at)) {
  const int64_t top_k = ids.top_k();
  const int64_t experts = ids.experts();
  const Chunks chunks(std::ssize(slot_at), kValuesPerSlot, team.size());
  const auto next_place = frame.span<int64_t>(chunks.size() * experts);
  std::ranges::fill(next_place, 0);

  // place_of holds each slot's expert between the passes.
  team.for_each(chunks.size(), [&](int64_t chunk, Team&) {
    for (int64_t slot = chunks.begin(chunk), end = chunks.begin(chunk + 1); slot < end; ++slot) {
      place_of[slot] = ids.at(tokens.begin + slot / top_k, slot % top_k);
      if (place_of[slot] >= 0) ++next_place[chunk * experts + place_of[slot]];
    }
  });
  int64_t places = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int64_t first = places;
    for (int64_t chunk = 0; chunk < chunks.size(); ++chunk) {
      places += std::exchange(next_place[chunk * experts + expert], places);
    }
    if (places > first) batches.add(expert, {first, places});
  }
  team.for_each(chunks.size(), [&](int64_t chunk, Team&) {
    for (int64_t slot = chunks.begin(chunk), end = chunks.begin(chunk + 1); slot < end; ++slot) {
      if (place_of[slot] < 0) continue;
      place_of[slot] = next_place[chunk * experts + place_of[slot]]++;
      slot_at[place_of[slot]] = slot;
    }
  });
}

}  // namespace moemesh::cpu
