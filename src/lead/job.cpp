#include "lead/job.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <sstream>

#include "core/check.h"
#include "core/memory.h"
#include "core/topology.h"
#include "dist/orders.h"
#include "lead/spread.h"
#include "moemesh/runtime.h"

namespace moemesh::lead {
namespace {

/// What a rank says of itself.
struct RankReport {
  int64_t memory;
  int64_t host_memory;
  size_t host;
  size_t cgroup;
  size_t kernels;
  int slices;
  std::array<int, 64> cores;
};

size_t digest_of_file(const char* path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return std::hash<std::string>()(text.str());
}

RankReport own_report() {
  std::string kernels = cpu_info().isa;
  for (const KernelChoice& kernel : cpu_info().kernels) kernels += kernel.isa;
  // Containers on one host have their own names, and each sees its cgroup as the root.
  struct stat root {};
  stat("/sys/fs/cgroup", &root);
  const size_t host = digest_of_file("/proc/sys/kernel/random/boot_id");
  RankReport report{available_memory(),
                    available_on_host(),
                    host,
                    host ^ digest_of_file("/proc/self/cgroup") ^ root.st_ino,
                    std::hash<std::string>()(kernels),
                    0,
                    {}};
  for (const Topology::Slice& slice : topology().slices) {
    if (report.slices < std::ssize(report.cores)) report.cores.at(report.slices++) = slice.cores;
  }
  return report;
}

const dist::RegisterTask kReport("report", [](dist::Instructions& given) {
  if (const std::string_view theirs = given.read_text(); theirs != version()) {
    fail<Error>("it runs moemesh {}, and rank 0 runs {}", version(), theirs);
  }
  const RankReport report = own_report();
  const std::span<const std::byte> bytes = std::as_bytes(std::span(&report, 1));
  return dist::Answer(bytes.begin(), bytes.end());
});

std::vector<RankReport> reports_of(dist::World* world) {
  std::vector<RankReport> reports = {own_report()};
  if (world == nullptr) return reports;
  for (const dist::Answer& answer :
       (dist::Order(*world, "report") << std::string_view(version())).run()) {
    if (!answer.empty()) std::memcpy(&reports.emplace_back(), answer.data(), sizeof(RankReport));
  }
  return reports;
}

std::shared_ptr<Job> make_job(dist::World* world) {
  auto job = std::make_shared<Job>();
  job->world = world;
  const std::vector<RankReport> reports = reports_of(world);
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const auto& [memory, host_memory, host, cgroup, kernels, slices, cores] = reports[rank];
    job->are_alike &= kernels == reports[0].kernels;
    for (int local = 0; local < slices; ++local) {
      job->slices.push_back({rank, local});
      job->portions.push_back(cores.at(local) / std::reduce(cores.begin(), cores.end(), 0.0));
    }
  }
  return job;
}

}  // namespace

std::shared_ptr<Job> Job::current() {
  if (dist::World* world = dist::led_world(); world != nullptr && world->job())
    return std::static_pointer_cast<Job>(world->job());
  static const auto* const alone = new std::shared_ptr(make_job(nullptr));  // Outlives the host.
  return *alone;
}

Shape Job::memory_of_ranks() const {
  const std::vector<RankReport> reports = reports_of(world);
  Shape memory;
  for (const RankReport& own : reports) {
    const int64_t on_host = std::ranges::count(reports, own.host, &RankReport::host);
    const int64_t in_cgroup = std::ranges::count_if(reports, [&](const RankReport& other) {
      // A limit of the process's own, from ulimit, shows as another amount.
      return other.cgroup == own.cgroup && std::abs(other.memory - own.memory) <= own.memory / 64;
    });
    memory.push_back(std::max<int64_t>(
        std::min(own.memory / std::max<int64_t>(in_cgroup, 1), own.host_memory / on_host), 1));
  }
  return memory;
}

Spread* Job::spread_at(const std::byte* address) const {
  auto found = spreads.upper_bound(address);
  if (found == spreads.begin()) return nullptr;
  --found;
  return address - found->first < found->second->whole().nbytes() ? found->second : nullptr;
}

std::shared_ptr<Job> lead() {
  dist::World& world = dist::world();
  if (world.rank() != 0) fail("lead: only rank 0 leads; this is rank {}", world.rank());
  if (!world.job()) {
    world.start_being_led();
    world.job() = make_job(world.size() > 1 ? &world : nullptr);
  }
  return Job::current();
}

}  // namespace moemesh::lead
