#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include "core/check.h"
#include "core/memory.h"
#include "cpu/gemm/selection.h"
#include "cpu/runtime/team.h"
#include "moemesh/runtime.h"

namespace moemesh {
namespace cpu {
namespace {

/// The median over a few runs of the amount that `work` reports from all threads, per second.
template <class Work>
double median_rate(Team& team, Work work) {
  std::array<double, 5> rates{};
  for (double& rate : rates) {
    std::atomic<int64_t> amount{0};
    const auto start = std::chrono::steady_clock::now();
    team.for_each(team.size(), [&](int64_t thread, Team&) { amount += work(thread); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rate = static_cast<double>(amount) / seconds.count();
  }
  std::sort(rates.begin(), rates.end());
  return rates[rates.size() / 2];
}

/// The best of several ways to read, since the best number of streams differs between machines.
double read_bandwidth(Team& team) {
  const int threads = team.size();
  // Far more than the caches that these threads can reach.
  const int64_t share = std::max<int64_t>(512 / threads, 32) << 20;
  const auto memory = allocate_host(share * threads, "measuring the bandwidth");
  team.for_each(threads, [&](int64_t thread, Team&) {
    std::memset(memory.get() + thread * share, 1, share);
  });
  double best = 0;
  for (const int streams : {1, 2, 4, 8}) {
    best = std::max(best, median_rate(team, [&](int64_t thread) {
                      row_kernels().read(memory.get() + thread * share, share, streams);
                      return share;
                    }));
  }
  return best;
}

}  // namespace
}  // namespace cpu

Roofline measure_roofline(DType format, DType x_dtype) {
  format = as_weight_format(format);
  if (!is_weight_format(format))
    fail("measure_roofline: {} is no weight format", dtype_name(format));
  constexpr int64_t kRounds = 8 << 20;
  cpu::Team team;
  const auto spin = [&kernel = cpu::select_gemm({format}, x_dtype, team.settings())](int64_t) {
    std::array<std::byte, cpu::kMostSpinBytes> sums{};
    return kernel.spin(kRounds, 0, sums.data());
  };
  return {.bytes_per_second = cpu::read_bandwidth(team),
          .ops_per_second = cpu::median_rate(team, spin)};
}

}  // namespace moemesh
