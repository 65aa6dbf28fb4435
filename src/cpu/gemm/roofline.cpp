#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>

#include "core/check.h"
#include "core/memory.h"
#include "cpu/gemm/selection.h"
#include "moemesh/runtime.h"
#include "workers/kernels.h"

namespace moemesh {
namespace cpu {
namespace {

/// The amount that `work` reports from all threads, per second.
template <class Work>
double joint_rate(Work work) {
  std::atomic<int64_t> amount{0};
  const auto start = std::chrono::steady_clock::now();
  workers::run_tasks(num_threads(), [&](int64_t thread, Worker&) { amount += work(thread); });
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return static_cast<double>(amount) / seconds.count();
}

double read_bandwidth() {
  constexpr int64_t kSmallestPage = 4096;
  constexpr int kTrials = 4;
  const int threads = num_threads();
  // Far more than the caches that these threads can reach.
  const int64_t share = std::max<int64_t>(512 / threads, 32) << 20;
  const auto memory = allocate_host(share * threads, "measuring the bandwidth");
  workers::run_tasks(threads, [&](int64_t thread, Worker&) {
    std::byte* own = memory.get() + thread * share;
    for (int64_t offset = 0; offset < share; offset += kSmallestPage) own[offset] = std::byte{1};
  });
  const auto read = [&](int64_t offset, int64_t bytes, int streams) {
    return joint_rate([&](int64_t thread) {
      row_kernels().read(memory.get() + thread * share + offset, bytes, streams);
      return bytes;
    });
  };
  // The best number of streams differs between machines. Each trial reads the part that was
  // touched longest ago, and the winner is timed anew, since the best of short runs is a lucky one.
  const int64_t part = share / kTrials;
  std::array<double, kTrials> rates{};
  for (int trial = 0; trial < kTrials; ++trial) rates[trial] = read(trial * part, part, 1 << trial);
  return read(0, share, 1 << (std::ranges::max_element(rates) - rates.begin()));
}

double peak_rate(const GemmKernel& kernel) {
  constexpr int64_t kRounds = 1 << 20;
  std::array<double, 3> rates{};
  for (double& rate : rates) {
    rate = joint_rate([&](int64_t) {
      std::array<std::byte, kMostSpinBytes> sums{};
      return kernel.spin(kRounds, 0, sums.data());
    });
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

}  // namespace
}  // namespace cpu

Roofline measure_roofline(DType format, DType x_dtype) {
  format = as_weight_format(format);
  if (!is_weight_format(format))
    fail("measure_roofline: {} is no weight format", dtype_name(format));
  const cpu::GemmKernel& kernel = cpu::select_gemm({format}, x_dtype, {exact_activations()});
  return {.bytes_per_second = cpu::read_bandwidth(), .ops_per_second = cpu::peak_rate(kernel)};
}

}  // namespace moemesh
