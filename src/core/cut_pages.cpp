#include "core/cut_pages.h"

#include <sys/mman.h>

#include <csignal>
#include <cstdint>

namespace moemesh {
namespace {

std::atomic<CutPages::Range*> first_range = nullptr;
struct sigaction earlier_bus_action {};

CutPages::Range* take_range() {
  for (CutPages::Range* range = first_range; range != nullptr; range = range->next) {
    if (!range->is_taken.exchange(true)) return range;
  }
  auto* range = new CutPages::Range;
  range->next = first_range;
  while (!first_range.compare_exchange_weak(range->next, range)) {
  }
  return range;
}

bool zero_range_around(const void* address) {
  for (CutPages::Range* range = first_range; range != nullptr; range = range->next) {
    std::byte* base = range->base;
    const size_t length = range->length;
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base);
    if (base == nullptr || offset >= length) continue;
    range->was_cut = true;
    return mmap(base, length, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == base;
  }
  return false;
}

void on_bus_error(int number, siginfo_t* info, void* context) {
  if (info->si_code == BUS_ADRERR && zero_range_around(info->si_addr)) return;
  if ((earlier_bus_action.sa_flags & SA_SIGINFO) != 0) {
    return earlier_bus_action.sa_sigaction(number, info, context);
  }
  sigaction(number, &earlier_bus_action, nullptr);
  static_cast<void>(raise(number));
}

}  // namespace

CutPages::CutPages(void* base, size_t length) : range_(take_range()) {
  range_->was_cut = false;
  range_->length = length;
  range_->base = static_cast<std::byte*>(base);
}

CutPages::~CutPages() {
  range_->base = nullptr;
  range_->is_taken = false;
}

void CutPages::catch_faults() {
  static std::atomic<bool> is_installed = false;
  if (is_installed.exchange(true)) return;
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &earlier_bus_action);
}

}  // namespace moemesh
