#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/recording.h"
#include "dist/state.h"
#include "spmd/reshard_plan.h"

namespace moemesh::dist {

/// The part of the recorder that calls on a mesh need. No ranks meet while it records.
class Recorder : public Recording {
 public:
  /// A placeholder for a constant. Any other tensor comes back as it is.
  virtual Tensor import(const Tensor& tensor) = 0;
  /// These record run_reshard, settle_rounding and from_local, and give this rank's pieces.
  virtual Tensor reshard(std::string_view op, std::string_view argument, const Tensor& tensor,
                         const std::vector<spmd::ReshardStep>& steps) = 0;
  virtual void settle(std::string_view op, const ProcessMesh& mesh, std::span<Tensor> arrays) = 0;
  virtual Tensor join(const Tensor& whole) = 0;
  /// A count that grows with each node that may write to the piece.
  virtual uint64_t writes_to(const Tensor& piece) = 0;

 protected:
  ~Recorder() = default;
};

/// This thread's, or null.
inline Recorder* recorder() { return static_cast<Recorder*>(Recording::current()); }

}  // namespace moemesh::dist
