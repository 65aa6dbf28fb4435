#pragma once

#include <functional>
#include <span>
#include <vector>

#include "api/op_type.h"

namespace moemesh::api {

/// Runs an op on the first device other than the CPU that holds an input. If that has no kernel or
/// declines, `run_on_cpu` gets copies. `tensors` are the inputs and then the outputs, anywhere.
void call_on_device(const OpType& op, std::vector<Tensor> tensors,
                    std::span<const int64_t> attributes,
                    const std::function<void(Arguments)>& run_on_cpu);

/// False while this thread's calls may not wait for the device.
bool reaches_host(Device device);

}  // namespace moemesh::api
