#include "ascend/support.h"

#include <algorithm>
#include <initializer_list>

#include "ascend/group_weights.h"
#include "ascend/operands.h"
#include "ascend/weight_layout.h"
#include "core/check.h"
#include "moemesh/runtime.h"
#include "op_host/moe_plan.h"

namespace moemesh::ascend {
namespace {

struct Option {
  std::string_view name;
  bool is_used;
};

struct Limit {
  std::string_view name;
  int64_t value;
  int64_t most;
};

std::string first_obstacle(std::initializer_list<Option> options,
                           std::initializer_list<Limit> limits) {
  for (const Option& option : options) {
    if (option.is_used) return fmt::format("no Ascend kernel for {}", option.name);
  }
  for (const Limit& limit : limits) {
    if (limit.value <= limit.most) continue;
    return fmt::format("the Ascend kernel takes {} up to {}; got {}", limit.name, limit.most,
                       limit.value);
  }
  return {};
}

/// The Cube multiplies operands of one 16-bit dtype, so x is rounded to that of the weights.
std::string dtype_obstacle(const Tensor& x, DType weights) {
  if (weights != DType::Float16 && weights != DType::BFloat16) {
    return fmt::format("no Ascend kernel for {} weights", dtype_name(weights));
  }
  if (x.dtype() != weights && exact_activations()) {
    return fmt::format("exact activations forbid rounding x to {}", dtype_name(weights));
  }
  return overflows(x, weights) ? "x does not fit float16, the dtype of the weights" : "";
}

std::string int8_obstacle(const Tensor& gate, const Tensor& up, const Tensor& down) {
  if ((gate.defined() && !is_int8_by_row(gate)) || !is_int8_by_row(up) || !is_int8_by_row(down)) {
    return "no Ascend kernel for int8 weights without one float scale for each row";
  }
  return exact_activations() ? "exact activations forbid rounding x to int8" : "";
}

std::string groups_obstacle(const Tensor& x, const ExpertWeights& experts) {
  for (const Tensor* stack : {&experts.gate, &experts.up, &experts.down}) {
    // Only moving them tells whether their groups are of one size.
    if (stack->dtype() == DType::INT4_REORDERED && stack->device() == Device{}) {
      return "int4_reordered weights must be on the device already";
    }
  }
  if (!scales_fit_float16(experts)) return "the scales of the weights do not fit float16";
  const bool is_exact = x.dtype() == DType::Float16 || !exact_activations();
  return is_exact ? "" : "exact activations forbid rounding x to float16";
}

}  // namespace

std::string decline_routing(const Tensor& x, const Tensor& router, int64_t top_k,
                            const RoutingOptions& /*options*/) {
  const std::string reason = first_obstacle({{"H = 0", x.size(1) == 0}},
                                            {{"top_k", top_k, moe_ascend::kMaxTopK},
                                             {"E", router.size(0), moe_ascend::kMaxRoutedExperts},
                                             {"H", x.size(1), moe_ascend::kMaxRowLength},
                                             {"T", x.size(0), moe_ascend::kMaxSlots}});
  return reason.empty() ? dtype_obstacle(x, router.dtype()) : reason;
}

std::string decline_ffn(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
                        const Tensor& down, const ExpertOptions& options) {
  const bool in_groups = have_groups({gate, up, down});
  const bool is_mixed =
      (gate.defined() && gate.dtype() != up.dtype()) || down.dtype() != up.dtype();
  std::string reason =
      first_obstacle({{"weights of mixed dtypes", is_mixed && !in_groups},
                      {"down_bias with I = 0", up.size(1) == 0 && options.down_bias.defined()}},
                     {{"E", up.size(0), moe_ascend::kMaxFfnExperts},
                      {"I", up.size(1), moe_ascend::kMaxRowLength},
                      {"H", up.size(2), moe_ascend::kMaxRowLength},
                      {"K", ids.size(1), moe_ascend::kMaxSlots}});
  if (!reason.empty()) return reason;
  if (in_groups) return groups_obstacle(x, {gate, up, down});
  return up.dtype() == DType::INT8_SCALED ? int8_obstacle(gate, up, down)
                                          : dtype_obstacle(x, up.dtype());
}

std::string decline_combine(const Tensor& expert_out, const Tensor& ids,
                            const Tensor& /*weights*/) {
  return first_obstacle({}, {{"H", expert_out.size(2), moe_ascend::kMaxCombineColumns},
                             {"T * K", ids.numel(), moe_ascend::kMaxSlots}});
}

std::string decline_experts(const Tensor& x, const Tensor& ids, const Tensor& /*weights*/,
                            const Tensor& gate, const Tensor& up, const Tensor& down,
                            const ExpertOptions& options, bool /*weight_input*/) {
  return decline_ffn(x, ids, gate, up, down, options);
}

std::string decline_matmul(const Tensor& x, const Tensor& y, bool transpose_x,
                           bool /*transpose_y*/) {
  if (x.ndim() != 2 || y.ndim() != 2) return "the Ascend kernel multiplies two matrices only";
  const std::string reason =
      first_obstacle({{"transpose_x", transpose_x}, {"an empty y", y.numel() == 0}},
                     {{"the sides of y", std::max(y.size(0), y.size(1)), moe_ascend::kMaxRowLength},
                      {"the rows of x", x.size(0), moe_ascend::kMaxSlots}});
  return reason.empty() ? dtype_obstacle(x, y.dtype()) : reason;
}

std::string decline_add(const Tensor& x, const Tensor& y) {
  return first_obstacle({{"broadcasting", x.shape() != y.shape()}}, {});
}

}  // namespace moemesh::ascend
