// The formats that a model's matrices would have, and outlines of them.
#pragma once

#include "moemesh/model_outline.h"

namespace moemesh::io {

inline constexpr int64_t kMostLayers = 4096;

enum class MatrixKind : uint8_t { Gate, Down, Value, Output, Router, Embedding, Head, Other };

/// Where a matrix stands in its model.
struct MatrixPlace {
  MatrixKind kind = MatrixKind::Other;
  int64_t layer = 0;
  int64_t layers = 1;
};

/// What llama-quantize makes of a name such as Q4_K_M, or one format for nearly all matrices.
class Quantisation {
 public:
  explicit Quantisation(std::string_view name);

  /// A matrix or a stack of experts, without data.
  [[nodiscard]] Tensor outline(const MatrixPlace& place, const Dims& shape) const;

  /// Empty unless the name is a publisher's own mix, for which a similar one stands.
  [[nodiscard]] const std::string& warning() const { return warning_; }

  enum class Layers : uint8_t { All, FirstEighth, Half };
  struct Mix {
    std::string_view name;
    DType usual;
    std::optional<DType> down = {};
    Layers down_layers = Layers::All;
    std::optional<DType> value = {};
    std::optional<DType> output = {};
    std::optional<DType> embedding = {};
  };

 private:
  [[nodiscard]] DType wanted_for(const MatrixPlace& place, const Dims& shape) const;

  Mix mix_;
  std::string warning_;
};

Tensor outline_in(DType format, const Dims& shape);

void add_weights(ModelOutline::Weights& weights, const Tensor& outline);

}  // namespace moemesh::io
