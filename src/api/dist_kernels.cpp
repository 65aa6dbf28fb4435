// The dist_kernels of the MoE ops. They turn global expert ids into each rank's own, move tokens
// where the layouts say so, and make a bad id on one rank an error on all.

#include <algorithm>
#include <cmath>

#include "api/dist_kernels.h"
#include "core/check.h"
#include "core/memory.h"
#include "dist/pieces.h"
#include "dist/reshard.h"
#include "dist/token_exchange.h"

namespace moemesh::api::dist_kernel {
namespace {

using Unit = dist::TokenExchange::Unit;

/// Runs the dense kernel on tokens, local ids and weights, into an output.
using RunExperts = std::function<void(const Tensor&, const Tensor&, const Tensor&, const Tensor&)>;

/// This rank's ids as contiguous int64 on the host.
Tensor checked_global_ids(const DistCall& call, const Tensor& ids, std::string_view weight) {
  const int64_t experts = call.whole_shape(weight)[0];
  Tensor wide = ids.to(Device{}).to(DType::Int64).clone();
  const int64_t* id = wide.data<int64_t>();
  for (int64_t slot = 0, count = wide.numel(); slot < count; ++slot) {
    if (id[slot] >= -1 && id[slot] < experts) continue;
    fail("ids must be -1 or from 0 to E - 1 = {}; got {} at [{}, {}]", experts - 1, id[slot],
         call.range_of("ids", 0, call.coordinate()).begin + slot / ids.size(1),
         call.range_of("ids", 1, call.coordinate()).begin + slot % ids.size(1));
  }
  return wide;
}

dist::TokenExchange exchange_for(const DistCall& call, Unit unit) {
  const std::vector<int>& mesh_dims = call.layouts().exchange_dims;
  std::vector<spmd::Range> experts;
  for (const Shape& at :
       spmd::coordinates_along(call.mesh().shape(), call.coordinate(), mesh_dims)) {
    experts.push_back(call.range_of("up", 0, at));
  }
  return {call.purpose(), dist::ranks_along(call.mesh(), call.coordinate(), mesh_dims),
          std::move(experts), unit};
}

/// `output` is [T, H] for moe_experts, and [T, K, H] for moe_expert_ffn, which has no weights.
void run_with_exchange(const DistCall& call, const RunExperts& run, const Tensor& x,
                       const Tensor& ids, const Tensor& weights, const Tensor& output) {
  const bool sums_slots = weights.defined();
  const dist::Purpose purpose = call.purpose();
  const Tensor global_ids = checked_global_ids(call, ids, "up");
  dist::meet(purpose, call.mesh().ranks());

  dist::TokenExchange exchange =
      exchange_for(call, sums_slots && !call.is_batch_invariant() ? Unit::Token : Unit::Slot);
  const dist::ExpertBatch batch = exchange.dispatch(x, global_ids, weights);
  const Shape rows{batch.x.size(0), x.size(1)};
  Tensor results = sums_slots ? Tensor::empty(rows, DType::Float32)
                              : Tensor::empty({rows[0], 1, rows[1]}, output.dtype());
  run(batch.x.to(x.device()), batch.ids, sums_slots ? batch.weights : weights, results);
  results = results.reshaped(rows);
  dist::meet(purpose, call.mesh().ranks());

  const bool is_on_host = output.device() == Device{};
  const Tensor on_host = is_on_host ? output : Tensor::empty(output.shape(), output.dtype());
  if (sums_slots) {
    exchange.combine(results, on_host);
  } else {
    exchange.collect(results, on_host);
  }
  if (!is_on_host) overwrite(output, on_host);
}

/// Runs `run` on this rank's ids, counted among the experts that it holds of the input `weight`.
void run_on_own_experts(const DistCall& call, const Tensor& ids, std::string_view weight,
                        const std::function<void(const Tensor&)>& run) {
  const spmd::Range experts = call.range_of(weight, 0, call.coordinate());
  run(dist::local_ids(checked_global_ids(call, ids, weight), experts));
  dist::meet(call.purpose(), call.mesh().ranks());
}

void run_sharded_experts(const DistCall& call, const RunExperts& run, const Tensor& x,
                         const Tensor& ids, const Tensor& weights, const Tensor& output) {
  if (!call.layouts().exchange_dims.empty()) {
    return run_with_exchange(call, run, x, ids, weights, output);
  }
  run_on_own_experts(call, ids, "up", [&](const Tensor& own) { run(x, own, weights, output); });
}

/// The arguments of an experts' gradient kernel that go by token. Any but the first two may be
/// none.
struct TokenTensors {
  Tensor x, ids, weights, out_grad, x_grad, weights_grad;
};
using RunGradients = std::function<void(const TokenTensors&)>;

/// out_grad follows the tokens to their experts, and the tokens' gradients come home.
void run_gradients_with_exchange(const DistCall& call, const RunGradients& run,
                                 const TokenTensors& own) {
  const dist::Purpose purpose = call.purpose();
  const Tensor global_ids = checked_global_ids(call, own.ids, "up");
  dist::meet(purpose, call.mesh().ranks());

  const bool by_slot = own.out_grad.ndim() == 3 || call.is_batch_invariant();
  dist::TokenExchange exchange = exchange_for(call, by_slot ? Unit::Slot : Unit::Token);
  const dist::ExpertBatch batch = exchange.dispatch(own.x, global_ids, own.weights);
  const Tensor out_grad = exchange.dispatch_more(own.out_grad);
  const auto room_for = [](const Tensor& gradient, const Tensor& input) {
    return gradient.defined() ? Tensor::empty(input.shape(), DType::Float32) : Tensor();
  };
  const TokenTensors came{batch.x,
                          batch.ids,
                          batch.weights,
                          own.out_grad.ndim() == 3 ? out_grad.unsqueeze(1) : out_grad,
                          room_for(own.x_grad, batch.x),
                          room_for(own.weights_grad, batch.weights)};
  run(came);
  dist::meet(purpose, call.mesh().ranks());

  if (own.x_grad.defined()) exchange.combine(came.x_grad, own.x_grad);
  if (!own.weights_grad.defined()) return;
  // A token's row from one rank has zeros in the slots of the others.
  if (!by_slot) return exchange.combine(came.weights_grad, own.weights_grad);
  const Tensor slots = Tensor::empty(own.ids.shape(), DType::Float32);
  exchange.collect(came.weights_grad, slots.unsqueeze(2));
  own.weights_grad.copy_from(slots);
}

void run_sharded_gradients(const DistCall& call, const RunGradients& run, TokenTensors own) {
  if (!call.layouts().exchange_dims.empty()) return run_gradients_with_exchange(call, run, own);
  run_on_own_experts(call, own.ids, "up", [&](const Tensor& local_ids) {
    own.ids = local_ids;
    run(own);
  });
}

bool has_infinity(const Tensor& values) {
  const Tensor floats = values.to(Device{}).to(DType::Float32).clone();
  return std::any_of(floats.data<float>(), floats.data<float>() + floats.numel(),
                     [](float value) { return std::isinf(value); });
}

}  // namespace

void grouped_matmul(const DistCall& call, const Tensor& x, const Tensor& ids, const Tensor& w,
                    const Tensor& y) {
  run_on_own_experts(call, ids, "w", [&](const Tensor& own) { call.run(x, own, w, y); });
}

void moe_expert_ffn(const DistCall& call, const Tensor& x, const Tensor& ids, const Tensor& gate,
                    const Tensor& up, const Tensor& down, const ExpertOptions& options,
                    const Tensor& expert_out) {
  const auto on_rank = [&](const Tensor& rows, const Tensor& local_ids, const Tensor& /*weights*/,
                           const Tensor& out) {
    call.run(rows, local_ids, gate, up, down, options, out);
  };
  run_sharded_experts(call, on_rank, x, ids, {}, expert_out);
}

void moe_combine(const DistCall& call, const Tensor& expert_out, const Tensor& ids,
                 const Tensor& weights, const Tensor& y) {
  call.run(expert_out, ids, weights, y);
  const Placements& given = call.layouts().inputs.front();
  const Shape own(call.mesh().size(), spmd::has_partial(given) && has_infinity(weights) ? 1 : 0);
  const Shape infinite = dist::Collective(call.purpose(), call.mesh().ranks(), own).counts();
  if (std::ranges::count(infinite, 1) == 0) return;
  // Terms of mixed sign would give NaN. Their sum is weighted instead, and counts on one rank.
  const dist::State terms{call.mesh(), given, call.coordinate(), expert_out, {"moe_combine"}};
  const DistTensor sum =
      dist::reshard_within("moe_combine", "expert_out",
                           dist::make_tensor(call.whole_shape("expert_out"), DType::Float32, terms),
                           spmd::without_terms(given));
  call.run(sum.state().local, ids, weights, y);
  for (size_t mesh_dim = 0; mesh_dim < given.size(); ++mesh_dim) {
    if (!given[mesh_dim].is_partial() || call.coordinate()[mesh_dim] == 0) continue;
    return overwrite(y, Tensor::zeros(y.shape(), y.dtype()));
  }
}

void moe_experts(const DistCall& call, const Tensor& x, const Tensor& ids, const Tensor& weights,
                 const Tensor& gate, const Tensor& up, const Tensor& down,
                 const ExpertOptions& options, bool weight_input, const Tensor& y) {
  const auto on_rank = [&](const Tensor& rows, const Tensor& local_ids, const Tensor& row_weights,
                           const Tensor& out) {
    call.run(rows, local_ids, row_weights, gate, up, down, options, weight_input, out);
  };
  run_sharded_experts(call, on_rank, x, ids, weights, y);
}

void grouped_matmul_grad(const DistCall& call, const Tensor& x, const Tensor& ids, const Tensor& w,
                         const Tensor& out_grad, bool frozen, const Tensor& x_grad,
                         const Tensor& w_grad) {
  run_on_own_experts(call, ids, "w", [&](const Tensor& own) {
    call.run(x, own, w, out_grad, frozen, x_grad, w_grad);
  });
}

void moe_expert_ffn_grad(const DistCall& call, const Tensor& x, const Tensor& ids,
                         const Tensor& gate, const Tensor& up, const Tensor& down,
                         const Tensor& out_grad, const ExpertOptions& options, bool frozen,
                         const Tensor& x_grad, const Tensor& gate_grad, const Tensor& up_grad,
                         const Tensor& down_grad) {
  const auto on_rank = [&](const TokenTensors& rows) {
    call.run(rows.x, rows.ids, gate, up, down, rows.out_grad, options, frozen, rows.x_grad,
             gate_grad, up_grad, down_grad);
  };
  run_sharded_gradients(call, on_rank, {x, ids, {}, out_grad, x_grad, {}});
}

void moe_combine_grad(const DistCall& call, const Tensor& expert_out, const Tensor& ids,
                      const Tensor& weights, const Tensor& out_grad, const Tensor& expert_out_grad,
                      const Tensor& weights_grad) {
  call.run(expert_out, ids, weights, out_grad, expert_out_grad, weights_grad);
  dist::meet(call.purpose(), call.mesh().ranks());
}

void moe_experts_grad(const DistCall& call, const Tensor& x, const Tensor& ids,
                      const Tensor& weights, const Tensor& gate, const Tensor& up,
                      const Tensor& down, const Tensor& out_grad, const ExpertOptions& options,
                      bool weight_input, const Tensor& x_grad, const Tensor& weights_grad) {
  const auto on_rank = [&](const TokenTensors& rows) {
    call.run(rows.x, rows.ids, rows.weights, gate, up, down, rows.out_grad, options, weight_input,
             rows.x_grad, rows.weights_grad);
  };
  run_sharded_gradients(call, on_rank, {x, ids, weights, out_grad, x_grad, weights_grad});
}

void moe_experts_weight_grad(const DistCall& call, const Tensor& x, const Tensor& ids,
                             const Tensor& weights, const Tensor& gate, const Tensor& up,
                             const Tensor& down, const Tensor& out_grad,
                             const ExpertOptions& options, bool weight_input,
                             const Tensor& gate_grad, const Tensor& up_grad,
                             const Tensor& down_grad) {
  const auto on_rank = [&](const TokenTensors& rows) {
    call.run(rows.x, rows.ids, rows.weights, gate, up, down, rows.out_grad, options, weight_input,
             gate_grad, up_grad, down_grad);
  };
  run_sharded_gradients(call, on_rank, {x, ids, weights, out_grad, {}, {}});
}

}  // namespace moemesh::api::dist_kernel
