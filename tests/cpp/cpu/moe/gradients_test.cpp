// tests/python holds the gradients to PyTorch's. These run where that does not: under the
// sanitizers, and on aarch64.
#include <gtest/gtest.h>

#include "cpu/random_tensors.h"
#include "moemesh/moemesh.h"

namespace moemesh::test {
namespace {

double inner_product_of(const Tensor& left, const Tensor& right) {
  return *sum(multiply(left, right)).data<float>();
}

// With relu2 and no bias, the result has degree 3 in x, 2 in gate, and 1 in the rest. By Euler's
// theorem, the inner product of an input with its gradient is that degree times the loss.
TEST(ExpertsGradients, MeetEulersTheoremWithTheSameBitsOnAnyThreads) {
  std::mt19937 random(3);
  // The second has more than one stretch of slots for an expert.
  for (const auto& [tokens, hidden, width] : {std::tuple{40, 150, 70}, std::tuple{1100, 9, 5}}) {
    const Tensor x = random_floats({tokens, hidden}, random);
    const auto [ids, weights] = moe_routing_topk(x, random_floats({2, hidden}, random, 0.1F), 2);
    const Tensor gate = random_floats({2, width, hidden}, random, 0.2F);
    const Tensor up = random_floats({2, width, hidden}, random, 0.2F);
    const Tensor down = random_floats({2, hidden, width}, random, 0.2F);
    const ExpertOptions options{.activation = Activation::Relu2};
    const Tensor y = moe_experts(x, ids, weights, gate, up, down, options);
    const auto on_threads = [&, ids = ids, weights = weights](int threads) {
      const ContextScope scope(Context({.threads = threads}));
      const auto a = moe_experts_grad(x, ids, weights, pack(gate), up, pack(down), y, options);
      const auto b = moe_experts_weight_grad(x, ids, weights, gate, up, down, y, options);
      return std::vector{a.x_grad, a.weights_grad, b.gate_grad, b.up_grad, b.down_grad};
    };
    const std::vector<Tensor> alone = on_threads(1);
    const std::vector<Tensor> shared = on_threads(3);
    const Tensor inputs[] = {x, weights, gate, up, down};
    const double degrees[] = {3, 1, 2, 1, 1};
    for (size_t index = 0; index < alone.size(); ++index) {
      EXPECT_NEAR(inner_product_of(inputs[index], alone[index]) / inner_product_of(y, y),
                  degrees[index], 1e-5);
      EXPECT_TRUE(same_bits(shared[index], alone[index])) << "gradient " << index;
    }
  }
}

}  // namespace
}  // namespace moemesh::test
