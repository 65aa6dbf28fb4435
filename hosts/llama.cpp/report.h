// The lines that tell the user what we took over in a context's graph.
#pragma once

#include <map>
#include <set>
#include <string>

#include "steps.h"

namespace moemesh::llama {

class Report {
 public:
  void start_graph() { graph_ = {}; }
  /// One part of the graph: our steps, and the nodes that ggml computes.
  void count(std::span<const Step> steps, std::span<const moemesh_sharing> sharing,
             std::span<const Tensor* const> left, bool has_callback);
  /// Prints if we took more weights than in any graph before. A GPU may leave us only the small
  /// batches.
  void end_graph(bool is_beside_gpu);
  /// Prints if nothing has been printed.
  void finish();

 private:
  struct Counts {
    int parts = 0;
    int64_t steps = 0;
    std::map<Step::Role, int> roles;
    std::map<std::string_view, int> left;  // by op
    size_t packed_bytes = 0;
    size_t extra_bytes = 0;
    size_t in_place_bytes = 0;
    size_t spread_bytes = 0;
    int shared_runs = 0;
    moemesh_sharing sharing{};
    bool is_warm_up = false;  ///< Some versions then run all experts, and sum only a few.
    bool has_callback = false;
    bool lacks_room = false;
    bool is_read_by_gpu = false;
    std::set<const void*> weights;
    std::set<std::string> missing_formats;
  };

  void count_weights(const Tensor& weights);
  [[nodiscard]] std::string line_on_slices() const;
  void print();

  Counts graph_;
  int64_t most_weights_ = -1;
};

}  // namespace moemesh::llama
