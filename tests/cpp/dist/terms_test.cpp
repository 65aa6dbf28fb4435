// Ops give the dense result of a Partial value's sum, also where that of its terms is another.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "dist/ranks.h"

namespace moemesh::test {
namespace {

using OpOnTerms = std::function<Tensor(const Tensor&)>;

/// With 0.5 for each NaN, so that those compare equal.
std::vector<double> comparable(const Tensor& tensor) {
  std::vector<double> values = values_of(tensor);
  std::ranges::replace_if(
      values, [](double value) { return std::isnan(value); }, 0.5);
  return values;
}

/// Two ranks hold `whole` as terms that are far larger than it, and whose sum is exact.
void expect_dense_results(const Tensor& whole, const std::vector<OpOnTerms>& ops) {
  const float size = 1027;
  const Tensor common =
      multiply(sixteenths(whole.shape(), 9), Tensor::view(&size, {}, DType::Float32));
  on_mesh({2}, [&](const ProcessMesh& mesh) {
    const Tensor term = rank() == 0 ? common : subtract(whole, common);
    for (size_t index = 0; index < ops.size(); ++index) {
      const DistTensor result = ops[index](from_local(term, mesh, {Partial()}, whole.shape()));
      EXPECT_EQ(comparable(result.full()), comparable(ops[index](whole))) << "op " << index;
    }
  });
}

Tensor infinities(const Shape& shape) {
  static constexpr float kInfinity = INFINITY;
  return Tensor::view(&kInfinity, {}, DType::Float32).broadcast_to(shape).clone();
}

TEST(Terms, AreAddedBeforeAKernelRoundsThem) {
  const Tensor w = sixteenths({2, 32, 32}, 2);
  const Tensor ids = random_ids({20, 1}, 2, 3);
  std::vector<OpOnTerms> ops;
  for (const Tensor& stack : {quantize(w, DType::Q8_0), pack(w.to(DType::BFloat16))}) {
    const Tensor matrix = stack.select(0, 0);
    ops.emplace_back([=](const Tensor& x) { return matmul(x, matrix, false, true); });
    ops.emplace_back([=](const Tensor& x) { return grouped_matmul(x, ids, stack); });
    ops.emplace_back([=](const Tensor& grad) {
      return matmul_grad(sixteenths({20, 32}, 4), matrix, grad, false, true).x_grad;
    });
  }
  expect_dense_results(sixteenths({20, 32}, 1), ops);
}

TEST(Terms, AreAddedBeforeTheyMeetInfinity) {
  const Tensor huge = infinities({4, 1});
  const Tensor ids = Tensor::zeros({4, 1}, DType::Int32);
  const Tensor finite = sixteenths({4, 1}, 2);
  const Tensor up = sixteenths({1, 1, 1}, 3);
  expect_dense_results(
      sixteenths({4, 1}, 1),
      {[&](const Tensor& x) { return multiply(x, huge); },
       [&](const Tensor& x) { return multiply(huge, x); },
       [&](const Tensor& x) { return divide(x, Tensor::zeros({}, DType::Float32)); },
       [&](const Tensor& x) { return swiglu(huge, x); },
       [&](const Tensor& x) { return matmul(x, huge, false, true); },
       [&](const Tensor& x) { return matmul(huge, x, false, true); },
       [&](const Tensor& x) {
         return moe_combine(reshape(x, {4, 1, 1}), ids, huge);
       },
       [&](const Tensor& x) { return moe_combine(huge.unsqueeze(2), ids, x); },
       [&](const Tensor& x) {
         return moe_experts(finite, ids, x, {}, up, up, {.down_bias = infinities({1, 1})});
       }});
}

TEST(Terms, OfTheExpertsAreCombinedBeforeTheyTravel) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const Tensor terms = spread(sixteenths({4, 3, 8}, 1), mesh, {Partial()});
    const Trace trace;
    const DistTensor y = moe_combine(terms, random_ids({4, 3}, 2, 2), sixteenths({4, 3}, 3));
    EXPECT_EQ(y.placements(), Placements{Partial()});
    EXPECT_EQ(trace.bytes_sent(), 0);
  });
}

}  // namespace
}  // namespace moemesh::test
