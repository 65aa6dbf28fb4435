// What we add to one of ggml's CPU back ends. llama.cpp makes one for each context.
#pragma once

#include <map>

#include "graph_plan.h"
#include "report.h"

namespace moemesh::llama {

/// A whole graph that the scheduler has just placed.
struct Scheduled {
  std::span<Tensor* const> nodes;
  Uses uses;
  const Tensor* last_own_node = nullptr;
  int64_t compute_bytes = 0;
  bool is_beside_gpu = false;
};

class Backend {
 public:
  /// `original` is ggml's own way to compute on this back end.
  explicit Backend(ggml::Compute original) : original_(std::move(original)) {}
  ~Backend() { report_.finish(); }

  /// Returns ggml's status.
  int compute(ggml::Graph* graph) noexcept;

  void note_schedule(Scheduled scheduled);
  /// A callback may read any node.
  void note_callback(bool has_callback);
  /// ggml's tests ask for its plain loops, to compare others with.
  void note_reference_mode(bool is_on);

 private:
  void make_plan(std::span<Tensor* const> nodes);
  [[nodiscard]] bool is_scheduled(std::span<Tensor* const> nodes) const;
  [[nodiscard]] const Uses* uses_for(std::span<Tensor* const> nodes) const;
  /// With all of llama.cpp's threads.
  void in_turn(std::function<void()> work);
  void settle_weights(std::span<const Step> steps);
  void hold_arrays(std::span<Tensor* const> nodes, std::span<const Step> steps) const;
  /// Returns false if a step with gaps has turned out to be impossible.
  bool install_plan(const Nodes& nodes);

  ggml::Compute original_;
  Workshop workshop_;
  Scheduled scheduled_;
  std::map<std::pair<const void*, size_t>, GraphPlan> plans_;  // by the array of nodes
  Report report_;
  bool has_callback_ = false;
  bool is_reference_ = false;
  bool has_had_turn_ = false;
  bool has_given_up_ = false;
  bool has_computed_ = false;
};

/// Tells the weight store what ggml will do with weights in computing this node.
void note_accesses(const Tensor& node);

}  // namespace moemesh::llama
