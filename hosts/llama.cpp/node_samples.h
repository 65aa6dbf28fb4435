#pragma once

#include <deque>
#include <vector>

#include "node_kinds.h"

namespace moemesh::llama {

/// A node with the op, the parameters and the optional sources of a real one, on small tensors of
/// its own. Two samples of one node have the same values.
class Sample {
 public:
  Sample(const NodeKind& kind, const Tensor& real);

  [[nodiscard]] Tensor* node() const { return node_; }
  [[nodiscard]] std::vector<float> values() const;

 private:
  using Shape = std::array<int64_t, 4>;
  using Sources = std::array<Tensor*, 7>;

  Sources make_tensors(const NodeKind& kind, const Tensor& real);
  Sources make_for_own_step(Op op, const Tensor& real);
  Sources make_attention(const Tensor& real);
  Sources make_recurrence(Op op, const Tensor& real);

  Tensor* blank(int32_t type, const Shape& shape, size_t item_bytes = 4);
  Tensor* floats(const Shape& shape, double size = 12, double middle = 0);
  Tensor* halves(const Shape& shape);
  Tensor* integers(const Shape& shape, int32_t end);
  Tensor* middle_rows(const Tensor& weights, int64_t matrices);
  Tensor* in_place_of(Tensor* target);

  std::deque<Tensor> tensors_;
  std::vector<std::shared_ptr<void>> memory_;
  double drawn_ = 0;
  Tensor* node_ = nullptr;
};

}  // namespace moemesh::llama
