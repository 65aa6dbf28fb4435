#pragma once

#include <array>
#include <string>

#include "io/model_files.h"

namespace moemesh::io {

/// The tensor that holds a weight's values or codes; null if the model has no such weight. `name`
/// is the one that the weight would have unquantised.
const TensorInfo* find_weight(const ModelFiles& model, const std::string& name);

/// The way back: "a.weight" for "a.weight_packed" or "a.qweight".
std::string unquantised_name(std::string codes_name);

/// The tensors that a quantised safetensors file spreads one weight over. Those that it lacks are
/// null.
struct WeightPieces {
  WeightPieces(const ModelFiles& model, const std::string& name);

  [[nodiscard]] auto all() const {
    return std::array{codes, scales, zero_points, groups, true_shape, multiplier, divisor};
  }

  const TensorInfo* codes;
  const TensorInfo* scales;
  const TensorInfo* zero_points;
  const TensorInfo* groups;
  const TensorInfo* true_shape;
  /// NVFP4's second scale, in ModelOpt's spelling and in compressed-tensors'.
  const TensorInfo* multiplier;
  const TensorInfo* divisor;
  /// A factor for each input, which no format here has.
  const TensorInfo* smoothing;
};

}  // namespace moemesh::io
