// What the calling thread's AscendStreamScope asks for.
#pragma once

#include <memory>

#include "moemesh/tensor.h"

namespace moemesh::ascend {

/// Null is the library's own.
void* current_stream();

/// Whether this thread's calls must return without waiting.
bool is_queued();

/// Memory from the workspace. While calls block it is null, and only counts towards the scope's
/// workspace_bytes() for as long as it is held.
std::shared_ptr<std::byte> borrow_workspace(Device device, int64_t bytes);

}  // namespace moemesh::ascend
