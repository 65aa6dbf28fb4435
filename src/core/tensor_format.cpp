#include "core/tensor_format.h"

#include "core/check.h"
#include "core/memory.h"

namespace moemesh {

Tensor empty_like(const Tensor& model, const Shape& shape, std::optional<Layout> layout) {
  const auto view_of = [&](const std::shared_ptr<std::byte>& memory) {
    return Tensor::view(memory.get(), shape, model.dtype(), {}, memory, {},
                        layout.value_or(model.layout()));
  };
  Tensor tensor = view_of(allocate_host(view_of(nullptr).nbytes()));
  const Tensor& scales = leading_scales(model);
  if (!scales.defined()) return tensor;
  const ScaleBlock block = model.scale_block();
  Shape scales_shape = shape;
  scales_shape.end()[-2] = ceil_div(shape.end()[-2], block.rows);
  scales_shape.back() = ceil_div(shape.back(), block.cols);
  return tensor.with_scales(Tensor::empty(scales_shape, scales.dtype()), block);
}

}  // namespace moemesh
