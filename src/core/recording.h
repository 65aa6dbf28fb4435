#pragma once

#include "moemesh/tensor.h"

namespace moemesh {

/// While a thread records a program, its calls become nodes instead of running. This is the part of
/// the recorder that tensors need.
class Recording {
 public:
  /// This thread's, or null.
  static Recording*& current() {
    thread_local Recording* recording = nullptr;
    return recording;
  }

  /// A row-major copy of a placeholder.
  virtual Tensor copy(const Tensor& source, DType dtype, Device device) = 0;

 protected:
  ~Recording() = default;
};

}  // namespace moemesh
