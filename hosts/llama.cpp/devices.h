// Takes over ggml's CPU device by changing a few of its functions. The scheduler still sees an
// ordinary CPU.
#pragma once

#include "backend.h"

namespace moemesh::llama {

/// Changes the devices that ggml has gained since the last call. Throws if it cannot.
void take_over_devices();

/// Null until ggml has one.
ggml::Device* cpu_device();

/// Null unless it is a back end of that device.
Backend* state_of(ggml::Backend* backend);

}  // namespace moemesh::llama
