// How a process finds the other ranks as it starts, and parts from them as it exits.
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <thread>

#include "core/check.h"
#include "core/context.h"
#include "dist/plugins.h"
#include "dist/relay.h"
#include "dist/world.h"
#include "moemesh/mesh.h"

namespace moemesh {
namespace dist {
namespace {

thread_local World* thread_world = nullptr;
std::atomic<double> chosen_timeout{0};
std::atomic<int> relay_connection{-1};

std::string environment_value(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// The number of ranks that the launcher announces: 1 if there is none, 0 if it does not say.
int announced_size() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* value = std::getenv(name)) return std::atoi(value);
  }
  const bool is_lone_task = environment_value("SLURM_STEP_NUM_TASKS") == "1";
  return std::getenv("PMIX_RANK") != nullptr && !is_lone_task ? 0 : 1;
}

bool is_alone() {
  return announced_size() == 1 || environment_value("MOEMESH_MPI_PLUGIN") == "none";
}

/// The process's world. It is never destroyed, since ops may run while the process exits.
struct Job {
  explicit Job(bool parent_was_joining) {
    if (is_alone()) {
      world = std::make_unique<World>();
      return;
    }
    if (parent_was_joining) {
      failure = "this process was forked while its parent joined them";
      return;
    }
    try {
      auto opened = relay_connection >= 0 ? open_relayed(relay_connection)
                                          : open_communicator(announced_size());
      communicator = opened.get();
      world = std::make_unique<World>(std::move(opened));
      // A host program that owns MPI may keep ranks to itself, so there each mesh connects its own.
      if (communicator->needs_closing()) connect_all();
    } catch (const std::exception& error) {
      failure = error.what();
      return;
    }
#ifdef __GLIBC__
    on_exit([](int status, void* job) { static_cast<Job*>(job)->finish(status); }, this);
#else
    static Job* const job = this;
    std::atexit([] { job->finish(0); });
#endif
  }

  void connect_all() const {
    std::vector<int> ranks(world->size());
    std::iota(ranks.begin(), ranks.end(), 0);
    // A signal handler that asked for the world would wait for itself. MPI_Init has just met all.
    const InterruptScope deaf({});
    world->connect("MPI", ranks);
  }

  /// MPI_Finalize waits for every rank, without a limit. After trouble, a rank that does not hear
  /// from all the others soon exits without it, and the launcher then ends the job. So do ranks
  /// that are led, since none of those has work of its own to finish.
  void finish(int status) const {
    if (world->is_inherited() || !communicator->needs_closing()) return;
    double seconds = std::numeric_limits<double>::infinity();
    if (world->has_failed() || world->is_led()) seconds = 10;
    if (status != 0) seconds = 2;
    try {
      if (world->leave(seconds)) communicator->close();
    } catch (const std::exception&) {
      // The launcher reports a rank that exits without MPI_Finalize.
    }
  }

  std::unique_ptr<World> world;
  Communicator* communicator = nullptr;
  std::string failure;
};

std::atomic<const Job*> joined_job{nullptr};

/// Not a static local, whose guard a fork could leave locked.
const Job& job_of_process() {
  std::atomic<const Job*>& job = joined_job;
  static std::atomic<pid_t> joiner{0};
  if (job == nullptr) {
    if (const pid_t earlier = joiner.exchange(getpid()); earlier != getpid()) {
      job = new Job(earlier != 0);
    }
    while (job == nullptr) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return *job;
}

}  // namespace

World& world() {
  if (thread_world != nullptr) return *thread_world;
  const Job& job = job_of_process();
  if (!job.failure.empty()) {
    fail<CommunicationError>("cannot join the other ranks: {}", job.failure);
  }
  return *job.world;
}

World* led_world() {
  const Job* job = joined_job;
  World* joined = thread_world != nullptr ? thread_world
                  : job != nullptr        ? job->world.get()
                                          : nullptr;
  return joined != nullptr && joined->is_led() ? joined : nullptr;
}

void join_through(int connection) { relay_connection = connection; }

void set_thread_world(World* world) { thread_world = world; }

}  // namespace dist

std::optional<int> announced_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"}) {
    const char* value = std::getenv(name);
    if (value != nullptr && !dist::is_alone()) return std::atoi(value);
  }
  return std::nullopt;
}

int rank() { return dist::world().rank(); }
int world_size() { return dist::world().size(); }

void set_timeout(double seconds) {
  if (std::isnan(seconds) || seconds <= 0) {
    fail("set_timeout: seconds must be above 0; got {}", seconds);
  }
  dist::chosen_timeout = seconds;
}

double timeout() {
  if (const double chosen = dist::chosen_timeout; chosen > 0) return chosen;
  const std::string text = dist::environment_value("MOEMESH_TIMEOUT");
  char* end = nullptr;
  const double seconds = text.empty() ? 300 : std::strtod(text.c_str(), &end);
  if ((end != nullptr && *end != '\0') || std::isnan(seconds) || seconds <= 0) {
    fail("MOEMESH_TIMEOUT must be a number of seconds above 0; got '{}'", text);
  }
  return dist::chosen_timeout = seconds;
}

}  // namespace moemesh
