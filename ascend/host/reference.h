// Each operator in plain float64 loops. Each starts from the inputs that the device's had, so that
// one operator's rounding does not loosen the next one's bound.
#pragma once

#include "host/accuracy.h"
#include "host/device_layer.h"

namespace moe_ascend {

// How many tokens did not get their best experts, distinct and best first. Experts or groups that
// float32 can hardly tell apart may come in either order.
int64_t count_misrouted(const Problem& problem, const std::vector<int32_t>& ids);

// The routing weights of these ids.
Expected reference_weights(const Problem& problem, const std::vector<int32_t>& ids);

// Activations are not rounded here, not even for int8: that is part of the allowed error.
Expected reference_expert_out(const Problem& problem, const std::vector<int32_t>& ids,
                              const std::vector<double>& weights);

Expected reference_y(const Problem& problem, const std::vector<double>& expert_out,
                     const std::vector<double>& weights);

// These print lines of a report, and return whether the checks passed.
bool print_accuracy(const char* name, const std::vector<double>& result, const Expected& expected);
bool print_layer_check(const Problem& problem, const DeviceLayer& layer);

}  // namespace moe_ascend
