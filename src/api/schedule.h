#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "api/run_memory.h"
#include "dist/link.h"
#include "workers/region.h"

namespace moemesh::api {

class Session;

/// A program, planned for a number of threads and for the ways in which its given buffers overlap.
/// It is a row of parallel regions. Between them lie the nodes that the calling thread runs whole:
/// what runs on a device, and what talks to other ranks. One thread at a time may run it.
class Schedule {
 public:
  /// `aliases` go by the places in Program::given. `link` is for a program with exchanges.
  Schedule(const std::shared_ptr<const program::Program>& program,
           std::span<const program::Alias> aliases, int threads, dist::Link* link = nullptr);

  /// `leaves` are the given buffers, and `placed` the DistTensors that have some of them.
  void run(Session& session, workers::Crew& crew, std::span<const Tensor* const> leaves,
           std::span<const Tensor* const> placed, std::span<Tensor> results);

  [[nodiscard]] const program::Program& program() const { return *program_; }
  [[nodiscard]] std::span<const int64_t> arena_bytes() const { return memory_.arena().bytes; }
  /// About how much memory it holds, in stages and nodes.
  [[nodiscard]] int64_t weight() const { return weight_; }

 private:
  struct Step {
    std::vector<int> allocated;
    workers::Region region;
    std::vector<int> whole_nodes;
    std::vector<int> released;
  };

  std::vector<workers::Stage> plan_node(int number, const program::Sharing& sharing, int threads,
                                        int64_t& bytes);
  void plan_lifetimes(const std::vector<int>& step_of_node);

  std::shared_ptr<const program::Program> program_;
  dist::Link* link_;
  RunMemory memory_;
  std::vector<std::shared_ptr<void>> kept_;  // by the kernels' plans
  std::deque<Step> steps_;
  int64_t weight_ = 0;
};

}  // namespace moemesh::api
