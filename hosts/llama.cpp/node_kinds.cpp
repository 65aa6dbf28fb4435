#include "node_kinds.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "buffers.h"
#include "ggml/layout_check.h"

namespace moemesh::llama {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float silu(float x) { return x * sigmoid(x); }
float gelu(float x) { return x * sigmoid(1.5957691F * (x + 0.044715F * x * x * x)); }
float limited(float x, float limit) { return std::max(-limit, std::min(x, limit)); }

// A unary op's or a GLU's first parameter is its own number, which its name has told us.
constexpr uint32_t kSubtype = 1;
constexpr int kSumPrecision = 0;
constexpr int kInputPrecision = 3;
constexpr uint32_t kPrecisions = 1 << kSumPrecision | 1 << kInputPrecision;

#define MEANS(formula)                                                                          \
  []([[maybe_unused]] float a, [[maybe_unused]] float b, [[maybe_unused]] const Tensor& node) { \
    return formula;                                                                             \
  }

// clang-format off
constexpr NodeKind kKinds[] = {
    {Op::View,        "VIEW",         1, Operands::None,     nullptr, 0b11},
    {Op::Reshape,     "RESHAPE",      1, Operands::None},
    {Op::Permute,     "PERMUTE",      1, Operands::None,     nullptr, 0b1111},
    {Op::Transpose,   "TRANSPOSE",    1, Operands::None},
    {Op::MulMat,      "MUL_MAT",      2, Operands::Product,  nullptr, kPrecisions},
    {Op::MulMatId,    "MUL_MAT_ID",   3, Operands::Product,  nullptr, kPrecisions},
    {Op::Add,         "ADD",          2, Operands::Alike,    MEANS(a + b)},
    {Op::Mul,         "MUL",          2, Operands::PerRow,   MEANS(a * b)},
    {Op::Div,         "DIV",          2, Operands::PerRow,   MEANS(a / b)},
    {Op::AddId,       "ADD_ID",       3, Operands::RowsOfB,  MEANS(a + b)},
    {Op::GetRows,     "GET_ROWS",     2, Operands::RowsOfA,  MEANS(a)},
    {Op::Repeat,      "REPEAT",       1, Operands::Repeated, MEANS(a)},
    {Op::Cont,        "CONT",         1, Operands::Alike,    MEANS(a)},
    {Op::Scale,       "SCALE",        1, Operands::Alike,    MEANS(a * node.real(0)), 0b1},
    {Op::Clamp,       "CLAMP",        1, Operands::Alike,    MEANS(std::max(node.real(0), std::min(a, node.real(1)))), 0b11},
    {Op::Sqr,         "SQR",          1, Operands::Alike,    MEANS(a * a)},
    {Op::Relu,        "RELU",         1, Operands::Alike,    MEANS(std::max(a, 0.0F)), kSubtype},
    {Op::Gelu,        "GELU",         1, Operands::Alike,    MEANS(gelu(a)), kSubtype},
    {Op::Silu,        "SILU",         1, Operands::Alike,    MEANS(silu(a)), kSubtype},
    {Op::Tanh,        "TANH",         1, Operands::Alike,    MEANS(std::tanh(a)), kSubtype},
    {Op::Sigmoid,     "SIGMOID",      1, Operands::Alike,    MEANS(sigmoid(a)), kSubtype},
    {Op::Swiglu,      "SWIGLU",       2, Operands::Alike,    MEANS(silu(a) * b), kSubtype},
    {Op::Geglu,       "GEGLU",        2, Operands::Alike,    MEANS(gelu(a) * b), kSubtype},
    {Op::SwigluClamp, "SWIGLU_CLAMP", 2, Operands::Alike,    MEANS(silu(std::min(a, node.real(3))) * limited(b, node.real(3))), kSubtype | 0b1000},
    {Op::SwigluOai,   "SWIGLU_OAI",   2, Operands::Alike,    MEANS(silu(node.real(2) * std::min(a, node.real(3))) / node.real(2) * (limited(b, node.real(3)) + 1)), kSubtype | 0b1100},
    // These only make a factor that a layer divides by and multiplies back.
    {Op::Exp,         "EXP",          1, Operands::None,     nullptr, kSubtype},
    {Op::Abs,         "ABS",          1, Operands::None,     nullptr, kSubtype},
    {Op::Ceil,        "CEIL",         1, Operands::None,     nullptr, kSubtype},
    {Op::Log,         "LOG",          1, Operands::None},
    {Op::Pool1d,      "POOL_1D",      1, Operands::None,     nullptr, 0b1111},
};
// clang-format on
#undef MEANS

/// We sum in float32, which any request allows, and round activations to 8 bits.
bool allows_our_precision(const Tensor& product) {
  constexpr std::array kSums = {0, 1, 10, 15, 20};
  constexpr std::array kInputs = {0, 30, 40};
  return std::ranges::count(kSums, product.params[kSumPrecision]) > 0 &&
         std::ranges::count(kInputs, product.params[kInputPrecision]) > 0;
}

bool has_known_types(const NodeKind& kind, const Tensor& node) {
  if (kind.operands == Operands::None) return true;
  const bool has_ids = kind.op == Op::MulMatId || kind.operands == Operands::RowsOfA ||
                       kind.operands == Operands::RowsOfB;
  for (int source = kind.operands == Operands::Product ? 1 : 0; source < kind.sources; ++source) {
    const bool is_ids = has_ids && source == kind.sources - 1;
    if (node.src.at(source)->type != (is_ids ? ggml::kInt32 : ggml::kFloat32)) return false;
  }
  return node.type == ggml::kFloat32;
}

bool is_view(Op op) { return op >= Op::View && op <= Op::Transpose; }

const NodeKind* kind_named_by(const Tensor& node) {
  // The names are the host's literals, so each is looked up once.
  thread_local std::array<std::pair<const char*, const NodeKind*>, 256> known;
  const char* name = ggml::op_desc(&node);
  auto& [last_name, kind] = known.at(reinterpret_cast<uintptr_t>(name) % 251);
  if (std::exchange(last_name, name) == name) return kind;
  kind = std::ranges::find(kKinds, name, &NodeKind::name);
  return kind = kind == std::end(kKinds) ? nullptr : kind;
}

/// What we do not understand in a node of that kind, or null.
const char* unknown_part(const NodeKind& kind, const Tensor& node) {
  for (int source = 0; source < std::ssize(node.src); ++source) {
    if ((node.src.at(source) != nullptr) != (source < kind.sources)) return "source";
  }
  for (size_t param = 0; param < node.params.size(); ++param) {
    if (node.params.at(param) != 0 && (kind.params >> param & 1) == 0) return "parameter";
  }
  if ((node.flags & ~(ggml::kInputFlag | ggml::kOutputFlag | ggml::compute_flag)) != 0)
    return "flag";
  if (kind.operands == Operands::Product && !allows_our_precision(node)) return "precision";
  return nullptr;
}

}  // namespace

const NodeKind* kind_of(const Tensor& node) {
  const NodeKind* kind = kind_named_by(node);
  if (kind == nullptr || unknown_part(*kind, node) != nullptr) return nullptr;
  const bool is_in_place = node.view_src != nullptr && !is_view(kind->op);
  return !is_in_place && has_known_types(*kind, node) ? kind : nullptr;
}

void explain_if_doubted(const Tensor& node) {
  static std::array<std::atomic<bool>, std::size(kKinds)> is_explained;
  const NodeKind* kind = kind_named_by(node);
  if (kind == nullptr || kind->operands != Operands::Product || !can_be_weights(*node.src[0]) ||
      node.src[0]->type == ggml::kFloat32) {
    return;
  }
  const char* part = unknown_part(*kind, node);
  if (part == nullptr || is_explained.at(kind - kKinds).exchange(true)) return;
  std::fprintf(stderr, "moemesh: ggml keeps %s: it has a %s that we do not know\n",
               kind->name.data(), part);
}

std::atomic<Trust>& trust_in(const NodeKind& kind, const Tensor& node) {
  static std::array<std::array<std::atomic<Trust>, kMostTypes>, std::size(kKinds)> trust;
  const int32_t type = kind.operands == Operands::Product ? node.src[0]->type : 0;
  return trust.at(&kind - kKinds).at(std::min(type, kMostTypes - 1));
}

Op op_of(const Tensor& node) {
  const NodeKind* kind = kind_of(node);
  return kind == nullptr || trust_in(*kind, node) == Trust::Differs ? Op::Other : kind->op;
}

bool is_skipped(const Tensor& node) {
  return (node.flags & ggml::compute_flag) != ggml::compute_flag;
}

bool is_idle(const Tensor& node) {
  return node.op == 0 || is_skipped(node) || is_view(op_of(node));
}

bool is_product(const Tensor& node) {
  const Op op = op_of(node);
  if ((op != Op::MulMat && op != Op::MulMatId) || !can_be_weights(*node.src[0])) return false;
  const Tensor& weight = *node.src[0];
  if (op == Op::MulMatId) {
    // ggml cannot tell a stack of one expert from a matrix.
    const int64_t rows_per_token = node.src[1]->ne[1];
    return weight.ne[2] > 1 && (rows_per_token == 1 || rows_per_token == node.src[2]->ne[0]);
  }
  // A float32 matrix is a router, whose ties ggml should break.
  return weight.ne[2] == 1 && weight.type != ggml::kFloat32;
}

bool is_reachable_product(const Tensor& node) {
  return is_product(node) && !is_skipped(node) && is_reachable(*node.src[0]);
}

}  // namespace moemesh::llama
