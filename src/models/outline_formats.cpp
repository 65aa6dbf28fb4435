#include "models/outline_formats.h"

#include "core/formats.h"

namespace moemesh::io {
namespace {

DType format_for(DType asked, MatrixKind kind, int64_t columns) {
  const Format& format = format_of(asked);
  if (kind == MatrixKind::Router) return DType::Float32;
  if (asked == DType::MXFP4 && kind != MatrixKind::Expert) asked = DType::Q8_0;
  const bool is_coarse = format.gguf_id >= 0 && 8 * format.block_bytes < 6.5 * format.block_values;
  if (kind == MatrixKind::Head && is_coarse && asked != DType::Q8_0) asked = DType::Q6_K;
  if (columns % format_of(asked).block_values == 0) return asked;
  if (columns % 32 != 0) return DType::Float16;
  if (asked == DType::Q4_K) return DType::Q5_0;
  if (asked == DType::Q5_K) return DType::Q5_1;
  return asked == DType::Q6_K ? DType::Q8_0 : DType::IQ4_NL;
}

}  // namespace

Tensor outline_in(DType format, MatrixKind kind, const Dims& shape) {
  const Storage storage = usual_storage(format_for(format, kind, shape.back()));
  Tensor codes = Tensor::view(nullptr, shape, storage.dtype);
  if (!storage.scale_dtype) return codes;
  Tensor::Sides sides;
  for (const Side side : kSides) {
    if (const auto dtype = storage.side_dtype(side)) {
      sides.at(static_cast<size_t>(side)) =
          Tensor::view(nullptr, storage.side_shape(side, shape), *dtype);
    }
  }
  return codes.with_sides(std::move(sides), storage.scale_block);
}

void add_weights(ModelOutline::Weights& weights, const Tensor& outline) {
  weights.values += outline.numel();
  weights.bytes += outline.nbytes();
}

}  // namespace moemesh::io
