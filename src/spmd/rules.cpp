// The sharding rules that `spmd_rule` names in the YAML. Their arguments have been checked.
#include "spmd/rules.h"

#include <algorithm>

#include "core/check.h"

namespace moemesh::spmd::rules {
namespace {

/// Letters for the last `count` of `total` dims that have no name of their own. They lie outside
/// ASCII, so none is a named one.
std::string plain_letters(int count, int total) {
  constexpr int kFirst = 128;
  if (total > kFirst) fail("a DistTensor may have at most {} dims; got {}", kFirst, total);
  std::string letters;
  for (int dim = total - count; dim < total; ++dim) letters += static_cast<char>(kFirst + dim);
  return letters;
}

std::string letters_of(const Tensor& tensor) { return plain_letters(tensor.ndim(), tensor.ndim()); }

std::string all_but_last(const std::string& letters) {
  return letters.substr(0, std::max<size_t>(letters.size(), 1) - 1);
}

size_t from_front(int64_t axis, const Tensor& tensor) {
  return static_cast<size_t>(axis < 0 ? axis + tensor.ndim() : axis);
}

Signature choosing(Signature signature) {
  signature.chooses = true;
  return signature;
}

Signature along_axis(const Tensor& x, int64_t axis, size_t outputs) {
  std::string letters = letters_of(x);
  letters[from_front(axis, x)] = kWhole;
  return {.inputs = {letters}, .outputs = std::vector(outputs, letters)};
}

Shape reshaped_sizes(const Tensor& x, Shape shape) {
  int64_t known = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 0) shape[dim] = x.shape()[dim];
    if (shape[dim] > 0) known *= shape[dim];
  }
  std::replace(shape.begin(), shape.end(), int64_t{-1}, x.numel() / known);
  return shape;
}

/// t tokens, k slots, e experts, i their width. `weights` holds the routing weights' letters, if
/// the op takes any.
Signature experts_signature(const std::vector<std::string>& weights, std::string output) {
  Signature signature{.inputs = {"t.", "tk"}, .outputs = {std::move(output)}, .batch = "t"};
  for (const std::string& letters : weights) signature.inputs.push_back(letters);
  for (const char* letters : {"ei.", "ei.", "e.i", "ei", "ei", "e."}) {
    signature.inputs.emplace_back(letters);
  }
  signature.addend = {.input = static_cast<int>(signature.inputs.size()) - 1, .letter = 'i'};
  signature.inputs.insert(signature.inputs.end(), {"e", "e", "e"});
  signature.exchange = "te";
  return signature;
}

/// The signature of an op that takes the first `tensors` of the forward's inputs, out_grad and then
/// the others, and gives the gradients of `inputs`. Each gradient has its input's letters, and so
/// is Partial along those that the input lacks. No terms pass, since gradients come back reduced.
Signature gradients(Signature forward, int tensors, const std::vector<int>& inputs) {
  Signature signature = std::move(forward);
  const std::string result = signature.outputs.back();
  signature.inputs.resize(std::max<size_t>(signature.inputs.size(), tensors));
  signature.outputs.clear();
  for (const int input : inputs) signature.outputs.push_back(signature.inputs[input]);
  signature.inputs.insert(signature.inputs.begin() + tensors, result);
  signature.linear.clear();
  if (signature.addend) ++signature.addend->input;
  signature.paddle.follower = tensors;
  signature.paddle.keeps_partial = false;
  return signature;
}

/// For a forward op that is linear in all its `tensors` together.
Signature gradients_from_shapes(Signature forward, const std::vector<int>& tensors) {
  Signature signature = gradients(std::move(forward), static_cast<int>(tensors.size()), tensors);
  signature.unread = tensors;
  return signature;
}

/// The inputs `shared` have `groups` indices along h, where the others have `heads`. All ranks can
/// read a single group.
Signature in_groups(Signature signature, int64_t heads, int64_t groups,
                    const std::vector<int>& shared) {
  if (groups > 1) signature.group = {'h', heads / groups, {}};
  for (int input = 0; input < std::ssize(signature.inputs); ++input) {
    if (std::ranges::count(shared, input) == 0) {
      signature.group.inputs.push_back(input);
    } else if (groups == 1) {
      signature.inputs[input].clear();
    }
  }
  return signature;
}

}  // namespace

Signature unary(const Tensor& x) { return {.inputs = {letters_of(x)}, .outputs = {letters_of(x)}}; }

Signature binary(const Tensor& x, const Tensor& y) {
  const int ndim = std::max(x.ndim(), y.ndim());
  const std::string out = plain_letters(ndim, ndim);
  return {.inputs = {plain_letters(x.ndim(), ndim), plain_letters(y.ndim(), ndim)},
          .outputs = {out},
          .batch = all_but_last(out),
          .broadcasts = true};
}

Signature add(const Tensor& x, const Tensor& y) {
  Signature signature = binary(x, y);
  signature.linear = {{0, 1}};
  return signature;
}

Signature multiply(const Tensor& x, const Tensor& y) {
  Signature signature = binary(x, y);
  signature.factors = {0, 1};
  return signature;
}

Signature swiglu(const Tensor& gate, const Tensor& up) { return binary(gate, up); }

Signature softmax(const Tensor& x, int64_t axis) { return along_axis(x, axis, 1); }

Signature rms_norm(const Tensor& x) { return along_axis(x, -1, 1); }

Signature topk(const Tensor& x, int64_t axis) { return choosing(along_axis(x, axis, 2)); }

Signature sum(const Tensor& x, const std::vector<int64_t>& axis, bool keepdim) {
  std::string out = axis.empty() ? std::string(x.ndim(), kWhole) : letters_of(x);
  for (const int64_t summed : axis) out[from_front(summed, x)] = kWhole;
  if (!keepdim) std::erase(out, kWhole);
  return {.inputs = {letters_of(x)}, .outputs = {out}, .linear = {{0}}};
}

Signature transpose(const Tensor& x, const std::vector<int64_t>& perm) {
  const std::string in = letters_of(x);
  std::string out;
  for (const int64_t dim : perm) out += in[from_front(dim, x)];
  return {.inputs = {in}, .outputs = {out}, .linear = {{0}}, .paddle = {.keeps_partial = true}};
}

/// Both shapes fall into the shortest runs of equal product. Only a run's first dim can be split.
Signature reshape(const Tensor& x, const std::vector<int64_t>& shape) {
  Signature signature{.inputs = {std::string(x.ndim(), kWhole)},
                      .outputs = {std::string(shape.size(), kWhole)},
                      .linear = {{0}},
                      .paddle = {.keeps_partial = true}};
  if (x.numel() == 0) return signature;
  const std::string letters = letters_of(x);
  const Dims& before = x.shape();
  const Shape after = reshaped_sizes(x, shape);
  for (size_t in = 0, out = 0; in < before.size() && out < after.size();) {
    if ((before[in] == 1) != (after[out] == 1)) {
      ++(before[in] == 1 ? in : out);
      continue;
    }
    Signature::Run run{letters[in], 1, 1};
    signature.inputs[0][in] = signature.outputs[0][out] = run.letter;
    const int64_t first_in = before[in++];
    const int64_t first_out = after[out++];
    while (first_in * run.span_in != first_out * run.span_out) {
      if (first_in * run.span_in < first_out * run.span_out) {
        run.span_in *= before[in++];
      } else {
        run.span_out *= after[out++];
      }
    }
    signature.runs.push_back(run);
  }
  return signature;
}

Signature matmul(const Tensor& x, const Tensor& y, bool transpose_x, bool transpose_y) {
  const int batch_dims = std::max({x.ndim(), y.ndim(), 2}) - 2;
  const std::string batch = plain_letters(batch_dims, batch_dims);
  Signature signature{.outputs = {batch}, .batch = batch + 'm', .broadcasts = true};
  const auto add_operand = [&](const Tensor& operand, std::string matrix, char kept, bool swap) {
    if (operand.ndim() == 1) return signature.inputs.push_back("k");
    if (swap) {
      std::swap(matrix[0], matrix[1]);
      signature.paddle.transposed.push_back(static_cast<int>(signature.inputs.size()));
    }
    signature.inputs.push_back(plain_letters(operand.ndim() - 2, batch_dims) + matrix);
    signature.outputs[0] += kept;
  };
  add_operand(x, "mk", 'm', transpose_x);
  add_operand(y, "kn", 'n', transpose_y);
  return signature;
}

Signature moe_routing_topk() {
  return choosing({.inputs = {"t."}, .outputs = {"t.", "t."}, .batch = "t"});
}

Signature moe_expert_ffn() { return experts_signature({}, "tk."); }

/// The one product that passes terms, which are K times the size of its result. It computes in
/// float32, and its dist_kernel sees to weights that are not finite.
Signature moe_combine() {
  return {.inputs = {"tkh", "tk", "tk"}, .outputs = {"th"}, .linear = {{0}}, .batch = "t"};
}

Signature moe_experts() { return experts_signature({"tk"}, "t."); }

/// A slot's result comes from the one rank that holds its expert, so the ranks' results add up.
Signature grouped_matmul(const Tensor& x) {
  return {.inputs = {x.ndim() == 3 ? "tki" : "ti", "tk", "eoi"}, .outputs = {"tko"}, .batch = "t"};
}

Signature attention(const Tensor& q, const Tensor& k, const Tensor& mask, bool causal) {
  // A causal token's place in the batch counts.
  const std::string t(1, causal ? kWhole : 't');
  const std::string mask_letters = (mask.defined() && mask.ndim() == 3 ? "h" : "") + t;
  return in_groups({.inputs = {t + "h", ".h", ".h", mask_letters, "h", "", "h"},
                    .outputs = {t + "h"},
                    .batch = "t"},
                   q.size(1), k.size(1), {1, 2});
}

Signature rope(const Tensor& x, const Tensor& positions) {
  const std::string letters = plain_letters(x.ndim() - 3, x.ndim()) + "th.";
  return {
      .inputs = {letters, positions.ndim() == 1 ? "t" : ".t"}, .outputs = {letters}, .batch = "t"};
}

Signature take_rows(const Tensor& table) {
  const std::string row = letters_of(table).substr(1);
  return {.inputs = {kWhole + row, "t"}, .outputs = {'t' + row}, .batch = "t"};
}

Signature set_rows(const Tensor& table) {
  const std::string letters = kWhole + letters_of(table).substr(1);
  return {.inputs = {letters, "", letters}, .outputs = {letters}};
}

Signature causal_conv() { return {.inputs = {"..c", "c", ".c"}, .outputs = {"..c", ".c"}}; }

/// The rows of a state are independent, so ranks may split them where they cannot split heads.
Signature gated_delta_net(const Tensor& q, const Tensor& v, bool tiled) {
  if (tiled && q.size(2) != 1 && q.size(2) != v.size(2)) {
    return {.inputs = {"..h", "..h", "..hv", "..h", "..h", ".hv"},
            .outputs = {"..hv", ".hv"},
            .tiles = {'h', q.size(2), {0, 1}}};
  }
  return in_groups(
      {.inputs = {"..h", "..h", "..hv", "..h", "..h", ".hv"}, .outputs = {"..hv", ".hv"}},
      v.size(2), q.size(2), {0, 1});
}

Signature ssm_scan(const Tensor& x, const Tensor& b) {
  return in_groups(
      {.inputs = {"..hp", "..h", "h", "..h", "..h", ".hp"}, .outputs = {"..hp", ".hp"}}, x.size(2),
      b.size(2), {3, 4});
}

Signature moe_routing_topk_grad() { return gradients(moe_routing_topk(), 2, {0, 1}); }

Signature moe_expert_ffn_grad() { return gradients(moe_expert_ffn(), 5, {0, 2, 3, 4}); }

Signature moe_combine_grad() { return gradients(moe_combine(), 3, {0, 2}); }

Signature moe_experts_grad() { return gradients(moe_experts(), 6, {0, 2}); }

Signature moe_experts_weight_grad() { return gradients(moe_experts(), 6, {3, 4, 5}); }

Signature grouped_matmul_grad(const Tensor& x) { return gradients(grouped_matmul(x), 3, {0, 2}); }

Signature matmul_grad(const Tensor& x, const Tensor& y, bool transpose_x, bool transpose_y) {
  return gradients(matmul(x, y, transpose_x, transpose_y), 2, {0, 1});
}

Signature unary_grad(const Tensor& x) { return gradients(unary(x), 1, {0}); }

Signature add_grad(const Tensor& x, const Tensor& y) {
  return gradients_from_shapes(add(x, y), {0, 1});
}

Signature binary_grad(const Tensor& x, const Tensor& y) {
  return gradients(binary(x, y), 2, {0, 1});
}

Signature swiglu_grad(const Tensor& gate, const Tensor& up) { return binary_grad(gate, up); }

Signature softmax_grad(const Tensor& x, int64_t axis) {
  return gradients(softmax(x, axis), 1, {0});
}

Signature topk_grad(const Tensor& x, int64_t axis) { return gradients(topk(x, axis), 1, {0}); }

Signature rms_norm_grad(const Tensor& x) { return gradients(rms_norm(x), 2, {0, 1}); }

Signature sum_grad(const Tensor& x, const std::vector<int64_t>& axis, bool keepdim) {
  return gradients_from_shapes(sum(x, axis, keepdim), {0});
}

Signature transpose_grad(const Tensor& x, const std::vector<int64_t>& perm) {
  return gradients_from_shapes(transpose(x, perm), {0});
}

/// The reshape back, after an input that has the result's letters.
Signature reshape_grad(const Tensor& x, const Tensor& out_grad) {
  Signature signature = reshape(out_grad, x.shape());
  signature.inputs.insert(signature.inputs.begin(), signature.outputs[0]);
  signature.linear.clear();
  signature.unread = {0};
  signature.paddle = {.follower = 0};
  return signature;
}

}  // namespace moemesh::spmd::rules
