// What ranks take to be the same is the same: inputs are compared in full, and one routing counts.
#include <gmock/gmock.h>

#include <array>
#include <cmath>

#include "dist/ranks.h"
#include "dist/values.h"

namespace moemesh::test {
namespace {

using testing::HasSubstr;

void expect_refused(const std::function<Tensor()>& make) {
  EXPECT_THAT(message_of<CommunicationError>([&] {
                const Tensor made = make();
                if (made.is_distributed()) static_cast<void>(DistTensor(made).full());
              }),
              HasSubstr("disagree on the values"));
}

/// A copy in which the last rank has `value` at one place.
template <class Value>
Tensor changed_on_last_rank(const Tensor& array, int64_t place, Value value) {
  Tensor copy = array.clone();
  if (rank() == world_size() - 1) copy.data<Value>()[place] = value;
  return copy;
}

/// Two columns that tie, but for a rounding that favours the second on every rank but the first.
Tensor near_ties(int64_t tokens) {
  Tensor x = Tensor::empty({tokens, 2}, DType::Float32);
  for (int64_t token = 0; token < tokens; ++token) {
    x.data<float>()[2 * token] = 1 + static_cast<float>(token);
    x.data<float>()[2 * token + 1] = x.data<float>()[2 * token] * (rank() == 0 ? 0.9999F : 1.0001F);
  }
  return x;
}

Tensor identity_router() {
  static constexpr std::array<float, 4> kValues = {1, 0, 0, 1};
  return Tensor::view(kValues.data(), {2, 2}, DType::Float32);
}

/// `own` as an op on unlike processors leaves it: replicated, but with each rank's own rounding.
DistTensor computed_apart(const Tensor& own, const ProcessMesh& mesh,
                          const Placements& placements) {
  DistTensor result = shard_tensor(Tensor::zeros(own.shape(), own.dtype()), mesh, placements);
  result.local().copy_from(expected_piece(own, mesh, placements));
  return result;
}

TEST(Copies, AFingerprintFollowsEveryValueAndNotTheStrides) {
  const auto of = [](const Tensor& array) { return dist::fingerprint_values(array); };
  // The second is read in several stretches.
  for (const Shape& shape : {Shape{3, 5, 32}, Shape{3, 1, 1 << 19}}) {
    const Tensor values = sixteenths({3, shape[1], 1}, 1).broadcast_to(shape);
    const Tensor dense = values.clone();
    EXPECT_EQ(of(values), of(dense));
    EXPECT_EQ(of(Tensor::from_list({dense.select(0, 0), values.select(0, 1), dense.select(0, 2)})),
              of(dense));
    for (const int64_t place : {int64_t{0}, dense.numel() / 2 + 7, dense.numel() - 1}) {
      const Tensor other = dense.clone();
      other.data<float>()[place] = 3;
      EXPECT_NE(of(dense), of(other));
      if (shape.back() > 32) continue;
      EXPECT_EQ(of(pack(values)), of(pack(dense)));
      EXPECT_NE(of(pack(dense)), of(pack(other)));
      EXPECT_NE(of(quantize(dense, DType::FP8_E4M3)), of(quantize(other, DType::FP8_E4M3)));
    }
  }
}

TEST(Copies, OneOtherValueInALargeArrayIsFoundHoweverItEnters) {
  const Tensor large = sixteenths({1, 512}, 1).broadcast_to({600, 512}).clone();
  const Tensor blocks = quantize(large, DType::Q8_0);
  const Tensor ids = Tensor::zeros({600, 512}, DType::Int32);
  on_mesh({2}, [&](const ProcessMesh& mesh) {
    const Tensor x = shard_tensor(sixteenths({2, 512}, 2), mesh, {Shard(0)});
    const Tensor own_ids = changed_on_last_rank<int32_t>(ids, 12345, 1);
    const Tensor own_blocks = changed_on_last_rank<int8_t>(blocks, 34 * 999 + 5, -128);
    for (const Tensor& own :
         {changed_on_last_rank(large, 12345, 1.5F),
          changed_on_last_rank(large, large.numel() - 1, NAN), own_blocks, own_ids}) {
      expect_refused([&] { return shard_tensor(own, mesh, {Shard(0)}); });
      expect_refused([&] { return from_local(own, mesh, {Replicate()}, own.shape()); });
      if (own.dtype() != DType::Int32) expect_refused([&] { return matmul(x, own, false, true); });
    }
  });
}

TEST(Copies, PiecesAreComparedWithTheirOwnCopies) {
  on_mesh({2, 2}, [](const ProcessMesh& mesh) {
    const Placements placements = {Shard(0), Replicate()};
    const Tensor whole = sixteenths({4, 8}, 1);
    const Tensor piece = expected_piece(whole, mesh, placements).clone();
    const auto with_first = [&](float value) {
      return from_local(changed_on_last_rank(piece, 0, value), mesh, placements, whole.shape());
    };
    expect_refused([&] { return with_first(2); });
    EXPECT_EQ(values_of(with_first(*piece.data<float>() + 1e-3F).full()), values_of(whole));
  });
}

TEST(Copies, FloatsThatDifferByRoundingBecomeTheFirstRanks) {
  const Tensor x = sixteenths({6, 4}, 1);
  const Tensor w = sixteenths({4, 4}, 2);
  on_mesh({3}, [&](const ProcessMesh& mesh) {
    const Tensor own = x.clone();
    for (int index = 0; index < 24; ++index) own.data<float>()[index] *= 1 + 0.01F * rank();
    const std::vector<double> given = values_of(own);
    const Tensor sharded = shard_tensor(w, mesh, {Shard(0)});
    EXPECT_EQ(values_of(DistTensor(matmul(own, sharded)).full()), values_of(matmul(x, w)));
    EXPECT_EQ(values_of(shard_tensor(own, mesh, {Shard(0)}).full()), values_of(x));
    EXPECT_EQ(values_of(from_local(own, mesh, {Replicate()}, x.shape()).local()), values_of(x));
    EXPECT_EQ(values_of(own), given);
  });
}

TEST(Copies, OneOtherWeightOfALayerIsFound) {
  const Tensor stack = sixteenths({1, 1, 256}, 1).broadcast_to({4, 512, 256}).clone();
  on_mesh({2}, [&](const ProcessMesh& mesh) {
    LayerSpec spec;
    spec.router = sixteenths({4, 256}, 2);
    spec.experts.up = changed_on_last_rank(stack, 77777, 0.001F);
    spec.experts.down = stack.swap_dims(1, 2);
    const Tensor x = sixteenths({2, 256}, 3);
    expect_refused([&] { return MoeLayer(spec, {.pack = false, .mesh = mesh})(x); });
    expect_refused(
        [&] { return MoeLayer(spec, {.pack = false})(shard_tensor(x, mesh, {Shard(0)})); });
  });
}

TEST(Copies, TheFirstRanksChoiceCountsInOpsAndTheirGradients) {
  on_mesh({2, 2}, [](const ProcessMesh& mesh) {
    // Only the first rank's tokens choose column 0, so all that is 0 comes from that rank.
    const Tensor own = near_ties(4);
    for (const Placement& outer : Placements{Replicate(), Shard(0)}) {
      const DistTensor x = computed_apart(own, mesh, {outer, Replicate()});
      const std::vector<double> chosen =
          outer.is_shard() ? std::vector<double>{0, 0, 1, 1} : std::vector<double>{0, 0, 0, 0};
      EXPECT_EQ(values_of(DistTensor(topk(x, 1).indices).full()), chosen);
      const RoutingOptions options{.score = Score::Sigmoid, .renormalize = false};
      EXPECT_EQ(
          values_of(DistTensor(moe_routing_topk(x, identity_router(), 1, options).ids).full()),
          chosen);

      const Tensor ones =
          add(Tensor::zeros({4, 1}, DType::Float32), identity_router().select(0, 0).select(0, 0));
      for (const Placement& inner : Placements{Replicate(), Shard(0)}) {
        const Tensor out_grad = shard_tensor(ones, mesh, {outer, inner});
        for (const DistTensor gradient :
             {topk_grad(x, out_grad, 1),
              moe_routing_topk_grad(x, identity_router(), out_grad, 1, options).x_grad}) {
          const std::vector<double> values = values_of(gradient.full());
          for (size_t token = 0; token < 4; ++token) {
            EXPECT_EQ(values[2 * token] > 0, chosen[token] == 0);
            EXPECT_EQ(values[2 * token + 1] > 0, chosen[token] == 1);
          }
        }
      }
    }
  });
}

TEST(Copies, ALayerHasOneRoutingUnderEveryPlan) {
  LayerSpec spec;
  spec.router = identity_router();
  spec.top_k = 1;
  spec.experts = {{}, sixteenths({2, 8, 2}, 1), sixteenths({2, 2, 8}, 2)};
  const MoeLayer single(spec);
  const Tensor first = single(near_ties(6));
  on_ranks(4, [&] {
    const Tensor own = near_ties(6);
    for (const char* text : {"4", "ep=2,tp=2", "dp=2,ep=2"}) {
      const MeshShape shape = parse_mesh(text);
      const ProcessMesh mesh(shape.sizes, shape.names);
      for (const std::string plan : {"auto", "ep", "ep-a2a", "tp"}) {
        SCOPED_TRACE(text + (" " + plan));
        const MoeLayer layer(spec, {.mesh = mesh, .plan = plan});
        EXPECT_LE(relative_error(layer(own), first), 1e-5);
        const Tensor weights = layer.route(own).second;
        EXPECT_LE(relative_error(layer.experts(own, layer.route(own).first, weights), first), 1e-5);

        // Each token has the result of one expert or of the other, and never of both or of none.
        const DistTensor x = computed_apart(own, mesh, Placements(mesh.ndim()));
        const Tensor y = DistTensor(layer(x)).full();
        for (int64_t token = 0; token < 6; ++token) {
          const auto error_for = [&](int32_t id) {
            const Tensor expert =
                single.experts(own.select(0, token), Tensor::view(&id, {1}, DType::Int32),
                               weights.select(0, token));
            return relative_error(y.select(0, token), expert);
          };
          EXPECT_LE(std::min(error_for(0), error_for(1)), 1e-2);
        }
      }
    }
  });
}

}  // namespace
}  // namespace moemesh::test
