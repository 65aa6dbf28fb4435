#include "cpu/moe/slots.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/check.h"

namespace moemesh::cpu {
namespace {

constexpr int64_t kValuesPerSlot = 16;

}  // namespace

ExpertIds::ExpertIds(Plan& plan, const Tensor& ids, int64_t experts)
    : ids_(ids), experts_(experts) {
  plan.chunks(ids.size(0), top_k(), [all = *this](Range tokens, Scratch&) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t slot = 0; slot < all.top_k(); ++slot) static_cast<void>(all.at(token, slot));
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
SortedSlots::SortedSlots(Plan& plan, const ExpertIds& ids, Range range)
    : tokens(range),
      slot_at(plan.take<int64_t>(tokens.size() * ids.top_k())),
      place_of(plan.take<int64_t>(tokens.size() * ids.top_k())),
      batches(plan, ids.experts(), tokens.size() * ids.top_k()),
      ids_(ids),
      chunks_(batches.tokens, kValuesPerSlot, plan.threads()),
      next_place_(plan.take<int64_t>(chunks_.size() * ids.experts())),
      first_place_(plan.take<int64_t>(ids.experts() + 1)) {
  plan.stage(chunks_.tasks(), [this](int64_t chunk, Worker&) { count(chunk); });
  plan.step([this] { add_up(); });
  plan.stage(chunks_.tasks(), [this](int64_t chunk, Worker&) { place(chunk); });
}

// place_of holds each slot's expert between the passes.
void SortedSlots::count(int64_t chunk) const {
  int64_t* const counts = next_place_.get() + chunk * ids_.experts();
  std::fill_n(counts, ids_.experts(), 0);
  const int64_t top_k = ids_.top_k();
  for (int64_t slot = chunks_[chunk].begin, end = chunks_[chunk].end; slot < end; ++slot) {
    const int64_t expert = place_of[slot] = ids_.at(tokens.begin + slot / top_k, slot % top_k);
    if (expert >= 0) ++counts[expert];
  }
}

void SortedSlots::add_up() {
  const int64_t experts = ids_.experts();
  int64_t* const next_place = next_place_.get();
  int64_t* const first_place = first_place_.get();
  int64_t places = 0;
  batches.count = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int64_t first = first_place[expert] = places;
    for (int64_t chunk = 0; chunk < chunks_.size(); ++chunk) {
      places += std::exchange(next_place[chunk * experts + expert], places);
    }
    if (places > first) batches.add(expert, {first, places});
  }
  first_place[experts] = places;
}

void SortedSlots::place(int64_t chunk) const {
  int64_t* const next_place = next_place_.get() + chunk * ids_.experts();
  for (int64_t slot = chunks_[chunk].begin, end = chunks_[chunk].end; slot < end; ++slot) {
    int64_t& place = place_of[slot];
    if (place < 0) continue;
    place = next_place[place]++;
    slot_at[place] = slot;
  }
}

}  // namespace moemesh::cpu
