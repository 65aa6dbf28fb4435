// Steps that follow each other become one program.
#pragma once

#include "steps.h"

namespace moemesh::llama {

struct Run {
  std::span<const Step> steps;
  /// The nodes that only this run reads. They live in the program's own memory, where nothing ties
  /// them to the order in which ggml would reuse its own.
  std::vector<const Tensor*> temporaries = {};
  /// Its calls are made one by one.
  bool is_eager = false;
};

/// The nodes that ggml computes, by their places.
std::vector<int> places_left(std::span<Tensor* const> nodes, std::span<const Step> steps);

/// A run ends where only the residual stream goes on, so that a model's layers have equal runs.
/// For a few tokens it takes several layers. On slices it ends only at a node of ggml's.
std::vector<Run> cut_runs(const Nodes& nodes, std::span<const Step> steps);

/// Whether something between a step's nodes overwrites memory of ggml's that the step reads only
/// later.
bool loses_a_source(const Nodes& nodes, std::span<const Run> runs);

/// Those of its experts that may have to come from the disk.
std::vector<const Tensor*> stacks_in_place(const Step& step);

}  // namespace moemesh::llama
