#pragma once

#include <mutex>

namespace moemesh {

/// The one lock for short updates of what threads share. A fork waits for it, so the child finds
/// it free and the data whole. Its holder must not wait, take it again or call the host's code.
[[nodiscard]] std::unique_lock<std::mutex> brief_lock();

}  // namespace moemesh
