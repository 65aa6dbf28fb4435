// How the check programs time their launches. report.sh repeats the lines that begin with "time: ".
#pragma once

#include <cstdio>

#include "aclnn/acl_device.h"

namespace moe_ascend {

// Times `enqueue`, which must have run before, as plain launches and as replays of a graph.
// `weight_bytes` is what it must read, if that bounds it.
inline void print_times(AclDevice& device, int repeats, const std::function<void()>& enqueue,
                        int64_t weight_bytes = 0) {
  const auto mean_milliseconds = [&](const std::function<void()>& step) {
    step();
    const float total = device.milliseconds_of([&] {
      for (int i = 0; i < repeats; ++i) step();
    });
    return static_cast<double>(total) / repeats;
  };
  std::printf("time: %.4f ms\n", mean_milliseconds(enqueue));
  const double replayed = mean_milliseconds(device.capture(enqueue));
  std::printf("time: %.4f ms as a graph\n", replayed);
  if (weight_bytes == 0) return;
  std::printf("time: %.0f GB/s of weights\n", static_cast<double>(weight_bytes) / replayed / 1e6);
}

}  // namespace moe_ascend
