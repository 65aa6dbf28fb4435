// The other ranks of an MPI job, which this process leads, and the slices of all.
#pragma once

namespace moemesh::llama {

/// Whether the launcher has ranks for this process. It is false once another process has them.
bool has_ranks();
/// Whether the model is shared among ranks, or among this process's NUMA nodes.
bool has_slices();

/// Joins the ranks, if there are any. Throws if another process has been quicker.
void take_ranks();
/// From now on this process's children, such as those of llama-server's router, lead through it.
void offer_ranks_to_children();
/// The other ranks wait for rank 0 to join them, even if it only printed its help.
void dismiss_ranks();
/// For a fault after which no request could succeed. A supervisor can then restart the job.
[[noreturn]] void end_job();

/// Tells the user if llama.cpp's threads outnumber the cores that this process has.
void check_threads(int threads);

}  // namespace moemesh::llama
