// One of the CPU's graphs, translated: runs of our steps as programs, among the nodes left to ggml.
#pragma once

#include <map>
#include <memory>

#include "read_ahead.h"
#include "runs.h"
#include "team.h"

namespace moemesh::llama {

/// A back end's programs. Addresses and weights are their arguments, so a model's layers share
/// them, and so do all graphs with the same number of tokens.
class Programs {
 public:
  /// `described` holds the run's calls.
  std::shared_ptr<moemesh_program> find_or_record(const Calls& described, const Run& run,
                                                  moemesh_context* context);

 private:
  std::map<std::vector<int64_t>, std::shared_ptr<moemesh_program>> by_key_;
  size_t key_words_ = 0;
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
  /// `runs` are those of `steps`, whose memory it takes over. Throws if the programs' memory cannot
  /// be had.
  GraphPlan(std::span<Tensor* const> nodes, std::vector<Step>&& steps, std::vector<Run> runs,
            Workshop& workshop);

  /// Whether these nodes, and what our steps read, are all as they were.
  [[nodiscard]] bool is_for(std::span<Tensor* const> nodes) const;
  [[nodiscard]] bool have_weights_moved() const;
  [[nodiscard]] std::span<const Step> steps() const { return steps_; }

  [[nodiscard]] const std::vector<moemesh_sharing>& sharing() const { return sharing_; }

  /// `graph` has those nodes. Returns ggml's status.
  int run(ggml::Graph* graph, const ggml::Compute& compute);

 private:
  void add_turn(const Run& run);
  void add_node(Tensor* node);

  Workshop& workshop_;
  int64_t weights_version_;
  std::vector<Step> steps_;
  std::vector<Run> runs_;
  std::deque<Calls> calls_;                                       // for their arguments
  std::vector<std::pair<const Tensor*, Tensor>> nodes_, leaves_;  // each with a copy
  std::vector<moemesh_sharing> sharing_;                          // for each program
  MixedGraph graph_;
};

}  // namespace moemesh::llama
