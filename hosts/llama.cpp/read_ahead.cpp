#include "read_ahead.h"

#include <utility>

#include "os_memory.h"

namespace moemesh::llama {

// Asking for pages that are present costs a fifth of computing with them. Reading ahead prevents
// the very faults that show its need, so it goes on for several tokens after each.
bool ReadAhead::is_paging() {
  constexpr int kCallsAfterFault = 256;
  const int64_t faults = major_faults();
  if (std::exchange(faults_, faults) != faults) calls_since_fault_ = 0;
  if (calls_since_fault_ == kCallsAfterFault) return false;
  ++calls_since_fault_;
  return true;
}

void ReadAhead::request(const Tensor& ids, std::span<const Tensor* const> stacks) {
  if (!is_paging()) return;
  const int64_t experts = stacks[0]->ne[2];
  is_chosen_.assign(experts, false);
  for (int64_t token = 0; token < ids.ne[1]; ++token) {
    const char* row = static_cast<const char*>(ids.data) + token * ids.nb[1];
    for (int64_t slot = 0; slot < ids.ne[0]; ++slot) {
      const int32_t expert = *reinterpret_cast<const int32_t*>(row + slot * ids.nb[0]);
      if (expert >= 0 && expert < experts) is_chosen_[expert] = true;
    }
  }
  for (const Tensor* stack : stacks) {
    for (int64_t expert = 0; expert < experts; ++expert) {
      if (!is_chosen_[expert]) continue;
      request_pages(static_cast<const char*>(stack->data) + expert * stack->nb[2], stack->nb[2]);
    }
  }
}

}  // namespace moemesh::llama
