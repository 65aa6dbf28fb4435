# The one definition of each op. The build turns it into the C++ function, the Python binding with
# its type stub, and the reference page.

enums:
  Score: [softmax, sigmoid, sqrt_softplus]
  GroupScore: [top2, max]
  Activation: [silu, gelu_tanh, relu2]

# Each is a struct in C++ and a run of keyword arguments in Python.
options:
  RoutingOptions:
    - {name: score, type: Score, default: softmax, doc: How logits become scores.}
    - {name: renormalize, type: bool, default: true, doc: Divide the chosen scores by their sum.}
    - {name: scale, type: float, default: 1.0, doc: Multiplies the weights last.}
    - {name: logit_bias, type: Tensor?, doc: "[E], added to the logits."}
    - {name: select_bias, type: Tensor?, doc: "[E], added to the scores for choosing only."}
    - {name: groups, type: int, default: 1, doc: The experts form this many equal groups.}
    - {name: top_groups, type: int, default: 1, doc: Experts come from this many best groups.}
    - {name: group_score, type: GroupScore, default: top2,
       doc: Ranks a group by the sum of its best two scores or by its best.}
    - {name: renormalize_epsilon, type: float, default: 0.0,
       doc: Added to the sum that renormalising divides by.}
  ExpertOptions:
    - {name: activation, type: Activation, default: silu,
       doc: "Applied to the gate projection, or to up when there is no gate."}
    - {name: alpha, type: float, default: 1.0, doc: SiLU is g * sigmoid(alpha * g).}
    - {name: clamp, type: float?, doc: "Caps gate from above, and up on both sides."}
    - {name: up_offset, type: float, default: 0.0, doc: Added to up after the clamp.}
    - {name: gate_bias, type: Tensor?, doc: "[E, I]"}
    - {name: up_bias, type: Tensor?, doc: "[E, I]"}
    - {name: down_bias, type: Tensor?, doc: "[E, H], added before the routing weight."}

ops:
  - op: moe_routing_topk
    doc: Chooses each token's experts and their weights. Ties go to the lower id.
    args:
      - {name: x, type: Tensor, doc: "[T, H]"}
      - {name: router, type: Tensor, doc: "[E, H]"}
      - {name: top_k, type: int, doc: "K, the experts for each token."}
      - {name: options, type: RoutingOptions}
    output:
      - {name: ids, doc: "int32 [T, K], best first."}
      - {name: weights, doc: "float32 [T, K]"}
    infer_meta: {func: moe_routing_topk}
    kernel: {func: moe_routing_topk}

  - op: moe_expert_ffn
    doc: Runs each token through its experts, without weighting the results.
    args:
      - {name: x, type: Tensor, doc: "[T, H]"}
      - {name: ids, type: Tensor, doc: "int32 or int64 [T, K]; a slot with id -1 gives zeros."}
      - {name: gate, type: Tensor?, doc: "[E, I, H], or none for experts without a gate."}
      - {name: up, type: Tensor, doc: "[E, I, H]"}
      - {name: down, type: Tensor, doc: "[E, H, I]"}
      - {name: options, type: ExpertOptions}
    output:
      - {name: expert_out, doc: "[T, K, H] in the dtype of x."}
    infer_meta: {func: moe_expert_ffn}
    kernel: {func: moe_expert_ffn}

  - op: moe_combine
    doc: Sums each token's expert outputs by weight, in slot order.
    args:
      - {name: expert_out, type: Tensor, doc: "[T, K, H]"}
      - {name: ids, type: Tensor, doc: "int32 or int64 [T, K]; a slot with id -1 is not read."}
      - {name: weights, type: Tensor, doc: "[T, K]"}
    output:
      - {name: y, doc: "[T, H] in the dtype of expert_out."}
    infer_meta: {func: moe_combine}
    kernel: {func: moe_combine}

  - op: moe_experts
    doc: moe_expert_ffn and moe_combine in one, with scratch memory that does not grow with T.
    args:
      - {name: x, type: Tensor, doc: "[T, H]"}
      - {name: ids, type: Tensor, doc: "int32 or int64 [T, K]; id -1 skips its slot."}
      - {name: weights, type: Tensor, doc: "[T, K]"}
      - {name: gate, type: Tensor?, doc: "[E, I, H], or none for experts without a gate."}
      - {name: up, type: Tensor, doc: "[E, I, H]"}
      - {name: down, type: Tensor, doc: "[E, H, I]"}
      - {name: options, type: ExpertOptions}
      - {name: weight_input, type: bool, default: false,
         doc: "Weight the expert's input instead of its output, as Llama 4 does."}
    output:
      - {name: y, doc: "[T, H] in the dtype of x."}
    infer_meta: {func: moe_experts}
    kernel: {func: moe_experts}
