// A call of each operator. arguments() is what its aclnn function takes: the inputs, the attributes
// as int64_t, bool, double or a list, and the outputs. See docs/ascend-operators.md.
#pragma once

#include <tuple>

#include "host/array.h"

namespace moe_ascend {

inline auto choice_attributes(const RoutingOptions& o) {
  return std::tuple(o.top_k, static_cast<int64_t>(o.score), o.renormalize, double{o.scale},
                    double{o.epsilon}, o.transpose_gate);
}

template <typename Tensor = Array>
struct RouteCall {
  static constexpr const char* kOperator = "MoemeshRoute";
  Tensor x, w_gate, logit_bias, select_bias;
  RoutingOptions options;
  Tensor expert_ids, weights;

  auto arguments() const {
    return std::tuple_cat(
        std::tuple(x, w_gate, logit_bias, select_bias), choice_attributes(options),
        std::tuple(options.groups, options.top_groups, static_cast<int64_t>(options.group_score),
                   expert_ids, weights));
  }
};

// The first three are the flat runs of memory that the strided arrays span.
template <typename Tensor = Array>
struct ProjectionArrays {
  Tensor matrices, scales, bias, scale;
  Shape strides = Shape(kStridesOfProjection);
  // For QuantFfnCall. The zero points lie as the scales do.
  Tensor zero_points{}, order{};
  int64_t bits = 0, group_size = 0;
};

template <typename Tensor = Array>
struct FfnCall {
  static constexpr const char* kOperator = "MoemeshFfn";
  Tensor x, expert_ids, input_weights;
  ProjectionArrays<Tensor> gate, up, down;
  int64_t experts, width;
  FfnOptions options;
  Tensor expert_out;

  auto inputs() const {
    return std::tuple(x, expert_ids, up.matrices, down.matrices, gate.matrices, input_weights,
                      gate.scales, gate.bias, gate.scale, up.scales, up.bias, up.scale, down.scales,
                      down.bias, down.scale);
  }

  auto attributes(int64_t out_dtype) const {
    Shape strides;
    for (const auto* projection : {&gate, &up, &down}) {
      strides.insert(strides.end(), projection->strides.begin(), projection->strides.end());
    }
    return std::tuple(experts, width, strides, static_cast<int64_t>(options.activation),
                      double{options.alpha}, double{options.clamp}, double{options.up_offset},
                      out_dtype);
  }

  auto arguments(int64_t out_dtype) const {
    return std::tuple_cat(inputs(), attributes(out_dtype), std::tuple(expert_out));
  }
  auto arguments() const { return arguments(dtype_code(expert_out)); }
};

template <typename Tensor = Array>
struct QuantFfnCall {
  static constexpr const char* kOperator = "MoemeshQuantFfn";
  FfnCall<Tensor> ffn;
  Cores cores;

  auto arguments(int64_t out_dtype) const {
    const ProjectionArrays<Tensor>&gate = ffn.gate, &up = ffn.up, &down = ffn.down;
    return std::tuple_cat(ffn.inputs(),
                          std::tuple(gate.zero_points, gate.order, up.zero_points, up.order,
                                     down.zero_points, down.order),
                          ffn.attributes(out_dtype),
                          std::tuple(Shape{gate.bits, up.bits, down.bits},
                                     Shape{gate.group_size, up.group_size, down.group_size},
                                     static_cast<int64_t>(cores), ffn.expert_out));
  }
  auto arguments() const { return arguments(dtype_code(ffn.expert_out)); }
};

template <typename Tensor = Array>
struct CombineCall {
  static constexpr const char* kOperator = "MoemeshCombine";
  Tensor terms, expert_ids, weights, addend, y;

  auto arguments(int64_t out_dtype) const {
    return std::tuple(terms, expert_ids, weights, addend, out_dtype, y);
  }
  auto arguments() const { return arguments(dtype_code(y)); }
};

struct MatmulCall {
  static constexpr const char* kOperator = "MoemeshMatmul";
  Array x, w;
  bool transpose_w;
  Array y;

  auto arguments() const { return std::tuple(x, w, transpose_w, y); }
};

// The operators for experts in one [E, 3I, H] array.

struct MoeRoutingTopKCall {
  static constexpr const char* kOperator = "MoeRoutingTopK";
  Array x, w_gate;
  RoutingOptions options;
  Array expert_ids, weights;

  auto arguments() const {
    return std::tuple_cat(std::tuple(x, w_gate), choice_attributes(options),
                          std::tuple(dtype_code(weights), expert_ids, weights));
  }
};

struct MoeExpertFfnCall {
  static constexpr const char* kOperator = "MoeExpertFfn";
  Array x, expert_ids, weights, expert_weights;
  bool weight_input;
  Array expert_out;

  auto arguments() const {
    return std::tuple(x, expert_ids, weights, expert_weights, weight_input, dtype_code(expert_out),
                      expert_out);
  }
};

struct MoeCombineCall {
  static constexpr const char* kOperator = "MoeCombine";
  Array expert_out, expert_ids, weights, y;

  auto arguments() const { return std::tuple(expert_out, expert_ids, weights, dtype_code(y), y); }
};

}  // namespace moe_ascend
