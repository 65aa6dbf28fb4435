#include "cpu/slots.h"

#include <cstring>
#include <utility>

#include "core/check.h"
#include "cpu/thread_pool.h"

namespace moemesh::cpu {

ExpertIds::ExpertIds(const Tensor& ids, int64_t experts)
    : ids_(ids.is_list() ? ids.clone() : ids),
      data_(ids_.bytes()),
      experts_(experts),
      top_k_(ids_.size(1)),
      token_stride_(ids_.stride(0)),
      slot_stride_(ids_.stride(1)) {}

int64_t ExpertIds::at(int64_t token, int64_t slot) const {
  const std::byte* address = data_ + token * token_stride_ + slot * slot_stride_;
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
SortedSlots::SortedSlots(const ExpertIds& ids, Range tokens, int threads)
    : slot_at(tokens.size() * ids.top_k()), place_of(slot_at.size()) {
  const int64_t top_k = ids.top_k();
  const int64_t experts = ids.experts();
  constexpr int64_t kValuesPerSlot = 16;
  const Chunks chunks(std::ssize(slot_at), kValuesPerSlot, threads);
  std::vector<int64_t> next_place(chunks.size() * experts);

  // place_of holds each slot's expert between the passes.
  parallel_for(chunks.size(), [&](int64_t chunk) {
    const Range slots = chunks[chunk];
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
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
    add_batches(expert, {first, places}, batches);
  }
  parallel_for(chunks.size(), [&](int64_t chunk) {
    const Range slots = chunks[chunk];
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      if (place_of[slot] < 0) continue;
      place_of[slot] = next_place[chunk * experts + place_of[slot]]++;
      slot_at[place_of[slot]] = slot;
    }
  });
}

}  // namespace moemesh::cpu
