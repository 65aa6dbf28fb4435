#include "claims.h"

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include "buffers.h"
#include "ranks.h"
#include "report.h"

namespace moemesh::llama {
namespace {

template <class Predicate>
bool any_offloading_device(Predicate holds) {
  if (has_ranks()) return false;  // No GPU can fetch their experts.
  for (size_t index = 0; index < ggml_backend_dev_count(); ++index) {
    ggml_backend_dev_t other = ggml_backend_dev_get(index);
    if (other->iface.offload_op != nullptr && holds(other)) return true;
  }
  return false;
}

/// The scheduler's own test.
bool is_wanted_by_gpu(const ggml_tensor& node) {
  return any_offloading_device([&](ggml_backend_dev_t gpu) {
    return ggml_backend_dev_offload_op(gpu, &node) && ggml_backend_dev_supports_op(gpu, &node);
  });
}

/// A model's tensor that we can reach. While llama.cpp chooses a place for one, it has an empty
/// buffer of the type in question.
bool is_reachable_weight(const ggml_tensor& tensor) {
  ggml_backend_buffer_t buffer = tensor.buffer;
  return buffer != nullptr &&
         (is_own(buffer->buft) || (buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
                                   ggml_backend_buffer_is_host(buffer)));
}

/// Programs that use a back end without the scheduler ask before they allocate.
bool is_unplaced(const ggml_tensor& tensor) {
  return tensor.buffer == nullptr && (tensor.flags & GGML_TENSOR_FLAG_INPUT) == 0;
}

bool claims_product(const ggml_tensor& node) {
  const ggml_tensor& weight = *node.src[0];
  if (is_unplaced(weight)) return is_product(node);
  if (!is_reachable_weight(weight)) return false;
  if (node.op == GGML_OP_MUL_MAT_ID && weight.data == nullptr) note_experts_per_token(node.ne[1]);
  if (!format_of(weight.type)) note_missing_format(weight.type);
  return is_product(node) && !is_wanted_by_gpu(node);
}

/// Whether `node` holds a row for each of a token's experts, made from a product of ours.
bool follows_experts(const ggml_tensor& node) {
  switch (node.op) {
    case GGML_OP_MUL_MAT_ID:
      return claims_product(node);
    case GGML_OP_ADD_ID:
    case GGML_OP_CLAMP:
    case GGML_OP_DIV:
    case GGML_OP_GLU:
    case GGML_OP_LOG:
    case GGML_OP_MUL:
    case GGML_OP_POOL_1D:
    case GGML_OP_SCALE:
    case GGML_OP_SQR:
    case GGML_OP_UNARY:
    case GGML_OP_VIEW:
      return follows_experts(*node.src[0]);
    default:
      return false;
  }
}

bool is_one_slot(const ggml_tensor& node) {
  return node.op == GGML_OP_VIEW && follows_experts(node);
}

/// Repeats the experts' scales for each token, or a token for each of its experts.
bool spreads_over_slots(const ggml_tensor& node) {
  if (node.op != GGML_OP_REPEAT || node.type != GGML_TYPE_F32) return false;
  const ggml_tensor& source = *node.src[0];
  const bool is_scale = node.ne[0] == 1 && source.ne[2] == 1;
  const bool is_token = node.ne[0] == source.ne[0] && source.ne[1] == 1;
  return source.op == GGML_OP_RESHAPE && node.ne[3] == 1 && (is_scale || is_token);
}

/// These must share a split with the products to be fused. ggml runs those that are not.
bool may_fuse(const ggml_tensor& node) {
  switch (node.op) {
    case GGML_OP_ADD:
      return is_one_slot(*node.src[1]);
    case GGML_OP_CONT:
      return is_one_slot(*node.src[0]);
    case GGML_OP_REPEAT:
      return spreads_over_slots(node);
    case GGML_OP_GET_ROWS:
    case GGML_OP_MUL:
      return spreads_over_slots(*node.src[0]) || follows_experts(node);
    default:
      return follows_experts(node);
  }
}

}  // namespace

bool is_product(const ggml_tensor& node) {
  if (node.op != GGML_OP_MUL_MAT && node.op != GGML_OP_MUL_MAT_ID) return false;
  const ggml_tensor& weight = *node.src[0];
  if (!can_be_weights(weight) || node.src[1]->type != GGML_TYPE_F32) return false;
  if (node.op == GGML_OP_MUL_MAT_ID) {
    // ggml cannot tell a stack of one expert from a matrix.
    const int64_t rows_per_token = node.src[1]->ne[1];
    return weight.ne[2] > 1 && (rows_per_token == 1 || rows_per_token == node.src[2]->ne[0]);
  }
  // A float32 matrix is a router, whose ties ggml should break, or stands for a Hadamard transform.
  return weight.ne[2] == 1 && weight.type != GGML_TYPE_F32;
}

bool claims(const ggml_tensor& node) {
  if (ggml_op_is_empty(node.op)) {
    ggml_backend_buffer_t buffer = (node.view_src != nullptr ? node.view_src : &node)->buffer;
    return buffer == nullptr || is_own(buffer->buft);
  }
  return node.op == GGML_OP_MUL_MAT ? claims_product(node) : may_fuse(node);
}

bool is_beside_gpu() {
  return any_offloading_device([](ggml_backend_dev_t) { return true; });
}

}  // namespace moemesh::llama
