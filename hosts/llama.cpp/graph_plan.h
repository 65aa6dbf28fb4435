// One of the CPU's graphs, translated: runs of our steps as programs, among the nodes left to ggml.
#pragma once

#include <map>
#include <memory>

#include "calls.h"
#include "read_ahead.h"
#include "steps.h"
#include "team.h"

namespace moemesh::llama {

/// A back end's programs. Addresses and weights are their arguments, so a model's layers share
/// them, and so do all graphs with the same number of tokens.
class Programs {
 public:
  /// `described` holds the calls of these steps. Throws if the program's memory cannot be had.
  std::shared_ptr<moemesh_program> find_or_record(const Calls& described,
                                                  std::span<const Step> steps,
                                                  moemesh_context* context);

 private:
  std::map<std::vector<int64_t>, std::shared_ptr<moemesh_program>> by_key_;
};

/// What a back end's plans share.
struct Workshop {
  Team team;
  Programs programs;
  ReadAhead read_ahead;
};

/// Making and running one needs the use of the weight store.
class GraphPlan {
 public:
  GraphPlan(std::span<Tensor* const> nodes, std::vector<Step> steps, Workshop& workshop);

  /// Whether these nodes, and what our steps read, are all as they were.
  [[nodiscard]] bool is_for(std::span<Tensor* const> nodes) const;
  [[nodiscard]] bool have_weights_moved() const;

  /// `graph` has those nodes. Returns ggml's status.
  int run(ggml::Graph* graph, const ggml::Compute& compute);

 private:
  struct Run {
    std::span<const Step> steps;
    Calls calls = Calls::described();
    std::shared_ptr<moemesh_program> program = {};  // Without one, the calls are made one by one.
    std::vector<const Tensor*> stacks_in_place = {};
  };

  [[nodiscard]] size_t length_of_run(std::span<Tensor* const> nodes, size_t first_step) const;
  void add_run(std::span<const Step> steps);
  void execute(const Run& run);

  Workshop& workshop_;
  int64_t weights_version_;
  std::vector<Step> steps_;
  std::vector<std::pair<const Tensor*, Tensor>> nodes_, sources_;  // each with a copy
  std::deque<Run> runs_;
  MixedGraph graph_;
};

}  // namespace moemesh::llama
