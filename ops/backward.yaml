# The ops that `backward:` in ops.yaml points to. An output named <input>_grad is the gradient of
# that input, and comes back in its placements.

ops:
  - op: matmul_grad
    doc: The gradients of matmul's inputs, from the gradient of its result.
    args:
      - {name: x, type: Tensor, doc: As given to matmul.}
      - {name: y, type: Tensor, doc: "As given to matmul, but neither packed nor quantised."}
      - {name: out_grad, type: Tensor, doc: In the shape of matmul's result.}
      - {name: transpose_x, type: bool, default: false, doc: As given to matmul.}
      - {name: transpose_y, type: bool, default: false, doc: As given to matmul.}
    output:
      - {name: x_grad, doc: Like x.}
      - {name: y_grad, doc: Like y.}
    infer_meta:
      func: matmul_grad
      spmd_rule: {func: matmul_grad, param: [x, y, transpose_x, transpose_y]}
    kernel: {func: matmul_grad}
