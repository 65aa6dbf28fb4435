#pragma once

#include <span>
#include <vector>

#include "api/run_memory.h"

namespace moemesh::api {

class Session;

/// The calling thread's part of one run, between the parallel regions.
class WholeNodes {
 public:
  /// `placed` are the DistTensors that the run was given.
  WholeNodes(Session& session, const program::Program& program, RunMemory& memory,
             std::span<const Tensor* const> placed);

  void run(const program::Node& node);
  /// Makes the results, and leaves the sums that the run has made with the Partial arguments.
  void finish(std::span<Tensor> results);

 private:
  using Tensors = std::vector<Tensor>;

  void run(const program::Node& node, const program::Compute& work);
  void run(const program::Node& node, const program::Copy& work);
  void run(const program::Node& node, const program::Settle& work);
  void run(const program::Node& node, const program::Choose& work);
  void run(const program::Node& node, const program::Join& work);
  void run(const program::Node& node, const program::Reshard& work);
  [[nodiscard]] Tensors tensors_of(const std::vector<program::Value>& values) const;
  [[nodiscard]] uint64_t fingerprint_of(int mesh, uint64_t of_ops) const;
  [[nodiscard]] Tensor whole_of(const program::Placed& placed, Tensor piece) const;
  [[nodiscard]] Tensor tensor_of(const program::Result& result) const;

  Session& session_;
  const program::Program& program_;
  RunMemory& memory_;
  std::vector<const Tensor*> placed_;
  /// For each mesh, the fingerprint of the data that has entered it. Ranks compare it as they meet.
  std::vector<uint64_t> lineages_;
};

}  // namespace moemesh::api
