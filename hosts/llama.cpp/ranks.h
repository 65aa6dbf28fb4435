// Experts on the other ranks of an MPI job, which this process leads.
#pragma once

#include <list>
#include <span>
#include <vector>

#include "weights.h"

namespace moemesh::llama {

/// Whether the launcher has ranks for this process. It is false once another process has them.
bool has_ranks();

/// llama.cpp's test of where a stack can go is all that tells how many experts a token has.
void note_experts_per_token(int64_t count);

/// Takes the experts out of `tensors`, reserves them on the ranks, and adds them to `packed`.
/// Returns them in that order.
std::vector<ggml_tensor*> spread_experts(std::vector<ggml_tensor*>& tensors,
                                         std::list<Packed>& packed);

/// Tells the user if llama.cpp's threads outnumber the cores that the ranks leave to this one.
void check_threads(int threads);

}  // namespace moemesh::llama
