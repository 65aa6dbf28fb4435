#pragma once

#include <functional>
#include <thread>

namespace moemesh {

/// A thread that takes none of the host's signals and already has its thread-local data. Throws at
/// the limit on threads or memory.
std::thread start_thread(std::function<void()> body);

}  // namespace moemesh
