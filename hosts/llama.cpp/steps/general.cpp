// Arithmetic, norms and copies.
#include <algorithm>

#include "../caches.h"
#include "matchers.h"

namespace moemesh::llama {
namespace {

bool is_float(const Tensor* tensor) { return tensor->type == ggml::kFloat32; }

/// ggml also repeats a dim that is longer than 1.
bool broadcasts_to(const Tensor& source, const Tensor& node) {
  return std::ranges::equal(source.ne, node.ne,
                            [](int64_t own, int64_t size) { return own == 1 || own == size; });
}

bool is_list_of_rows(const Tensor& table, const Tensor& indices) {
  return table.ne[2] * table.ne[3] == 1 && indices.count() == indices.ne[0];
}

/// `weight` is a tensor, or else `factor` for every value.
Step step_of_norm(const Tensor& norm, const Tensor* weight, float factor, const Tensor& result) {
  const auto translate = [&norm, weight, factor, &result](Calls& calls) {
    moemesh_rms_norm_options options = moemesh_rms_norm_options_default();
    options.epsilon = norm.real(0);
    options.weight = weight != nullptr
                         ? calls.array(*weight, {0})
                         : calls.constant(std::vector(norm.ne[0], factor), {norm.ne[0]});
    const Calls::Array x = calls.array(*norm.src[0]);
    calls.call(MOEMESH_OP(rms_norm), options, calls.array(result), x);
  };
  return {{&result}, translate, Step::Role::Norm};
}

bool is_norm(const Tensor* node) {
  return is(node, Op::RmsNorm) && is_float(node) && std::isfinite(node->real(0)) &&
         node->real(0) >= 0;
}

void translate_arithmetic(const Tensor& node, Calls& calls) {
  const Op op = op_of(node);
  const Calls::Array x = calls.array(*node.src[0]);
  const Calls::Array y =
      node.src[1] != nullptr ? calls.array(*node.src[1]) : calls.scalar(node.real(0));
  const Calls::Array out = calls.array(node);
  if (op == Op::Add) calls.call(MOEMESH_PLAIN_OP(add), out, x, y);
  if (op == Op::Mul || op == Op::Scale) calls.call(MOEMESH_PLAIN_OP(multiply), out, x, y);
  if (op == Op::Div) calls.call(MOEMESH_PLAIN_OP(divide), out, x, y);
  if (op == Op::Clamp) calls.call(MOEMESH_PLAIN_OP(maximum), out, x, y);
  if (op == Op::Swiglu) calls.call(MOEMESH_PLAIN_OP(swiglu), out, x, y);
}

void translate_function(const Tensor& node, Calls& calls) {
  const Op op = op_of(node);
  const Calls::Array x = calls.array(*node.src[op == Op::Hadamard ? 1 : 0]);
  const Calls::Array out = calls.array(node);
  if (op == Op::Silu) calls.call(MOEMESH_PLAIN_OP(silu), out, x);
  if (op == Op::Sigmoid) calls.call(MOEMESH_PLAIN_OP(sigmoid), out, x);
  if (op == Op::Softplus) calls.call(MOEMESH_PLAIN_OP(softplus), out, x);
  if (op == Op::Softmax) calls.call(MOEMESH_PLAIN_OP(softmax), out, x);
  if (op == Op::Hadamard) calls.call(MOEMESH_PLAIN_OP(hadamard), out, x);
  if (op != Op::SumRows) return;
  moemesh_matmul_options options = moemesh_matmul_options_default();
  options.transpose_y = 1;
  calls.call(MOEMESH_OP(matmul), options, out, x, calls.row_of_ones(node.src[0]->ne[0]));
}

/// The tensor in the shape of `other`, for which it must be contiguous unless it has that shape.
Calls::Array shaped_like(const Tensor& tensor, const Tensor& other, Calls& calls) {
  if (tensor.ne == other.ne) return calls.array(tensor);
  return calls.array(tensor,
                     array_at(tensor, 0, {other.ne[3], other.ne[2], other.ne[1], other.ne[0]}));
}

}  // namespace

moemesh_array array_at(const Tensor& tensor, size_t offset, std::initializer_list<int64_t> shape) {
  moemesh_array array = array_of(tensor, {});
  array.data = static_cast<char*>(array.data) + offset;
  for (const int64_t size : shape) array.shape[array.ndim++] = size;
  return array;
}

std::optional<Step> match_arithmetic(const Tensor& node) {
  if (node.src[1] != nullptr && !broadcasts_to(*node.src[1], node)) return std::nullopt;
  if (is(&node, Op::Clamp) && node.real(1) != INFINITY) return std::nullopt;
  return Step{{&node}, std::bind_front(translate_arithmetic, std::cref(node))};
}

std::optional<Step> match_function(const Tensor& node) {
  // These are for a router's rows. ggml's own loops are faster on long ones.
  constexpr int64_t kMostScores = 1024;
  const Tensor& x = *node.src[is(&node, Op::Hadamard) ? 1 : 0];
  if (!is_float(&node) || !is_float(&x)) return std::nullopt;
  if (is(&node, Op::RmsNorm)) {
    return is_norm(&node) ? std::optional(step_of_norm(node, nullptr, 1, node)) : std::nullopt;
  }
  if (is(&node, Op::Softmax) && node.real(0) != 1) return std::nullopt;
  if ((is(&node, Op::Softmax) || is(&node, Op::SumRows)) && x.ne[0] > kMostScores)
    return std::nullopt;
  if (is(&node, Op::Hadamard) &&
      (x.ne != node.ne || !std::has_single_bit(static_cast<uint64_t>(x.ne[0])))) {
    return std::nullopt;
  }
  return Step{{&node}, std::bind_front(translate_function, std::cref(node))};
}

std::optional<Step> match_copy(const Tensor& node) {
  const Tensor& source = *node.src[0];
  if (!is_float(&node) || !is_float(&source)) return std::nullopt;
  if (is(&node, Op::Fill)) {
    if (!ggml::is_contiguous(&node)) return std::nullopt;
    return Step{
        {&node}, [&node](Calls& calls) {
          const Calls::Array value = calls.constant(std::array{node.real(0)}, {node.count(), 1});
          calls.call(MOEMESH_PLAIN_OP(copy),
                     calls.array(node, array_at(node, 0, {node.count(), 1})), value);
        }};
  }
  const bool reshapes_result = ggml::is_contiguous(&node);
  if (!reshapes_result && source.ne != node.ne && !ggml::is_contiguous(&source))
    return std::nullopt;
  return Step{{&node}, [&node, &source, &shape = reshapes_result ? source : node](Calls& calls) {
                const Calls::Array x = shaped_like(source, shape, calls);
                calls.call(MOEMESH_PLAIN_OP(copy), shaped_like(node, shape, calls), x);
              }};
}

std::optional<Step> match_concat(const Tensor& node) {
  if (!is_float(&node)) return std::nullopt;
  return Step{{&node}, [&node](Calls& calls) {
                const int dim = node.params[0];
                moemesh_array part = array_of(node, {3, 2, 1, 0});
                for (const Tensor* source : {node.src[0], node.src[1]}) {
                  part.shape[3 - dim] = source->ne.at(dim);
                  if (source->count() == 0) continue;
                  const Calls::Array x = calls.array(*source);
                  calls.call(MOEMESH_PLAIN_OP(copy), calls.array(node, part), x);
                  part.data = static_cast<char*>(part.data) + source->ne.at(dim) * node.nb.at(dim);
                }
              }};
}

std::optional<Step> match_get_rows(const Tensor& node) {
  if (!is_list_of_rows(*node.src[0], *node.src[1])) return std::nullopt;
  return Step{{&node}, [&node](Calls& calls) {
                const Calls::Array table = calls.array(*node.src[0], {1, 0});
                const Calls::Array indices = calls.array(*node.src[1], {0});
                calls.call(MOEMESH_PLAIN_OP(take_rows), calls.array(node, {1, 0}), table, indices);
              }};
}

std::optional<Step> match_set_rows(const Tensor& node) {
  // Without flash attention, values are stored one by one.
  constexpr int64_t kLeastRow = 32;
  if (!can_set_rows(node.type) || !is_float(node.src[0]) || node.ne[0] < kLeastRow ||
      !is_list_of_rows(node, *node.src[1])) {
    return std::nullopt;
  }
  return Step{{&node}, [&node](Calls& calls) {
                const Calls::Array table = calls.array(node, {1, 0});
                const Calls::Array indices = calls.array(*node.src[1], {0});
                calls.call(MOEMESH_PLAIN_OP(set_rows), table, table, indices,
                           calls.array(*node.src[0], {1, 0}));
              }};
}

std::optional<Step> fuse_norm(const Tensor& node, const Uses& /*uses*/) {
  const bool has_weight = is(&node, Op::Mul) && is_floats(node.src[1], node.ne[0], 1, 1);
  if ((!has_weight && !is(&node, Op::Scale)) || !is_norm(node.src[0]) ||
      node.src[0] == node.src[1]) {
    return std::nullopt;
  }
  Step step = step_of_norm(*node.src[0], node.src[1], node.real(0), node);
  step.skipped = {node.src[0]};
  return step;
}

std::optional<Step> fuse_gate(const Tensor& node, const Uses& /*uses*/) {
  if (!is(&node, Op::Mul) || !is(node.src[1], Op::Silu) || node.src[1]->ne != node.ne ||
      &node.src[0]->root() == node.src[1]) {
    return std::nullopt;
  }
  const auto translate = [&node](Calls& calls) {
    const Calls::Array gate = calls.array(*node.src[1]->src[0]);
    const Calls::Array up = calls.array(*node.src[0]);
    calls.call(MOEMESH_PLAIN_OP(swiglu), calls.array(node), gate, up);
  };
  return Step{.results = {&node}, .translate = translate, .skipped = {node.src[1]}};
}

}  // namespace moemesh::llama
