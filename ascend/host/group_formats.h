// Synthetic weights with a scale for each group, and their form on a device.
#pragma once

#include "host/problem.h"

namespace moe_ascend {

// awq has zero points, as GPTQ does. act-order has those too, and scatters its groups.
inline constexpr const char* kGroupFormats[] = {"q4_0", "q8_0", "awq", "act-order"};

// Gives one projection seeded codes and scales. A size of 0 takes the format's usual groups.
void fill_groups(Problem& problem, int projection, const std::string& format, int64_t size = 0);

struct StoredCodes {
  std::vector<uint8_t> bytes;  // [E, out, in], with the columns sorted by group
  std::vector<int32_t> order;  // [E, in], if that has moved them
};

StoredCodes stored_codes(const Problem& problem, int projection);

}  // namespace moe_ascend
