#include "node_checks.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <string>
#include <vector>

#include "translation.h"
#include "weight_store.h"

namespace moemesh::llama {
namespace {

constexpr int64_t kWidth = 32;
constexpr int64_t kSlots = 2;
constexpr int64_t kTokens = 3;
constexpr int64_t kExperts = 2;
constexpr std::array<int32_t, kSlots* kTokens> kIds = {1, 0, 0, 1, 1, 1};

float value_at(const Tensor& tensor, int64_t column, int64_t row, int64_t token) {
  const auto& [columns, rows, tokens, batches] = tensor.ne;
  return static_cast<float*>(
      tensor.data)[column % columns + columns * (row % rows + rows * (token % tokens))];
}

/// A node with the op and parameters of a real one, on small tensors of its own.
class Sample {
 public:
  Sample(const NodeKind& kind, const Tensor& real) : kind_(kind) {
    std::array<Tensor*, 3> sources{};
    if (kind.operands == Operands::Product) {
      const bool has_ids = kind.op == Op::MulMatId;
      Tensor* weights = middle_rows(*real.src[0], has_ids ? kExperts : 1);
      const int64_t tokens = has_ids ? kTokens : 1;
      sources = {weights, floats(weights->ne[0], kSlots, tokens), has_ids ? ids() : nullptr};
      node_ = floats(weights->ne[1], kSlots, tokens);
    } else {
      sources = elementwise_sources();
      node_ = floats(kWidth, kSlots, kTokens);
    }
    std::copy_n(sources.begin(), kind.sources, node_->src.begin());
    node_->op = real.op;
    node_->params = real.params;
    node_->flags = real.flags;
  }

  [[nodiscard]] Tensor* node() const { return node_; }

  [[nodiscard]] std::vector<float> values() const {
    const auto* first = static_cast<const float*>(node_->data);
    return {first, first + node_->count()};
  }

  /// Writes what we would make of the node.
  void compute_ours() const {
    if (kind_.operands == Operands::Product) {
      const OwnedContext context = create_context();
      Calls calls = Calls::at_once(context.get());
      return translate(Step{0, 0, node_, Product{}}, calls);
    }
    auto* result = static_cast<float*>(node_->data);
    for (int64_t slot = 0; slot < kSlots * kTokens; ++slot) {
      const auto operand = [&](int source, Operands chooses_row, int64_t column) {
        const int64_t row = kind_.operands == chooses_row ? kIds.at(slot) : slot % kSlots;
        return value_at(*node_->src.at(source), column, row, slot / kSlots);
      };
      const bool has_b = kind_.sources > 1 && kind_.operands != Operands::RowsOfA;
      for (int64_t column = 0; column < kWidth; ++column) {
        *result++ = kind_.meaning(operand(0, Operands::RowsOfA, column),
                                  has_b ? operand(1, Operands::RowsOfB, column) : 0, *node_);
      }
    }
  }

 private:
  std::array<Tensor*, 3> elementwise_sources() {
    switch (kind_.operands) {
      case Operands::PerRow:
        return {floats(kWidth, kSlots, kTokens), floats(1, kSlots, kTokens)};
      case Operands::Repeated:
        return {floats(kWidth, 1, kTokens)};
      case Operands::RowsOfA:
        return {floats(kWidth, kExperts, kTokens), ids()};
      case Operands::RowsOfB:
        return {floats(kWidth, kSlots, kTokens), floats(kWidth, kExperts, 1), ids()};
      default:
        return {floats(kWidth, kSlots, kTokens), floats(kWidth, kSlots, kTokens)};
    }
  }

  Tensor* blank(int32_t type, int64_t columns, int64_t rows, int64_t matrices, size_t item_bytes) {
    struct alignas(64) Line {
      std::array<char, 64> bytes;
    };
    Tensor& tensor = tensors_.emplace_back();
    const size_t row_bytes = ggml::row_size(type, columns);
    tensor.type = type;
    tensor.ne = {columns, rows, matrices, 1};
    tensor.nb = {item_bytes, row_bytes, row_bytes * rows, row_bytes * rows * matrices};
    tensor.data =
        memory_.emplace_back(std::make_shared<Line[]>(tensor.nb[3] / sizeof(Line) + 1)).get();
    return &tensor;
  }

  /// Up to 12 either way, which is beyond the models' clamps.
  Tensor* floats(int64_t columns, int64_t rows, int64_t matrices) {
    Tensor* tensor = blank(ggml::kFloat32, columns, rows, matrices, sizeof(float));
    std::generate_n(static_cast<float*>(tensor->data), tensor->count(), [&] {
      ++drawn_;
      return static_cast<float>(12 * std::sin(drawn_ * drawn_));
    });
    return tensor;
  }

  Tensor* ids() {
    Tensor* tensor = blank(ggml::kInt32, kSlots, kTokens, 1, sizeof(int32_t));
    std::ranges::copy(kIds, static_cast<int32_t*>(tensor->data));
    return tensor;
  }

  /// The model's own blocks, since we cannot make valid ones of every type. A matrix may begin or
  /// end with rows of zeros.
  Tensor* middle_rows(const Tensor& weights, int64_t matrices) {
    Tensor* part = blank(weights.type, weights.ne[0], std::min(weights.ne[1], kWidth), matrices,
                         weights.nb[0]);
    const size_t skipped = (weights.ne[1] - part->ne[1]) / 2 * weights.nb[1];
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      weight_store().read(weights, matrix * weights.nb[2] + skipped,
                          static_cast<char*>(part->data) + matrix * part->nb[2], part->nb[2]);
    }
    return part;
  }

  const NodeKind& kind_;
  std::deque<Tensor> tensors_;
  std::vector<std::shared_ptr<void>> memory_;
  double drawn_ = 0;
  Tensor* node_;
};

bool are_close(const NodeKind& kind, const std::vector<float>& ours,
               const std::vector<float>& theirs) {
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < ours.size(); ++index) {
    if (!std::isfinite(ours[index]) && !std::isfinite(theirs[index])) continue;
    error += std::pow(double{ours[index]} - theirs[index], 2);
    size += std::pow(double{ours[index]}, 2);
  }
  // Both sides round a product's activations to 8 bits, and ggml takes GELU from float16.
  const double tolerance = kind.operands == Operands::Product ? 0.03 : 0.002;
  return std::sqrt(error) <= tolerance * std::sqrt(size);
}

}  // namespace

bool passes_check(const Tensor& node, const ggml::Compute& compute) {
  const NodeKind* known = kind_of(node);
  if (known == nullptr || known->operands == Operands::None) return true;
  const NodeKind& kind = *known;
  if (trust_in(kind, node) != Trust::Unchecked) return trust_in(kind, node) == Trust::Agrees;
  std::string subject = "ggml keeps " + std::string(kind.name);
  if (kind.operands == Operands::Product)
    subject += std::string(" in ") + ggml::type_name(node.src[0]->type);
  const bool agrees = succeeds(subject.c_str(), [&] {
    const Sample sample(kind, node);
    const ggml::OwnedContext context = ggml::make_context(0, 1);
    ggml::Graph* graph = ggml::new_graph_custom(context.get(), 1, false);
    ggml::graph_add_node(graph, sample.node());
    if (compute(graph) == ggml::kFailed) throw std::runtime_error("its own kernel fails");
    const std::vector<float> theirs = sample.values();
    sample.compute_ours();
    if (!are_close(kind, sample.values(), theirs))
      throw std::runtime_error("its own kernel gives other results than we expect");
  });
  trust_in(kind, node) = agrees ? Trust::Agrees : Trust::Differs;
  return agrees;
}

}  // namespace moemesh::llama
