#pragma once

#include <functional>
#include <vector>

#include "host/device.h"
#include "moemesh/tensor.h"

namespace moemesh::ascend {

using OpenDevice = std::shared_ptr<moe_ascend::Device> (*)(int index);

/// Gives a back end its memory and its kernels. A card and the emulator differ only in `open`.
void register_backend(Backend backend, OpenDevice open);

/// The work of one call, on this thread's stream.
class Queue {
 public:
  Queue(Device device, moe_ascend::Device& operators) : device_(device), operators_(operators) {}

  [[nodiscard]] moe_ascend::Device& operators() const { return operators_; }
  void launch(const moe_ascend::Call& call) const;

  /// These hold a tensor until the call ends, since freeing does not wait for the stream.
  Tensor keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }
  Tensor scratch(const Dims& shape, DType dtype) {
    return keep(Tensor::empty(shape, dtype, device_));
  }

 private:
  Device device_;
  moe_ascend::Device& operators_;
  std::vector<Tensor> kept_;
};

/// Runs `work`, and waits for what it has queued unless the thread's scope says not to. The
/// operator project's exceptions leave as the library's.
void run_on(Device device, const std::function<void(Queue&)>& work);

}  // namespace moemesh::ascend
