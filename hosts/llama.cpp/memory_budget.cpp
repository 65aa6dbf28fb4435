#include "memory_budget.h"

#include <algorithm>

#include "library.h"
#include "settings.h"

namespace moemesh::llama {
namespace {

int64_t available_bytes() {
  int64_t bytes = 0;
  check(moemesh_available_memory(&bytes));
  return std::max<int64_t>(bytes, 0);
}

}  // namespace

bool MemoryBudget::has_room_for(int64_t bytes, int64_t reserved) {
  if (packing() != Packing::Auto || bytes <= 0) return true;
  const int64_t total = added_ + available_bytes();
  if (added_ + bytes <= (total - reserved) / 4 * 3) return true;
  total_when_short_ = total;
  return false;
}

int64_t MemoryBudget::excess(int64_t bytes) {
  if (packing() != Packing::Auto || added_ == 0) return 0;
  const int64_t total = std::max<int64_t>(added_ + available_bytes() - bytes, 0);
  if (added_ <= total / 8 * 7) return 0;
  total_when_short_ = total;
  return added_ - total / 4 * 3;
}

bool MemoryBudget::has_grown() {
  if (total_when_short_ < 0 || (added_ + available_bytes()) / 9 * 8 <= total_when_short_) {
    return false;
  }
  total_when_short_ = -1;
  return true;
}

}  // namespace moemesh::llama
