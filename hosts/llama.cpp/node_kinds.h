// The one table of ggml's ops that we understand.
#pragma once

#include <atomic>
#include <string_view>

#include "library.h"

namespace moemesh::llama {

// clang-format off
enum class Op : uint8_t {
  Other,  ///< or one of these with a source, flag or parameter that we do not understand
  View, Reshape, Permute, Transpose,
  MulMat, Hadamard, MulMatId,
  Attention, Rope, DeltaNet, SsmScan, SsmConv,
  RmsNorm, Softmax, SumRows, Argsort,
  GetRows, SetRows, Repeat, Cont, Copy, Fill, Concat,
  Add, Mul, Div, AddId,
  Scale, Clamp, Sqr, Relu, Gelu, Silu, Tanh, Sigmoid, Softplus, Exp, Log, Abs, Ceil, Pool1d,
  Swiglu, Geglu, SwigluOai, SwigluClamp,
};
// clang-format on

inline bool is_view(Op op) { return op >= Op::View && op <= Op::Transpose; }

/// How a kind's sources meet. `a` and `b` are their values for one value of the result.
enum class Operands : uint8_t {
  None,      ///< It computes nothing, or nothing that we rely on.
  Alike,     ///< in one shape
  PerRow,    ///< b has one value for each row
  Repeated,  ///< a is repeated to the result's shape
  RowsOfB,   ///< b's row is chosen by ids
  RowsOfA,   ///< a's row is chosen by ids
  Ranked,    ///< Each row of the result orders that of a, largest first.
  Product,
  Own,  ///< Its own step says what it computes.
};

struct Step;

struct NodeKind {
  Op op;
  std::string_view name;  ///< As ggml_op_desc gives it. Numbers differ between versions.
  int sources;
  /// A mask of those that we understand. The others must be 0.
  uint32_t params;
  Operands operands;
  /// Null if we take such a node only together with others.
  std::optional<Step> (*match)(const Tensor& node) = nullptr;
  /// What we take it to compute. node_checks.cpp compares that with the host's kernel.
  float (*meaning)(float a, float b, const Tensor& node) = nullptr;
  int optional_sources = 0;  ///< after the others
};

/// The step of this node alone.
std::optional<Step> step_for(const Tensor& node);

/// Null unless the table has the node's op, and we understand all else in the node.
const NodeKind* kind_of(const Tensor& node);

enum class Trust : uint8_t { Unchecked, Agrees, Differs };

/// One for each form of each kind, such as a product with one type of weights.
std::atomic<Trust>& trust_in(const NodeKind& kind, const Tensor& node);

/// Other for a kind whose check has failed too.
Op op_of(const Tensor& node);

/// ggml passes over the branches of a graph that were not chosen.
bool is_skipped(const Tensor& node);

/// Whether ggml computes nothing for the node.
bool is_idle(const Tensor& node);

/// Whether the library can compute this MUL_MAT or MUL_MAT_ID, wherever its weights lie.
bool is_product(const Tensor& node);

/// The same, with its weights where we can read them, and not to be skipped.
bool is_reachable_product(const Tensor& node);

/// Says once for each kind why ggml keeps one of the nodes that take most of the time.
void explain_if_doubted(const Tensor& node);

}  // namespace moemesh::llama
