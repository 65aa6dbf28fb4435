# The one definition of each op. The build turns it into the C++ function, the Python binding with
# its type stub, and the reference page.
#
# Callers depend on the order of enum values, options and arguments, so new ones go at the end.
# A Weight is a Tensor that C passes as moemesh_weights.

enums:
  Score: [softmax, sigmoid, sqrt_softplus]
  GroupScore: [top2, max]
  Activation: [silu, gelu_tanh, relu2, capped_silu, situ]

# Each is a struct in C++ and a run of keyword arguments in Python.
options:
  RoutingOptions:
    - {name: score, type: Score, default: softmax, doc: How logits become scores.}
    - {name: renormalize, type: bool, default: true, doc: Divide the chosen scores by their sum.}
    - {name: scale, type: float, default: 1.0, doc: Multiplies the weights last.}
    - {name: logit_bias, type: "Tensor?", doc: "[E], added to the logits."}
    - {name: select_bias, type: "Tensor?", doc: "[E], added to the scores for choosing only."}
    - {name: groups, type: int, default: 1, doc: The experts form this many equal groups.}
    - {name: top_groups, type: int, default: 1, doc: Experts come from this many best groups.}
    - {name: group_score, type: GroupScore, default: top2,
       doc: Ranks a group by the sum of its best two scores or by its best.}
    - {name: renormalize_epsilon, type: float, default: 0.0,
       doc: Added to the sum that renormalising divides by.}
  ExpertOptions:
    - {name: activation, type: Activation, default: silu,
       doc: "Applied to the gate projection, or to up when there is no gate."}
    - {name: alpha, type: float, default: 1.0,
       doc: SiLU is g * sigmoid(alpha * g). SiTU is alpha * tanh(g / alpha) * sigmoid(g).}
    - {name: clamp, type: "float?",
       doc: "Caps gate from above, and up on both sides. capped_silu caps gate after SiLU. situ
         leaves gate alone, and turns up into clamp * tanh(up / clamp)."}
    - {name: up_offset, type: float, default: 0.0, doc: Added to up after the clamp.}
    - {name: gate_bias, type: "Tensor?", doc: "[E, I]"}
    - {name: up_bias, type: "Tensor?", doc: "[E, I]"}
    - {name: down_bias, type: "Tensor?", doc: "[E, H], added before the routing weight."}
    - {name: gate_scale, type: "Tensor?", doc: "[E], multiplies gate before its bias."}
    - {name: up_scale, type: "Tensor?", doc: "[E], multiplies up before its bias."}
    - {name: down_scale, type: "Tensor?", doc: "[E], multiplies down before its bias."}
  StateRows:
    - {name: sources, type: "Tensor?",
       doc: "int32 or int64 [S]: the row of state that each sequence starts from. By default its own."}
    - {name: destinations, type: "Tensor?",
       doc: "int32 or int64 [K, S]: the rows that get the states from 0 to K - 1 tokens before the
         end, or -1. By default the last state goes to the source's row."}

ops:
  - op: moe_routing_topk
    doc: Chooses each token's experts and their weights. Ties go to the lower id.
    args:
      - {name: x, type: Tensor, doc: "[T, H]"}
      - {name: router, type: Weight, doc: "[E, H]"}
      - {name: top_k, type: int, doc: "K, the experts for each token."}
      - {name: options, type: RoutingOptions}
    output:
      - {name: ids, doc: "int32 [T, K], best first."}
      - {name: weights, doc: "float32 [T, K]"}
    infer_meta: {func: moe_routing_topk, spmd_rule: {func: moe_routing_topk, param: []}}
    kernel: {func: moe_routing_topk}
    backward: moe_routing_topk_grad
    c: true

  - op: moe_expert_ffn
    doc: Runs each token through its experts, without weighting the results.
    args:
      - {name: x, type: Tensor, doc: "[T, H]"}
      - {name: ids, type: Tensor, doc: "int32 or int64 [T, K]; a slot with id -1 gives zeros."}
      - {name: gate, type: "Weight?", doc: "[E, I, H], or none for experts without a gate."}
      - {name: up, type: Weight, doc: "[E, I, H]"}
      - {name: down, type: Weight, doc: "[E, H, I]"}
      - {name: options, type: ExpertOptions}
    output:
      - {name: expert_out, doc: "[T, K, H] in the dtype of x."}
    infer_meta: {func: moe_expert_ffn, spmd_rule: {func: moe_expert_ffn, param: []}}
    kernel: {func: moe_expert_ffn}
    dist_kernel: moe_expert_ffn
    backward: moe_expert_ffn_grad
    c: true

  - op: moe_combine
    doc: Sums each token's expert outputs by weight, in slot order.
    args:
      - {name: expert_out, type: Tensor, doc: "[T, K, H]"}
      - {name: ids, type: Tensor, doc: "int32 or int64 [T, K]; a slot with id -1 is not read."}
      - {name: weights, type: Tensor, doc: "[T, K]"}
    output:
      - {name: y, doc: "[T, H] in the dtype of expert_out."}
    infer_meta: {func: moe_combine, spmd_rule: {func: moe_combine, param: []}}
    kernel: {func: moe_combine}
    dist_kernel: moe_combine
    backward: moe_combine_grad
    c: true

  - op: moe_experts
    doc: moe_expert_ffn and moe_combine in one, with scratch memory that does not grow with T.
    args:
      - {name: x, type: Tensor, doc: "[T, H]"}
      - {name: ids, type: Tensor, doc: "int32 or int64 [T, K]; id -1 skips its slot."}
      - {name: weights, type: Tensor, doc: "[T, K]"}
      - {name: gate, type: "Weight?", doc: "[E, I, H], or none for experts without a gate."}
      - {name: up, type: Weight, doc: "[E, I, H]"}
      - {name: down, type: Weight, doc: "[E, H, I]"}
      - {name: options, type: ExpertOptions}
      - {name: weight_input, type: bool, default: false,
         doc: "Weight the expert's input instead of its output, as Llama 4 does."}
    output:
      - {name: y, doc: "[T, H] in the dtype of x."}
    infer_meta: {func: moe_experts, spmd_rule: {func: moe_experts, param: []}}
    kernel: {func: moe_experts}
    dist_kernel: moe_experts
    backward: [moe_experts_grad, moe_experts_weight_grad]
    submit: true
    c: true

  - op: grouped_matmul
    doc: Multiplies each slot's input by the matrix of its expert.
    args:
      - {name: x, type: Tensor, doc: "[T, in], or [T, K, in] for an input in each slot."}
      - {name: ids, type: Tensor, doc: "int32 or int64 [T, K]; a slot with id -1 gives zeros."}
      - {name: w, type: Weight, doc: "[E, out, in]"}
    output:
      - {name: y, doc: "[T, K, out] in the dtype of x."}
    infer_meta: {func: grouped_matmul, spmd_rule: {func: grouped_matmul, param: [x]}}
    kernel: {func: grouped_matmul}
    dist_kernel: grouped_matmul
    backward: grouped_matmul_grad
    c: true

  - op: matmul
    doc: The matrix product over the last two dims. Leading dims broadcast.
    args:
      - {name: x, type: Tensor, doc: "[..., M, K], or a vector [K]."}
      - {name: y, type: Weight,
         doc: "[..., K, N], or a vector [K]. With transpose_y it may be packed or quantised."}
      - {name: transpose_x, type: bool, default: false, doc: "x is [..., K, M]."}
      - {name: transpose_y, type: bool, default: false, doc: "y is [..., N, K], as weights are."}
    output:
      - {name: out, doc: "[..., M, N] in the dtype of x; a vector adds no dim."}
    infer_meta: {func: matmul, spmd_rule: matmul}
    kernel: {func: matmul}
    backward: matmul_grad
    c: true

  - op: add
    doc: x + y, with broadcasting.
    args:
      - {name: x, type: Tensor, doc: Any shape.}
      - {name: y, type: Tensor, doc: A shape that broadcasts with that of x.}
    output:
      - {name: out, inplace: [x, y], doc: In the dtype of x.}
    infer_meta: {func: binary, spmd_rule: add}
    kernel: {func: add}
    backward: add_grad
    c: true

  - op: subtract
    doc: x - y, with broadcasting.
    args:
      - {name: x, type: Tensor, doc: Any shape.}
      - {name: y, type: Tensor, doc: A shape that broadcasts with that of x.}
    output:
      - {name: out, inplace: [x, y], doc: In the dtype of x.}
    infer_meta: {func: binary, spmd_rule: add}
    kernel: {func: subtract}
    backward: subtract_grad
    c: true

  - op: multiply
    doc: x * y, with broadcasting.
    args:
      - {name: x, type: Tensor, doc: Any shape.}
      - {name: y, type: Tensor, doc: A shape that broadcasts with that of x.}
    output:
      - {name: out, inplace: [x, y], doc: In the dtype of x.}
    infer_meta: {func: binary, spmd_rule: multiply}
    kernel: {func: multiply}
    backward: multiply_grad
    c: true

  - op: divide
    doc: x / y, with broadcasting.
    args:
      - {name: x, type: Tensor, doc: Any shape.}
      - {name: y, type: Tensor, doc: A shape that broadcasts with that of x.}
    output:
      - {name: out, inplace: [x, y], doc: In the dtype of x.}
    infer_meta: {func: binary, spmd_rule: binary}
    kernel: {func: divide}
    backward: divide_grad
    c: true

  - op: silu
    doc: x * sigmoid(x).
    args:
      - {name: x, type: Tensor, doc: Any shape.}
    output:
      - {name: out, inplace: [x], doc: Like x.}
    infer_meta: {func: unary, spmd_rule: unary}
    kernel: {func: silu}
    backward: silu_grad
    c: true

  - op: swiglu
    doc: silu(gate) * up, with broadcasting and a single rounding.
    args:
      - {name: gate, type: Tensor, doc: Any shape.}
      - {name: up, type: Tensor, doc: A shape that broadcasts with that of gate.}
    output:
      - {name: out, inplace: [up], doc: In the dtype of gate.}
    infer_meta: {func: swiglu, spmd_rule: swiglu}
    kernel: {func: swiglu}
    backward: swiglu_grad
    c: true

  - op: softmax
    doc: exp(x), scaled to sum to 1 along an axis.
    args:
      - {name: x, type: Tensor, doc: At least one dim.}
      - {name: axis, type: int, default: -1, doc: Negative values count from the end.}
    output:
      - {name: out, inplace: [x], doc: Like x.}
    infer_meta: {func: softmax, spmd_rule: softmax}
    kernel: {func: softmax}
    backward: softmax_grad
    c: true

  - op: rms_norm
    doc: x / sqrt(mean(x^2) + epsilon) * weight, with the mean over the last dim.
    args:
      - {name: x, type: Tensor, doc: "[..., H]"}
      - {name: weight, type: "Tensor?", default: null, doc: "[H], or none for ones."}
      - {name: epsilon, type: float, default: 1.0e-6, doc: 0 or more.}
    output:
      - {name: out, inplace: [x], doc: Like x.}
    infer_meta: {func: rms_norm, spmd_rule: {func: rms_norm, param: [x]}}
    kernel: {func: rms_norm}
    backward: rms_norm_grad
    c: true

  - op: topk
    doc: The k largest values along an axis. Ties go to the lower index; NaN counts as largest.
    args:
      - {name: x, type: Tensor, doc: At least one dim.}
      - {name: k, type: int, doc: From 0 to the size of the axis.}
      - {name: axis, type: int, default: -1, doc: Negative values count from the end.}
    output:
      - {name: values, doc: "In the dtype of x, largest first."}
      - {name: indices, doc: int64 places along the axis.}
    infer_meta: {func: topk, spmd_rule: {func: topk, param: [x, axis]}}
    kernel: {func: topk}
    backward: topk_grad
    c: true

  - op: sum
    doc: Sums over some axes.
    args:
      - {name: x, type: Tensor, doc: Any shape.}
      - {name: axis, type: "int[]", default: [], doc: One axis or several; none means all.}
      - {name: keepdim, type: bool, default: false, doc: "Keep the summed axes, with size 1."}
    output:
      - {name: out, doc: In the dtype of x.}
    infer_meta: {func: sum, spmd_rule: sum}
    kernel: {func: sum}
    backward: sum_grad

  - op: mean
    doc: Averages over some axes. The mean of nothing is NaN.
    args:
      - {name: x, type: Tensor, doc: Any shape.}
      - {name: axis, type: "int[]", default: [], doc: One axis or several; none means all.}
      - {name: keepdim, type: bool, default: false, doc: "Keep the averaged axes, with size 1."}
    output:
      - {name: out, doc: In the dtype of x.}
    infer_meta: {func: sum, spmd_rule: sum}
    kernel: {func: mean}
    dist_kernel: mean
    backward: mean_grad

  - op: transpose
    doc: A row-major copy with its dims in another order.
    args:
      - {name: x, type: Tensor, doc: "Any shape, of floats or integers."}
      - {name: perm, type: "int[]", doc: "Dim i of the result is dim perm[i] of x."}
    output:
      - {name: out, doc: In the dtype of x.}
    infer_meta: {func: transpose, spmd_rule: transpose}
    kernel: {func: transpose}
    backward: transpose_grad
    view: true

  - op: reshape
    doc: A row-major copy with another shape.
    args:
      - {name: x, type: Tensor, doc: "Any shape, of floats or integers."}
      - {name: shape, type: "int[]", doc: "One -1 is inferred, and 0 copies that dim of x."}
    output:
      - {name: out, doc: In the dtype of x.}
    infer_meta: {func: reshape, spmd_rule: reshape}
    kernel: {func: reshape}
    backward: reshape_grad
    view: true

  - op: attention
    doc: softmax(scale * q k^T + mask) v for each head. A row that sees no key gives zeros, and a
      key that is hidden from a token cannot change its result.
    args:
      - {name: q, type: Tensor, doc: "[T, H, Dk]"}
      - {name: k, type: Tensor,
         doc: "[N, Hkv, Dk]: floats, q8_0, q5_0, q5_1, q4_0, q4_1, iq4_nl or f8_e4m3. Head h reads
           head h / (H / Hkv)."}
      - {name: v, type: Tensor, doc: "[N, Hkv, Dv], in any of those formats. It may be a view of k."}
      - {name: mask, type: "Tensor?", default: null,
         doc: "[T, N], or [H, T, N] for each head. It is added to the scores, and -inf hides a key."}
      - {name: sinks, type: "Tensor?", default: null,
         doc: "[H]: one more score for each head, whose value is zero."}
      - {name: scale, type: "float?", default: null, doc: "By default 1 / sqrt(Dk)."}
      - {name: softcap, type: float, default: 0.0,
         doc: "Unless it is 0, a score becomes softcap * tanh(score / softcap) before the mask."}
      - {name: causal, type: bool, default: false, doc: "Token t sees the keys up to N - T + t."}
      - {name: cells, type: "Tensor?", default: null,
         doc: "int32 or int64 [M]: the rows of k and v to use, in place of all N. A negative one
           is hidden."}
      - {name: slopes, type: "Tensor?", default: null, doc: "[H], multiplies the mask, for ALiBi."}
    output:
      - {name: y, doc: "[T, H, Dv] in the dtype of q."}
    infer_meta: {func: attention, spmd_rule: {func: attention, param: [q, k, mask, causal]}}
    kernel: {func: attention}
    c: true

  - op: rope
    doc: Turns pair i of each head by the angle position * frequencies[i], and copies the rest.
    args:
      - {name: x, type: Tensor, doc: "[..., T, H, D]"}
      - {name: positions, type: Tensor, doc: "int32 or int64 [T], or [A, T] with axes."}
      - {name: frequencies, type: Tensor, doc: "[P], for the 2 * P values that turn."}
      - {name: interleaved, type: bool, default: false,
         doc: "Pairs are neighbours. Otherwise value i pairs with value P + i."}
      - {name: offset, type: int, default: 0, doc: The first value that turns.}
      - {name: magnitude, type: float, default: 1.0, doc: Multiplies the values that turn.}
      - {name: axes, type: "Tensor?", default: null,
         doc: "int32 or int64 [P]: each pair's row of positions."}
    output:
      - {name: out, inplace: [x], doc: Like x.}
    infer_meta: {func: rope, spmd_rule: {func: rope, param: [x, positions]}}
    kernel: {func: rope}
    c: true

  - op: hadamard
    doc: The orthonormal Walsh-Hadamard transform of each row.
    args:
      - {name: x, type: Tensor, doc: "[..., D], where D is a power of two."}
    output:
      - {name: out, inplace: [x], doc: Like x.}
    infer_meta: {func: hadamard, spmd_rule: rms_norm}
    kernel: {func: hadamard}
    c: true

  - op: take_rows
    doc: The rows of a table that indices name.
    args:
      - {name: table, type: Tensor, doc: "[N, ...]"}
      - {name: indices, type: Tensor, doc: "int32 or int64 [T]"}
    output:
      - {name: rows, doc: "[T, ...] in the dtype of table."}
    infer_meta: {func: take_rows, spmd_rule: {func: take_rows, param: [table]}}
    kernel: {func: take_rows}
    c: true

  - op: set_rows
    doc: A table with some rows replaced. With the table as `out`, it writes only those rows.
    args:
      - {name: table, type: Tensor,
         doc: "[N, ..., D]: floats, q8_0, q5_0, q5_1, q4_0, q4_1 or iq4_nl."}
      - {name: indices, type: Tensor, doc: "int32 or int64 [T]. Of equal ones, the last counts."}
      - {name: rows, type: Tensor, doc: "[T, ..., D], which are rounded to the table's format."}
    output:
      - {name: out, inplace: [table], doc: Like table.}
    infer_meta: {func: set_rows, spmd_rule: {func: set_rows, param: [table]}}
    kernel: {func: set_rows}
    c: true

  - op: causal_conv
    doc: Convolves each channel along the tokens, after the inputs that its state remembers.
    args:
      - {name: x, type: Tensor, doc: "[S, T, C], for S sequences."}
      - {name: weight, type: Tensor, doc: "[C, W]. The last tap meets the token itself."}
      - {name: state, type: Tensor, doc: "float32 [R, C, W - 1], oldest first."}
      - {name: rows, type: StateRows}
      - {name: silu, type: bool, default: false, doc: Apply SiLU to the result.}
    output:
      - {name: y, doc: Like x.}
      - {name: new_state, inplace: [state], doc: Like state.}
    infer_meta: {func: causal_conv, spmd_rule: {func: causal_conv, param: []}}
    kernel: {func: causal_conv}
    c: true

  - op: gated_delta_net
    doc: For each token and head, M *= exp(g), then M += beta * (v - M k) k^T, and y = scale * M q.
    args:
      - {name: q, type: Tensor, doc: "[S, T, Hk, Dk], for S sequences."}
      - {name: k, type: Tensor, doc: Like q.}
      - {name: v, type: Tensor, doc: "[S, T, H, Dv]. Head h reads head h / (H / Hk) of q and k."}
      - {name: g, type: Tensor, doc: "[S, T, H, 1], or [S, T, H, Dk] for each column of M."}
      - {name: beta, type: Tensor, doc: "[S, T, H]"}
      - {name: state, type: Tensor, doc: "float32 [R, H, Dv, Dk]"}
      - {name: rows, type: StateRows}
      - {name: scale, type: "float?", default: null, doc: "By default 1 / sqrt(Dk)."}
      - {name: tiled, type: bool, default: false,
         doc: "Head h reads head h mod Hk instead, as in GGUF files."}
    output:
      - {name: y, doc: Like v.}
      - {name: new_state, inplace: [state], doc: Like state.}
    infer_meta: {func: gated_delta_net, spmd_rule: {func: gated_delta_net, param: [q, v, tiled]}}
    kernel: {func: gated_delta_net}
    c: true

  - op: ssm_scan
    doc: Mamba's scan. With t = softplus(dt), each token does M = M * exp(t a) + t x b^T, and y = M c.
    args:
      - {name: x, type: Tensor, doc: "[S, T, H, P], for S sequences."}
      - {name: dt, type: Tensor, doc: "[S, T, H]"}
      - {name: a, type: Tensor, doc: "[H, 1], or [H, N] for each column of M."}
      - {name: b, type: Tensor, doc: "[S, T, G, N]. Head h reads group h / (H / G)."}
      - {name: c, type: Tensor, doc: Like b.}
      - {name: state, type: Tensor, doc: "float32 [R, H, P, N]"}
      - {name: rows, type: StateRows}
    output:
      - {name: y, doc: Like x.}
      - {name: new_state, inplace: [state], doc: Like state.}
    infer_meta: {func: ssm_scan, spmd_rule: {func: ssm_scan, param: [x, b]}}
    kernel: {func: ssm_scan}
    c: true

  - op: sigmoid
    doc: 1 / (1 + exp(-x)).
    args:
      - {name: x, type: Tensor, doc: Any shape.}
    output:
      - {name: out, inplace: [x], doc: Like x.}
    infer_meta: {func: unary, spmd_rule: unary}
    kernel: {func: sigmoid}
    c: true

  - op: softplus
    doc: log(1 + exp(x)).
    args:
      - {name: x, type: Tensor, doc: Any shape.}
    output:
      - {name: out, inplace: [x], doc: Like x.}
    infer_meta: {func: unary, spmd_rule: unary}
    kernel: {func: softplus}
    c: true

  - op: maximum
    doc: The larger of x and y, with broadcasting. NaN counts as largest.
    args:
      - {name: x, type: Tensor, doc: Any shape.}
      - {name: y, type: Tensor, doc: A shape that broadcasts with that of x.}
    output:
      - {name: out, inplace: [x, y], doc: In the dtype of x.}
    infer_meta: {func: binary, spmd_rule: binary}
    kernel: {func: maximum}
    c: true

  - op: copy
    doc: A row-major copy. With `out`, it fills a part of a larger array.
    args:
      - {name: x, type: Tensor, doc: Any shape.}
    output:
      - {name: out, doc: Like x.}
    infer_meta: {func: unary, spmd_rule: unary}
    kernel: {func: copy}
    c: true
