#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "moemesh/export.h"
#include "moemesh/placement.h"
#include "moemesh/tensor.h"

// What the sharding rules would do, worked out without ranks or data.
namespace moemesh {

struct SpmdInput {
  std::string name{};            ///< Empty: the op's next tensor argument.
  std::optional<Shape> shape{};  ///< None: an optional argument that is left out.
  std::optional<DType> dtype{};  ///< None: int32 for ids, else float32.
  Placements placements{};       ///< None: replicated.
};

using SpmdAttribute = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>;

/// One collective, or one local step such as a slice.
struct SpmdStep {
  std::string name;
  int64_t bytes_sent = 0;  ///< By one rank, on average.
};

struct SpmdTensor {
  std::string name;
  Shape shape;
  DType dtype = DType::Float32;
  Placements given;               ///< Of an input: how it comes.
  Placements placements;          ///< How the kernel takes or makes it.
  std::vector<SpmdStep> reshard;  ///< From one to the other.
  int64_t local_bytes = 0;        ///< The largest piece, separate scales aside.
};

struct SpmdResult {
  std::vector<std::optional<SpmdTensor>> inputs;  ///< In the order given; none for one left out.
  std::vector<SpmdTensor> outputs;  ///< Without the optional ones that the call lacks.
  std::vector<int> exchange_dims;   ///< The mesh dims along which tokens travel to their experts.
  bool has_rule = true;             ///< If not, every rank gets all the inputs.
};

/// `tie_break` is "first" for PaddlePaddle's answer or its error, or "cost" for what ops do.
MOEMESH_API SpmdResult infer_spmd(const std::string& op, const Shape& mesh_shape,
                                  const std::vector<SpmdInput>& inputs,
                                  const std::map<std::string, SpmdAttribute>& attrs = {},
                                  const std::string& tie_break = "first");

}  // namespace moemesh
