// The two lines that tell the user what we took over. They count what a context's first graph ran.
#pragma once

#include <unordered_set>

#include "fusion.h"

namespace moemesh::llama {

/// The model has weights of this type, which the library lacks.
void note_missing_format(ggml_type type);

/// If --trace names a file, records the library's calls and writes them there at exit.
void start_trace();

class Report {
 public:
  void count_layer(const ExpertLayer& layer);
  void count_product(const ggml_tensor& node);
  void note_callback() { has_callback_ = true; }

  /// Only the first call prints, and not if the process has just printed the same.
  void print();

 private:
  void count_weights(const ggml_tensor* weights);

  bool is_printed_ = false;
  bool has_callback_ = false;
  int fused_layers_ = 0;
  int partly_fused_layers_ = 0;
  int expert_products_ = 0;
  int dense_products_ = 0;
  size_t packed_bytes_ = 0;
  size_t extra_bytes_ = 0;
  size_t in_place_bytes_ = 0;
  size_t spread_bytes_ = 0;
  std::unordered_set<const ggml_tensor*> counted_;
};

}  // namespace moemesh::llama
