// A Partial value is reduced once, however often it is used.
#include <gmock/gmock.h>

#include "dist/ranks.h"

namespace moemesh::test {
namespace {

using testing::ElementsAre;

std::vector<std::string> collectives_of(const Trace& trace) {
  std::vector<std::string> names;
  for (const TraceEvent& event : trace.events()) {
    for (const CollectiveEvent& collective : event.collectives) names.push_back(collective.name);
  }
  return names;
}

TEST(KeptSum, SeveralUsesTakeOneAllReduce) {
  const Tensor whole = sixteenths({6, 4}, 1);
  const Tensor w = sixteenths({4, 4}, 2);
  on_mesh({3}, [&](const ProcessMesh& mesh) {
    const DistTensor terms = spread(whole, mesh, {Partial()});
    const std::vector<double> own_term = values_of(terms.local());
    const Trace trace;
    EXPECT_EQ(values_of(DistTensor(multiply(terms, terms)).local()),
              values_of(multiply(whole, whole)));
    EXPECT_EQ(values_of(DistTensor(silu(terms)).local()), values_of(silu(whole)));
    EXPECT_EQ(values_of(DistTensor(matmul(terms, w)).full()), values_of(matmul(whole, w)));
    terms.full().copy_from(Tensor::zeros({6, 4}, DType::Float32));
    EXPECT_EQ(values_of(terms.full()), values_of(whole));
    EXPECT_THAT(collectives_of(trace), ElementsAre("all_reduce"));
    EXPECT_THAT(terms.placements(), ElementsAre(Partial()));
    EXPECT_EQ(values_of(terms.local()), own_term);
  });
}

TEST(KeptSum, AScatteredSumIsGatheredOnce) {
  const Tensor whole = sixteenths({4, 4}, 1);
  on_mesh({2}, [&](const ProcessMesh& mesh) {
    const DistTensor terms = spread(whole, mesh, {Partial()});
    const Trace trace;
    swiglu(terms, shard_tensor(whole, mesh, {Shard(0)}));
    for (int use = 0; use < 2; ++use) {
      const DistTensor product =
          matmul(terms, shard_tensor(sixteenths({4, 64}, 2), mesh, {Shard(1)}));
      EXPECT_EQ(
          values_of(product.local()),
          values_of(matmul(whole, sixteenths({4, 64}, 2).slice(1, 32 * rank(), 32 * rank() + 32))));
    }
    EXPECT_THAT(collectives_of(trace), ElementsAre("reduce_scatter", "all_gather"));
  });
}

TEST(KeptSum, AWriteIntoOneRanksTermTakesEffect) {
  on_mesh({2, 2}, [&](const ProcessMesh& mesh) {
    const Tensor term = Tensor::zeros({1}, DType::Float32);
    const DistTensor terms = from_local(term, mesh, {Partial(), Partial()}, {1});
    silu(terms);
    if (rank() == 3) *term.data<float>() = 3;
    EXPECT_THAT(values_of(DistTensor(multiply(terms, terms)).local()), ElementsAre(9));
    if (rank() == 0) *term.data<float>() = 1;
    EXPECT_THAT(values_of(terms.full()), ElementsAre(4));
  });
}

TEST(KeptSum, RanksOutsideTheMeshSeeTheSamePlacements) {
  on_ranks(3, [] {
    const ProcessMesh mesh({2}, {}, {0, 1});
    const Tensor whole = sixteenths({4}, 1, DType::Float16);
    const DistTensor terms = spread(whole, mesh, {Partial()});
    silu(terms);
    const DistTensor twice = add(terms, terms);
    EXPECT_THAT(twice.placements(), ElementsAre(Replicate()));
    EXPECT_EQ(terms.full().defined(), rank() < 2);
    EXPECT_EQ(values_of(reshard(twice, {Replicate()}, ProcessMesh({3})).local()),
              values_of(add(whole, whole)));
  });
}

TEST(KeptSum, AGradientFromShapesReducesNothing) {
  on_mesh({2}, [&](const ProcessMesh& mesh) {
    const Tensor whole = sixteenths({4, 3}, 1);
    const DistTensor terms = spread(whole, mesh, {Partial()});
    const Trace trace;
    add_grad(terms, terms, whole);
    sum_grad(terms, sixteenths({3}, 2), {0});
    reshape_grad(terms, sixteenths({12}, 2), {12});
    EXPECT_THAT(collectives_of(trace), ElementsAre());
  });
}

}  // namespace
}  // namespace moemesh::test
