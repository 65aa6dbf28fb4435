// Experts on the other ranks of an MPI job, which this process leads.
#pragma once

#include "library.h"

namespace moemesh::llama {

/// Whether the launcher has ranks for this process. It is false once another process has them.
bool has_ranks();

/// The type of buffer that spreads what is put into it. Null without ranks.
ggml::BufferType* ranks_type();

/// llama.cpp asks for each weight whether that type could hold it, with a node that would read it.
/// Those questions are all that tells of the model before it is loaded.
bool belongs_on_ranks(const Tensor& node, const Tensor& weights);

/// Tells the user if llama.cpp's threads outnumber the cores that the ranks leave to this one.
void check_threads(int threads);

/// The other ranks wait for rank 0 to join them, even if it only printed its help.
void dismiss_ranks();

}  // namespace moemesh::llama
