# The ops that `backward:` in ops.yaml points to. Each takes the forward's tensors, then out_grad,
# then its attributes. An output named <input>_grad is the gradient of that input, and comes back in
# its placements. Tensors among the options count as constants.

ops:
  - op: moe_routing_topk_grad
    doc: The gradients of x and the router. It chooses the experts again, and holds the choice fixed.
    args:
      - &x {name: x, type: Tensor, doc: As in the forward op.}
      - {name: router, type: Weight, doc: As in the forward op.}
      - {name: out_grad, type: Tensor, doc: "[T, K], the gradient of weights."}
      - {name: top_k, type: int, doc: As in the forward op.}
      - {name: options, type: RoutingOptions}
      - &frozen {name: frozen, type: bool, default: false, doc: Computes only x_grad.}
    output:
      - &x_grad {name: x_grad, doc: Like x.}
      - {name: router_grad, optional: true, doc: "Like router, unless that is quantised or frozen."}
    infer_meta: {func: moe_routing_topk_grad, spmd_rule: {func: moe_routing_topk_grad, param: []}}
    kernel: {func: moe_routing_topk_grad}

  - op: moe_expert_ffn_grad
    doc: The gradients of x and of the experts' matrices. It computes the forward again.
    args:
      - *x
      - &ids {name: ids, type: Tensor, doc: As in the forward op.}
      - &gate {name: gate, type: "Weight?", doc: As in the forward op.}
      - &up {name: up, type: Weight, doc: As in the forward op.}
      - &down {name: down, type: Weight, doc: As in the forward op.}
      - {name: out_grad, type: Tensor, doc: "[T, K, H]; a slot with id -1 is not read."}
      - {name: options, type: ExpertOptions}
      - *frozen
    output:
      - *x_grad
      - {name: gate_grad, optional: true, doc: "Like gate, unless that is absent, quantised or frozen."}
      - {name: up_grad, optional: true, doc: "Like up, unless that is quantised or frozen."}
      - {name: down_grad, optional: true, doc: "Like down, unless that is quantised or frozen."}
    infer_meta: {func: moe_expert_ffn_grad, spmd_rule: {func: moe_expert_ffn_grad, param: []}}
    kernel: {func: moe_expert_ffn_grad}
    dist_kernel: moe_expert_ffn_grad

  - op: moe_combine_grad
    doc: The gradients of the experts' outputs and their weights. A slot with id -1 gets zeros.
    args:
      - {name: expert_out, type: Tensor, doc: As in the forward op.}
      - *ids
      - &weights {name: weights, type: Tensor, doc: As in the forward op.}
      - &tokens_grad {name: out_grad, type: Tensor, doc: "[T, H]"}
    output:
      - {name: expert_out_grad, doc: Like expert_out.}
      - {name: weights_grad, doc: Like weights.}
    infer_meta: {func: moe_combine_grad, spmd_rule: {func: moe_combine_grad, param: []}}
    kernel: {func: moe_combine_grad}
    dist_kernel: moe_combine_grad

  - op: moe_experts_grad
    doc: The gradients of x and the routing weights, for any format. It computes the forward again.
    args: &experts_args
      - *x
      - *ids
      - *weights
      - *gate
      - *up
      - *down
      - *tokens_grad
      - {name: options, type: ExpertOptions}
      - {name: weight_input, type: bool, default: false, doc: As in the forward op.}
    output:
      - *x_grad
      - {name: weights_grad, doc: Like weights; 0 in a slot with id -1.}
    infer_meta: {func: moe_experts_grad, spmd_rule: {func: moe_experts_grad, param: []}}
    kernel: {func: moe_experts_grad}
    dist_kernel: moe_experts_grad

  - op: moe_experts_weight_grad
    doc: The gradients of the experts' matrices, which must hold floats. It computes the forward again.
    args: *experts_args
    output:
      - {name: gate_grad, optional: true, doc: "Like gate, unless that is absent."}
      - {name: up_grad, doc: Like up.}
      - {name: down_grad, doc: Like down.}
    infer_meta:
      func: moe_experts_weight_grad
      spmd_rule: {func: moe_experts_weight_grad, param: []}
    kernel: {func: moe_experts_weight_grad}
    dist_kernel: moe_experts_weight_grad

  - op: grouped_matmul_grad
    doc: The gradients of x and of the experts' matrices.
    args:
      - *x
      - *ids
      - {name: w, type: Weight, doc: As in the forward op.}
      - {name: out_grad, type: Tensor, doc: "[T, K, out]; a slot with id -1 is not read."}
      - *frozen
    output:
      - *x_grad
      - {name: w_grad, optional: true, doc: "Like w, unless that is quantised or frozen."}
    infer_meta: {func: grouped_matmul_grad, spmd_rule: {func: grouped_matmul_grad, param: [x]}}
    kernel: {func: grouped_matmul_grad}
    dist_kernel: grouped_matmul_grad

  - op: matmul_grad
    doc: The gradients of matmul's inputs, from the gradient of its result.
    args:
      - *x
      - {name: y, type: Weight, doc: As in the forward op.}
      - &out_grad {name: out_grad, type: Tensor, doc: In the shape of the forward's result.}
      - {name: transpose_x, type: bool, default: false, doc: As in the forward op.}
      - {name: transpose_y, type: bool, default: false, doc: As in the forward op.}
      - *frozen
    output:
      - *x_grad
      - {name: y_grad, optional: true, doc: "Like y, unless that is quantised or frozen."}
    infer_meta:
      func: matmul_grad
      spmd_rule: {func: matmul_grad, param: [x, y, transpose_x, transpose_y]}
    kernel: {func: matmul_grad}

  - op: add_grad
    doc: The gradients of add's inputs, of which it reads only the shapes.
    args: &binary_args
      - *x
      - {name: y, type: Tensor, doc: As in the forward op.}
      - *out_grad
    output: &binary_outputs
      - *x_grad
      - {name: y_grad, doc: Like y.}
    infer_meta: {func: binary_grad, spmd_rule: {func: add_grad, param: [x, y]}}
    kernel: {func: add_grad}

  - op: subtract_grad
    doc: The gradients of subtract's inputs, of which it reads only the shapes.
    args: *binary_args
    output: *binary_outputs
    infer_meta: {func: binary_grad, spmd_rule: {func: add_grad, param: [x, y]}}
    kernel: {func: subtract_grad}

  - op: multiply_grad
    doc: The gradients of multiply's inputs.
    args: *binary_args
    output: *binary_outputs
    infer_meta: {func: binary_grad, spmd_rule: {func: binary_grad, param: [x, y]}}
    kernel: {func: multiply_grad}

  - op: divide_grad
    doc: The gradients of divide's inputs.
    args: *binary_args
    output: *binary_outputs
    infer_meta: {func: binary_grad, spmd_rule: {func: binary_grad, param: [x, y]}}
    kernel: {func: divide_grad}

  - op: silu_grad
    doc: The gradient of silu's input.
    args: [*x, *out_grad]
    output: [*x_grad]
    infer_meta: {func: unary_grad, spmd_rule: {func: unary_grad, param: [x]}}
    kernel: {func: silu_grad}

  - op: swiglu_grad
    doc: The gradients of swiglu's inputs.
    args:
      - {name: gate, type: Tensor, doc: As in the forward op.}
      - {name: up, type: Tensor, doc: As in the forward op.}
      - *out_grad
    output:
      - {name: gate_grad, doc: Like gate.}
      - {name: up_grad, doc: Like up.}
    infer_meta: {func: swiglu_grad, spmd_rule: {func: swiglu_grad, param: [gate, up]}}
    kernel: {func: swiglu_grad}

  - op: softmax_grad
    doc: The gradient of softmax's input.
    args:
      - *x
      - *out_grad
      - &axis {name: axis, type: int, default: -1, doc: As in the forward op.}
    output: [*x_grad]
    infer_meta: {func: softmax_grad, spmd_rule: {func: softmax_grad, param: [x, axis]}}
    kernel: {func: softmax_grad}

  - op: rms_norm_grad
    doc: The gradients of rms_norm's inputs.
    args:
      - *x
      - {name: weight, type: "Tensor?", doc: As in the forward op.}
      - *out_grad
      - {name: epsilon, type: float, default: 1.0e-6, doc: As in the forward op.}
    output:
      - *x_grad
      - {name: weight_grad, optional: true, doc: "Like weight, unless that is absent."}
    infer_meta: {func: rms_norm_grad, spmd_rule: {func: rms_norm_grad, param: [x]}}
    kernel: {func: rms_norm_grad}

  - op: topk_grad
    doc: The gradient of topk's input, which is 0 where a value was not chosen.
    args:
      - *x
      - {name: out_grad, type: Tensor, doc: The gradient of values.}
      - {name: k, type: int, doc: As in the forward op.}
      - *axis
    output: [*x_grad]
    infer_meta: {func: topk_grad, spmd_rule: {func: topk_grad, param: [x, axis]}}
    kernel: {func: topk_grad}

  - op: sum_grad
    doc: The gradient of sum's input, of which it reads only the shape.
    args: &sum_args
      - *x
      - *out_grad
      - {name: axis, type: "int[]", default: [], doc: As in the forward op.}
      - {name: keepdim, type: bool, default: false, doc: As in the forward op.}
    output: [*x_grad]
    infer_meta: &sum_meta {func: sum_grad, spmd_rule: {func: sum_grad, param: [x, axis, keepdim]}}
    kernel: {func: sum_grad}

  - op: mean_grad
    doc: The gradient of mean's input, of which it reads only the shape.
    args: *sum_args
    output: [*x_grad]
    infer_meta: *sum_meta
    kernel: {func: mean_grad}
    dist_kernel: mean_grad

  - op: transpose_grad
    doc: The gradient of transpose's input, of which it reads only the shape.
    args:
      - *x
      - *out_grad
      - {name: perm, type: "int[]", doc: As in the forward op.}
    output: [*x_grad]
    infer_meta: {func: transpose_grad, spmd_rule: {func: transpose_grad, param: [x, perm]}}
    kernel: {func: transpose_grad}

  - op: reshape_grad
    doc: The gradient of reshape's input, of which it reads only the shape.
    args:
      - *x
      - *out_grad
      - {name: shape, type: "int[]", doc: As in the forward op.}
    output: [*x_grad]
    infer_meta: {func: reshape_grad, spmd_rule: {func: reshape_grad, param: [x, out_grad]}}
    kernel: {func: reshape_grad}
