#pragma once

#include <functional>
#include <vector>

#include "host/device.h"
#include "moemesh/device.h"

namespace moemesh::ascend {

/// ascend-sim, and ascend in a build with CANN.
std::vector<Backend> backends();

using Work = std::function<void(moe_ascend::Device&, moe_ascend::Stream)>;

/// Queues work on this thread's stream of a card or of the emulator, and waits for it. The
/// operator project's exceptions leave as the library's.
void run_on(Device device, const Work& work);

}  // namespace moemesh::ascend
