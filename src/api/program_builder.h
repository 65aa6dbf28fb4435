#pragma once

#include <span>
#include <vector>

#include "api/recorder.h"
#include "moemesh/program.h"

namespace moemesh::api {

/// A Program on its way, for a front end that records call by call.
class ProgramBuilder {
 public:
  Tensor argument(const Tensor& example);
  [[nodiscard]] Recorder& recorder() { return recorder_; }
  Program finish(std::span<const Tensor> results);

 private:
  Recorder recorder_;
  std::vector<Tensor> examples_;
};

}  // namespace moemesh::api
