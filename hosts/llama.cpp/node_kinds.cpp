#include "node_kinds.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "buffers.h"
#include "ggml/layout_check.h"
#include "steps/matchers.h"

namespace moemesh::llama {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float silu(float x) { return x * sigmoid(x); }
float gelu(float x) { return x * sigmoid(1.5957691F * (x + 0.044715F * x * x * x)); }
float limited(float x, float limit) { return std::max(-limit, std::min(x, limit)); }

// A unary op's or a GLU's first parameter is its own number, which its name has told us.
constexpr uint32_t kSubtype = 1;
constexpr int kSumPrecision = 0;
constexpr int kHint = 1;
constexpr int kInputPrecision = 3;
constexpr uint32_t kPrecisions = 1 << kSumPrecision | 1 << kInputPrecision;

#define MEANS(formula)                                                                          \
  []([[maybe_unused]] float a, [[maybe_unused]] float b, [[maybe_unused]] const Tensor& node) { \
    return formula;                                                                             \
  }

// clang-format off
constexpr NodeKind kKinds[] = {
    {Op::View,        "VIEW",            1, 0b11,        Operands::None},
    {Op::Reshape,     "RESHAPE",         1, 0,           Operands::None},
    {Op::Permute,     "PERMUTE",         1, 0b1111,      Operands::None},
    {Op::Transpose,   "TRANSPOSE",       1, 0,           Operands::None},
    {Op::MulMat,      "MUL_MAT",         2, kPrecisions, Operands::Product,  match_product},
    {Op::Hadamard,    "MUL_MAT",         2, kPrecisions | 1 << kHint, Operands::Own, match_function},
    {Op::MulMatId,    "MUL_MAT_ID",      3, kPrecisions, Operands::Product,  match_product},
    {Op::Attention,   "FLASH_ATTN_EXT",  3, 0b11111,     Operands::Own,      match_attention, nullptr, 3},
    {Op::Rope,        "ROPE",            2, 0xfffe,      Operands::Own,      match_rope, nullptr, 1},
    {Op::DeltaNet,    "GATED_DELTA_NET", 6, 0b1,         Operands::Own,      match_recurrence},
    {Op::SsmScan,     "SSM_SCAN",        7, 0b1,         Operands::Own,      match_recurrence},
    {Op::SsmConv,     "SSM_CONV",        2, 0,           Operands::Own,      match_convolution},
    {Op::RmsNorm,     "RMS_NORM",        1, 0b1,         Operands::Own,      match_function},
    {Op::Softmax,     "SOFT_MAX",        1, 0b1,         Operands::Own,      match_function},
    {Op::SumRows,     "SUM_ROWS",        1, 0,           Operands::Own,      match_function},
    {Op::Argsort,     "ARGSORT",         1, 0b1,         Operands::Ranked},
    {Op::SetRows,     "SET_ROWS",        3, 0,           Operands::Own,      match_set_rows},
    {Op::Copy,        "CPY",             2, 0,           Operands::Own,      match_copy},
    {Op::Fill,        "FILL",            1, 0b1,         Operands::Own,      match_copy},
    {Op::Concat,      "CONCAT",          2, 0b1,         Operands::Own,      match_concat},
    {Op::Cont,        "CONT",            1, 0,           Operands::Alike,    match_copy,       MEANS(a)},
    {Op::GetRows,     "GET_ROWS",        2, 0,           Operands::RowsOfA,  match_get_rows,   MEANS(a)},
    {Op::Repeat,      "REPEAT",          1, 0,           Operands::Repeated, nullptr,          MEANS(a)},
    {Op::Add,         "ADD",             2, 0,           Operands::Alike,    match_arithmetic, MEANS(a + b)},
    {Op::Mul,         "MUL",             2, 0,           Operands::PerRow,   match_arithmetic, MEANS(a * b)},
    {Op::Div,         "DIV",             2, 0,           Operands::PerRow,   match_arithmetic, MEANS(a / b)},
    {Op::AddId,       "ADD_ID",          3, 0,           Operands::RowsOfB,  nullptr,          MEANS(a + b)},
    {Op::Scale,       "SCALE",           1, 0b1,         Operands::Alike,    match_arithmetic, MEANS(a * node.real(0))},
    {Op::Clamp,       "CLAMP",           1, 0b11,        Operands::Alike,    match_arithmetic, MEANS(std::max(node.real(0), std::min(a, node.real(1))))},
    {Op::Sqr,         "SQR",             1, 0,           Operands::Alike,    nullptr,          MEANS(a * a)},
    {Op::Relu,        "RELU",            1, kSubtype,    Operands::Alike,    nullptr,          MEANS(std::max(a, 0.0F))},
    {Op::Gelu,        "GELU",            1, kSubtype,    Operands::Alike,    nullptr,          MEANS(gelu(a))},
    {Op::Tanh,        "TANH",            1, kSubtype,    Operands::Alike,    nullptr,          MEANS(std::tanh(a))},
    {Op::Silu,        "SILU",            1, kSubtype,    Operands::Alike,    match_function,   MEANS(silu(a))},
    {Op::Sigmoid,     "SIGMOID",         1, kSubtype,    Operands::Alike,    match_function,   MEANS(sigmoid(a))},
    {Op::Softplus,    "SOFTPLUS",        1, kSubtype,    Operands::Alike,    match_function,   MEANS(std::log1p(std::exp(a)))},
    {Op::Swiglu,      "SWIGLU",          2, kSubtype,    Operands::Alike,    match_arithmetic, MEANS(silu(a) * b)},
    {Op::Geglu,       "GEGLU",           2, kSubtype,    Operands::Alike,    nullptr,          MEANS(gelu(a) * b)},
    {Op::SwigluClamp, "SWIGLU_CLAMP",    2, kSubtype | 0b1000, Operands::Alike, nullptr,       MEANS(silu(std::min(a, node.real(3))) * limited(b, node.real(3)))},
    {Op::SwigluOai,   "SWIGLU_OAI",      2, kSubtype | 0b1100, Operands::Alike, nullptr,       MEANS(silu(node.real(2) * std::min(a, node.real(3))) / node.real(2) * (limited(b, node.real(3)) + 1))},
    // These only make a factor that a layer divides by and multiplies back.
    {Op::Exp,         "EXP",             1, kSubtype,    Operands::None},
    {Op::Abs,         "ABS",             1, kSubtype,    Operands::None},
    {Op::Ceil,        "CEIL",            1, kSubtype,    Operands::None},
    {Op::Log,         "LOG",             1, 0,           Operands::None},
    {Op::Pool1d,      "POOL_1D",         1, 0b1111,      Operands::None},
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
  if (kind.operands == Operands::None || kind.operands == Operands::Own) return true;
  const bool has_ids = kind.op == Op::MulMatId || kind.operands == Operands::RowsOfA ||
                       kind.operands == Operands::RowsOfB;
  for (int source = kind.operands == Operands::Product ? 1 : 0; source < kind.sources; ++source) {
    const bool is_ids = has_ids && source == kind.sources - 1;
    if (node.src.at(source)->type != (is_ids ? ggml::kInt32 : ggml::kFloat32)) return false;
  }
  return node.type == (kind.operands == Operands::Ranked ? ggml::kInt32 : ggml::kFloat32);
}

constexpr size_t kMostForms = 256;

/// Tells apart the forms of a kind that may have changed their meaning alone.
size_t form_of(const NodeKind& kind, const Tensor& node) {
  const auto bits = [](auto... flags) {
    size_t form = 0;
    return ((form = 2 * form + (flags ? 1 : 0)), ...);
  };
  switch (kind.op) {
    case Op::MulMat:
    case Op::MulMatId:
      return node.src[0]->type;
    case Op::Attention:
      return bits(node.src[3], node.src[4], node.src[5], node.params[1], node.params[2]);
    case Op::Rope:
      return node.params[2] * 4 + bits(node.src[2], node.params[7], node.params[15]);
    case Op::DeltaNet:
    case Op::SsmScan:
      return bits(node.src[3]->ne[0] > 1, node.params[0] > 1);
    case Op::Concat:
      return node.params[0];
    default:
      return 0;
  }
}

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
    const bool is_optional =
        source >= kind.sources && source < kind.sources + kind.optional_sources;
    if (!is_optional && (node.src.at(source) != nullptr) != (source < kind.sources))
      return "source";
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
  constexpr int32_t kIsHadamard = 1;
  const NodeKind* kind = kind_named_by(node);
  if (kind != nullptr && kind->op == Op::MulMat && node.params[kHint] == kIsHadamard) ++kind;
  if (kind == nullptr || unknown_part(*kind, node) != nullptr) return nullptr;
  const Op op = kind->op;
  const bool is_a_view = is_view(op) || op == Op::SetRows || op == Op::Copy;
  if (op != Op::Fill && is_a_view != (node.view_src != nullptr)) return nullptr;
  return has_known_types(*kind, node) ? kind : nullptr;
}

std::optional<Step> step_for(const Tensor& node) {
  const NodeKind* kind = kind_of(node);
  return kind != nullptr && kind->match != nullptr ? kind->match(node) : std::nullopt;
}

void explain_if_doubted(const Tensor& node) {
  static std::array<std::atomic<bool>, std::size(kKinds)> is_explained;
  const NodeKind* kind = kind_named_by(node);
  const bool is_heavy = kind != nullptr && kind->op >= Op::MulMat && kind->op <= Op::SsmConv;
  if (!is_heavy || (kind->operands == Operands::Product && !can_be_weights(*node.src[0]))) return;
  const char* part = unknown_part(*kind, node);
  if (part == nullptr || is_explained.at(kind - kKinds).exchange(true)) return;
  std::fprintf(stderr, "moemesh: ggml keeps %s: it has a %s that we do not know\n",
               kind->name.data(), part);
}

std::atomic<Trust>& trust_in(const NodeKind& kind, const Tensor& node) {
  static std::array<std::array<std::atomic<Trust>, kMostForms>, std::size(kKinds)> trust;
  return trust.at(&kind - kKinds).at(std::min(form_of(kind, node), kMostForms - 1));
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
  return weight.ne[2] == 1 || weight.ne[2] == node.ne[2];
}

bool is_reachable_product(const Tensor& node) {
  return is_product(node) && !is_skipped(node) && is_reachable(*node.src[0]);
}

}  // namespace moemesh::llama
