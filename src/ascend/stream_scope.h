// What the calling thread's AscendStreamScope asks for.
#pragma once

#include <memory>

#include "host/device.h"
#include "moemesh/tensor.h"

namespace moemesh::ascend {

/// A card needs this of both ends of a copy, and of any piece of a larger allocation.
inline bool is_aligned_for_card(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) % 64 == 0;
}

/// None outside a scope.
moe_ascend::Stream current_stream();

/// Whether this thread's calls must return without waiting.
bool is_queued();

/// Memory from the workspace. While calls block it is null, and only counts towards the scope's
/// workspace_bytes() for as long as it is held.
std::shared_ptr<std::byte> borrow_workspace(Device device, int64_t bytes);

}  // namespace moemesh::ascend
