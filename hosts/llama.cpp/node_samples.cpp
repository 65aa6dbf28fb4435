#include "node_samples.h"

#include <algorithm>
#include <cmath>

#include "weight_store.h"

namespace moemesh::llama {
namespace {

constexpr int64_t kWidth = 32;
constexpr int64_t kSlots = 2;
constexpr int64_t kTokens = 3;
constexpr int64_t kExperts = 2;
constexpr std::array<int64_t, 4> kRows = {kWidth, kSlots, kTokens, 1};

}  // namespace

Sample::Sample(const NodeKind& kind, const Tensor& real) {
  const Sources sources = make_tensors(kind, real);
  for (size_t place = 0; place < sources.size(); ++place) {
    if (real.src.at(place) != nullptr) node_->src.at(place) = sources.at(place);
  }
  node_->op = real.op;
  node_->params = real.params;
  node_->flags = real.flags;
}

std::vector<float> Sample::values() const {
  const auto* reals = static_cast<const float*>(node_->data);
  const auto* integers = static_cast<const int32_t*>(node_->data);
  if (node_->type == ggml::kInt32) return {integers, integers + node_->count()};
  return {reals, reals + node_->count()};
}

Sample::Sources Sample::make_tensors(const NodeKind& kind, const Tensor& real) {
  if (kind.operands == Operands::Own) return make_for_own_step(kind.op, real);
  Tensor* ids = integers({kSlots, kTokens, 1, 1}, kExperts);
  if (kind.operands == Operands::Product) {
    const bool has_ids = kind.op == Op::MulMatId;
    Tensor* weights = middle_rows(*real.src[0], has_ids ? kExperts : 1);
    const int64_t tokens = has_ids ? kTokens : 1;
    node_ = floats({weights->ne[1], kSlots, tokens, 1});
    return {weights, floats({weights->ne[0], kSlots, tokens, 1}), ids};
  }
  node_ = kind.operands == Operands::Ranked ? blank(ggml::kInt32, kRows) : floats(kRows);
  switch (kind.operands) {
    case Operands::PerRow:
      return {floats(kRows), floats({1, kSlots, kTokens, 1})};
    case Operands::Repeated:
      return {floats({kWidth, 1, kTokens, 1})};
    case Operands::RowsOfA:
      return {floats({kWidth, kExperts, kTokens, 1}), ids};
    case Operands::RowsOfB:
      return {floats(kRows), floats({kWidth, kExperts, 1, 1}), ids};
    default:
      return {floats(kRows), floats(kRows)};
  }
}

Sample::Sources Sample::make_for_own_step(Op op, const Tensor& real) {
  switch (op) {
    case Op::Attention:
      return make_attention(real);
    case Op::DeltaNet:
    case Op::SsmScan:
      return make_recurrence(op, real);
    case Op::Rope: {
      const Shape shape = {real.ne[0], kSlots, kTokens, 1};
      node_ = floats(shape);
      return {floats(shape), integers({real.src[1]->ne[0] / real.ne[2] * kTokens, 1, 1, 1}, 97),
              floats({real.ne[0], 1, 1, 1}, 1, 2)};
    }
    case Op::SsmConv:
      node_ = floats({kWidth, kTokens, kSlots, 1});
      return {floats({kTokens + 3, kWidth, kSlots, 1}), floats({4, kWidth, 1, 1})};
    case Op::Concat: {
      Shape shape = kRows;
      shape.at(real.params[0]) *= 2;
      node_ = floats(shape);
      return {floats(kRows), floats(kRows)};
    }
    case Op::SetRows: {
      Tensor* table = floats({kWidth, 7, 1, 1});
      node_ = in_place_of(table);
      Tensor* indices = blank(ggml::kInt64, {kTokens, 1, 1, 1}, sizeof(int64_t));
      std::ranges::copy(std::array{5, 0, 3}, static_cast<int64_t*>(indices->data));
      return {floats({kWidth, kTokens, 1, 1}), indices, table};
    }
    case Op::Hadamard: {
      Tensor* matrix = blank(ggml::kFloat32, {kWidth, kWidth, 1, 1});
      for (uint32_t index = 0; index < kWidth * kWidth; ++index) {
        const bool is_negative =
            std::popcount(static_cast<uint32_t>(index / kWidth) & index) % 2 == 1;
        static_cast<float*>(matrix->data)[index] =
            (is_negative ? -1.0F : 1.0F) / std::sqrt(float{kWidth});
      }
      node_ = floats(kRows);
      return {matrix, floats(kRows)};
    }
    case Op::Copy:
    case Op::Fill: {
      Tensor* target = floats(kRows);
      node_ = in_place_of(target);
      return {op == Op::Fill ? target : floats({kTokens, kWidth, kSlots, 1}), target};
    }
    default:
      node_ = floats({op == Op::SumRows ? 1 : kWidth, kSlots, kTokens, 1});
      return {floats(kRows)};
  }
}

Sample::Sources Sample::make_attention(const Tensor& real) {
  constexpr int64_t kHeads = 6;
  constexpr int64_t kCells = 64;
  // An older ggml wants the mask padded to this many tokens.
  Tensor* mask = halves({kCells, 64, 1, 1});
  constexpr uint16_t kMinusInfinity = 0xfc00;
  for (int64_t index = 1; index < mask->count(); index += 3)
    static_cast<uint16_t*>(mask->data)[index] = kMinusInfinity;
  node_ = floats({kWidth, kHeads, kTokens, 1});
  // Scores of a few units, and up to a soft cap.
  const double size = std::max(1.0, std::min(real.real(2), 50.0F) / 8.0) /
                      std::clamp<double>(std::abs(real.real(0)), 1e-3, 1e3) / 2;
  return {floats({kWidth, kTokens, kHeads, 1}, size),
          halves({kWidth, kCells, kSlots, 1}),
          halves({kWidth, kCells, kSlots, 1}),
          mask,
          floats({kHeads, 1, 1, 1}, 2, 4),
          integers({kCells, 1, 1, 1}, kCells - 3)};
}

Sample::Sources Sample::make_recurrence(Op op, const Tensor& real) {
  constexpr int64_t kHeads = 4;
  const int64_t tokens = std::max<int64_t>(kTokens, real.params[0]);
  const int64_t gates = real.src[3]->ne[0] == 1 ? 1 : kWidth;
  Tensor* values = floats({kWidth, kHeads, tokens, 1});
  Tensor* keys = floats({kWidth, kSlots, tokens, 1}, 0.25);
  Tensor* queries = floats({kWidth, kSlots, tokens, 1});
  node_ =
      blank(ggml::kFloat32, {kWidth * kHeads, tokens + std::max(real.params[0], 1) * kWidth, 1, 1});
  if (op == Op::DeltaNet) {
    return {queries,
            keys,
            values,
            floats({gates, kHeads, tokens, 1}, 0.5, -0.5),
            floats({1, kHeads, tokens, 1}, 0.5, 0.5),
            floats({kWidth, kWidth, kHeads, 1})};
  }
  return {floats({kWidth, kWidth, kHeads, 2}),
          values,
          floats({kHeads, tokens, 1, 1}, 2),
          floats({gates, kHeads, 1, 1}, 0.5, -0.5),
          keys,
          queries,
          integers({1, 1, 1, 1}, 2)};
}

Tensor* Sample::blank(int32_t type, const Shape& shape, size_t item_bytes) {
  struct alignas(64) Line {
    std::array<char, 64> bytes;
  };
  Tensor& tensor = tensors_.emplace_back();
  const size_t row_bytes = ggml::row_size(type, shape[0]);
  tensor.type = type;
  tensor.ne = shape;
  tensor.nb = {item_bytes, row_bytes, row_bytes * shape[1], row_bytes * shape[1] * shape[2]};
  tensor.data =
      memory_.emplace_back(std::make_shared<Line[]>(tensor.nb[3] * shape[3] / sizeof(Line) + 1))
          .get();
  return &tensor;
}

/// Up to `size` either way from `middle`. The default is beyond the models' clamps.
Tensor* Sample::floats(const Shape& shape, double size, double middle) {
  Tensor* tensor = blank(ggml::kFloat32, shape);
  std::generate_n(static_cast<float*>(tensor->data), tensor->count(), [&] {
    ++drawn_;
    return static_cast<float>(middle + size * std::sin(drawn_ * drawn_));
  });
  return tensor;
}

/// From 0.5 to 2, with either sign.
Tensor* Sample::halves(const Shape& shape) {
  Tensor* tensor = blank(ggml::kFloat16, shape, sizeof(uint16_t));
  std::generate_n(static_cast<uint16_t*>(tensor->data), tensor->count(), [&] {
    ++drawn_;
    const auto bits = static_cast<int>(1e5 * (1 + std::sin(drawn_ * drawn_)));
    return static_cast<uint16_t>((bits & 0x87ff) | 0x3800);
  });
  return tensor;
}

Tensor* Sample::integers(const Shape& shape, int32_t end) {
  Tensor* tensor = blank(ggml::kInt32, shape);
  for (int32_t index = 0; index < tensor->count(); ++index) {
    static_cast<int32_t*>(tensor->data)[index] = (index * (index + 13) / 2 + 1) % end;
  }
  return tensor;
}

/// The model's own blocks, since we cannot make valid ones of every type. A matrix may begin or
/// end with rows of zeros.
Tensor* Sample::middle_rows(const Tensor& weights, int64_t matrices) {
  Tensor* part = blank(weights.type, {weights.ne[0], std::min(weights.ne[1], kWidth), matrices, 1},
                       weights.nb[0]);
  const size_t skipped = (weights.ne[1] - part->ne[1]) / 2 * weights.nb[1];
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    weight_store().read(weights, matrix * weights.nb[2] + skipped,
                        static_cast<char*>(part->data) + matrix * part->nb[2], part->nb[2]);
  }
  return part;
}

Tensor* Sample::in_place_of(Tensor* target) {
  Tensor& view = tensors_.emplace_back(*target);
  view.view_src = target;
  return &view;
}

}  // namespace moemesh::llama
