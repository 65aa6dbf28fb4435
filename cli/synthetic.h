// Random layers and inputs, scaled so that every intermediate value is of order 1.
#pragma once

#include <moemesh/layer.h>

#include <cstdint>
#include <string>

namespace moemesh::cli {

struct LayerShape {
  int64_t tokens;
  int64_t hidden;
  int64_t width;
  int64_t experts;
  int64_t top_k;
};

inline bool is_float_format(DType format) {
  return format == DType::Float32 || format == DType::Float16 || format == DType::BFloat16;
}

/// Takes a shape's name, or "T,H,I,E,K".
LayerShape parse_shape(const std::string& text);

LayerSpec random_layer(const LayerShape& shape, DType format, uint64_t seed);

/// Standard normal float32 [tokens, hidden].
Tensor random_input(int64_t tokens, int64_t hidden, uint64_t seed);

}  // namespace moemesh::cli
