// Finds the nodes that llama.cpp's build_moe_ffn emits, and that one call of the library can
// replace.
#pragma once

#include <ggml.h>

#include <cmath>
#include <vector>

#include "library.h"

namespace moemesh::llama {

/// weights @ x * scale + bias, for the chosen experts.
struct Projection {
  ggml_tensor* weights = nullptr;
  ggml_tensor* scale = nullptr;
  ggml_tensor* bias = nullptr;
  /// Gate and up may be halves of the same tensors.
  int64_t first_row = 0;
  int64_t rows = 0;
};

struct ExpertLayer {
  /// The nodes that it replaces. The last one is the result.
  int first_node = 0;
  int last_node = 0;

  ggml_tensor* x = nullptr;
  ggml_tensor* ids = nullptr;
  /// Null if the result is each expert's output, and ggml weights and sums them.
  ggml_tensor* routing_weights = nullptr;
  bool weights_input = false;

  /// `gate` has no weights if the activation has no gate.
  Projection gate, up, down;
  int64_t activation = MOEMESH_ACTIVATION_SILU;
  double alpha = 1;
  double clamp = INFINITY;
  double up_offset = 0;
};

/// In the graph's order. Nothing else in the whole graph reads a node that one of them skips.
std::vector<ExpertLayer> find_expert_layers(const ggml_cgraph& graph);

}  // namespace moemesh::llama
