// The MoE layouts, through the ops and through MoeLayer.
#include <gmock/gmock.h>

#include <atomic>

#include "core/formats.h"
#include "cpu/random_tensors.h"
#include "dist/ranks.h"

namespace moemesh::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

ExpertWeights random_experts(int64_t experts, int64_t width, int64_t hidden) {
  return {sixteenths({experts, width, hidden}, 11), sixteenths({experts, width, hidden}, 12),
          sixteenths({experts, hidden, width}, 13)};
}

LayerSpec random_layer(int64_t experts, int64_t width, int64_t hidden, bool with_extras) {
  LayerSpec spec;
  spec.router = sixteenths({experts, hidden}, 10);
  spec.top_k = 3;
  spec.experts = random_experts(experts, width, hidden);
  if (!with_extras) return spec;
  spec.expert_options.gate_bias = sixteenths({experts, width}, 14);
  spec.expert_options.up_bias = sixteenths({experts, width}, 15);
  spec.expert_options.down_bias = sixteenths({experts, hidden}, 16);
  spec.shared = random_experts(1, width, hidden);
  spec.shared_router = sixteenths({1, hidden}, 17);
  return spec;
}

int64_t weight_bytes_sent(const Trace& trace) {
  int64_t bytes = 0;
  for (const TraceEvent& event : trace.events()) {
    for (const ReshardEvent& reshard : event.reshards) {
      const std::string& name = reshard.argument;
      if (name == "gate" || name == "up" || name == "down") bytes += reshard.bytes_sent;
    }
  }
  return bytes;
}

class BatchInvariant {
 public:
  BatchInvariant() { set_batch_invariant(true); }
  ~BatchInvariant() { set_batch_invariant(false); }
};

struct MoeLayout {
  Placement tokens, slots, up, down, result;
};

/// ep, ep-a2a, tp, dp, and a split of each token's slots.
std::vector<MoeLayout> moe_layouts() {
  return {{Replicate(), Replicate(), Shard(0), Shard(0), Partial()},
          {Shard(0), Shard(0), Shard(0), Shard(0), Shard(0)},
          {Replicate(), Replicate(), Shard(1), Shard(2), Partial()},
          {Shard(0), Shard(0), Replicate(), Replicate(), Shard(0)},
          {Replicate(), Shard(1), Replicate(), Replicate(), Partial()}};
}

TEST(MoeOps, EveryProductOfLayoutsFollowsFromThePlacements) {
  const ExpertWeights dense = random_experts(5, 7, 6);
  const ExpertOptions options{.up_bias = sixteenths({5, 7}, 1), .down_bias = sixteenths({5, 6}, 2)};
  on_mesh({3, 2}, [&](const ProcessMesh& mesh) {
    for (const int64_t tokens : {0, 1, 8}) {
      const Tensor x = sixteenths({tokens, 6}, 3);
      const Tensor ids = random_ids({tokens, 3}, 5, 4).to(DType::Int64);
      const Tensor weights = sixteenths({tokens, 3}, 5);
      const Tensor y = moe_experts(x, ids, weights, dense.gate, dense.up, dense.down, options);
      const Tensor slots = moe_expert_ffn(x, ids, dense.gate, dense.up, dense.down, options);
      for (const MoeLayout& a : moe_layouts()) {
        for (const MoeLayout& b : moe_layouts()) {
          const auto place = [&](const Tensor& tensor, Placement MoeLayout::*part) {
            return shard_tensor(tensor, mesh, {a.*part, b.*part});
          };
          const Tensor gate = place(dense.gate, &MoeLayout::up);
          const Tensor up = place(dense.up, &MoeLayout::up);
          const Tensor down = place(dense.down, &MoeLayout::down);
          const Tensor own_x = place(x, &MoeLayout::tokens);
          const Tensor own_ids = place(ids, &MoeLayout::slots);
          const Trace trace;
          const DistTensor fused = moe_experts(own_x, own_ids, weights, gate, up, down, options);
          EXPECT_EQ(weight_bytes_sent(trace), 0);
          if (tokens > 1) {
            EXPECT_THAT(fused.placements(), ElementsAre(a.result, b.result));
          }
          EXPECT_LE(relative_error(fused.full(), y), 1e-5);
          const DistTensor apart = moe_expert_ffn(own_x, own_ids, gate, up, down, options);
          EXPECT_LE(relative_error(apart.full(), slots), 1e-5);
        }
      }
    }
  });
}

TEST(MoeOps, EveryProductOfLayoutsGivesOneRanksGradientsAndMovesNoWeights) {
  const ExpertWeights dense = random_experts(5, 7, 6);
  const ExpertOptions options{.up_bias = sixteenths({5, 7}, 1), .down_bias = sixteenths({5, 6}, 2)};
  on_mesh({3, 2}, [&](const ProcessMesh& mesh) {
    int turn = 0;
    for (const MoeLayout& a : moe_layouts()) {
      for (const MoeLayout& b : moe_layouts()) {
        const int64_t tokens = Shape{8, 1, 8, 0, 2, 8, 5}[turn++ % 7];
        const bool weight_input = turn % 2 == 0;
        const auto all_gradients = [&](const auto& place) {
          const Tensor x = place(sixteenths({tokens, 6}, 3), &MoeLayout::tokens);
          const Tensor ids = place(random_ids({tokens, 3}, 5, 4), &MoeLayout::slots);
          const Tensor weights = place(sixteenths({tokens, 3}, 5), &MoeLayout::slots);
          const Tensor grad = place(sixteenths({tokens, 6}, 6), &MoeLayout::tokens);
          const Tensor slots_grad = place(sixteenths({tokens, 3, 6}, 7), &MoeLayout::slots);
          const Tensor gate = place(dense.gate, &MoeLayout::up);
          const Tensor up = place(dense.up, &MoeLayout::up);
          const Tensor down = place(dense.down, &MoeLayout::down);
          const auto of_tokens =
              moe_experts_grad(x, ids, weights, gate, up, down, grad, options, weight_input);
          const auto of_matrices =
              moe_experts_weight_grad(x, ids, weights, gate, up, down, grad, options, weight_input);
          const auto of_ffn = moe_expert_ffn_grad(x, ids, {}, up, down, slots_grad, options);
          EXPECT_FALSE(of_ffn.gate_grad.defined());
          return std::vector{of_tokens.x_grad,    of_tokens.weights_grad, of_matrices.gate_grad,
                             of_matrices.up_grad, of_matrices.down_grad,  of_ffn.x_grad,
                             of_ffn.up_grad,      of_ffn.down_grad};
        };
        const auto expected = all_gradients([](const Tensor& tensor, auto) { return tensor; });
        const Trace trace;
        const auto actual = all_gradients([&](const Tensor& tensor, Placement MoeLayout::*part) {
          return shard_tensor(tensor, mesh, {a.*part, b.*part});
        });
        EXPECT_EQ(weight_bytes_sent(trace), 0);
        for (size_t index = 0; index < expected.size(); ++index) {
          EXPECT_LE(relative_error(DistTensor(actual[index]).full(), expected[index]), 1e-5)
              << "gradient " << index << " in turn " << turn;
        }
      }
    }
  });
}

TEST(MoeOps, QuantisedExpertsPassGradientsInEveryLayout) {
  const BatchInvariant mode;
  const Tensor up = pack(quantize(sixteenths({2, 64, 32}, 1), DType::Q4_0));
  const Tensor down = quantize(sixteenths({2, 32, 64}, 2), DType::Q8_0);
  const Tensor x = sixteenths({5, 32}, 3, DType::BFloat16);
  const Tensor ids = random_ids({5, 2}, 2, 4);
  const Tensor weights = sixteenths({5, 2}, 5, DType::Float16);
  const auto expected = moe_experts_grad(x, ids, weights, up, up, down, x);
  on_mesh({3}, [&](const ProcessMesh& mesh) {
    for (MoeLayout layout : moe_layouts()) {
      if (layout.up == Shard(1)) layout.up.granule = layout.down.granule = 32;
      const Tensor own_x = shard_tensor(x, mesh, {layout.tokens});
      const Tensor own_up = shard_tensor(up, mesh, {layout.up});
      const auto [x_grad, weights_grad] =
          moe_experts_grad(own_x, shard_tensor(ids, mesh, {layout.slots}), weights, own_up, own_up,
                           shard_tensor(down, mesh, {layout.down}), own_x);
      // A token that stays on its rank has the bits of one rank.
      const bool is_exact = layout.tokens.is_shard();
      EXPECT_LE(relative_error(DistTensor(x_grad).full(), expected.x_grad), is_exact ? 0 : 8e-3);
      EXPECT_LE(relative_error(DistTensor(weights_grad).full(), expected.weights_grad),
                is_exact ? 0 : 1e-3);
    }
  });
}

TEST(MoeOps, ATokenTravelsOnceToEachRankThatItNeeds) {
  const ExpertWeights dense = random_experts(4, 4, 8);
  const auto expect_rows = [&](int64_t returned) {
    on_mesh({2}, [&](const ProcessMesh& mesh) {
      // On each rank, one token needs the other rank twice, one once and one not at all.
      const std::vector<int32_t> ids = {2, 3, 0, 2, 1, -1, 0, 1, 3, 1, 2, 3};
      const auto split = [&](const Tensor& tensor) {
        return shard_tensor(tensor, mesh, {Shard(0)});
      };
      const Trace trace;
      moe_experts(split(sixteenths({6, 8}, 1, DType::Float16)),
                  Tensor::view(ids.data(), {6, 2}, DType::Int32), sixteenths({6, 2}, 2),
                  split(dense.gate), split(dense.up), split(dense.down));
      EXPECT_EQ(bytes_under(trace, "dispatch"), 2 * 8 * 2);
      EXPECT_EQ(bytes_under(trace, "routes"), 2 * 2 * (4 + 4));
      EXPECT_EQ(bytes_under(trace, "combine"), returned * 8 * 4);
    });
  };
  expect_rows(2);
  const BatchInvariant mode;
  expect_rows(3);
}

TEST(MoeLayerOnMesh, EveryPlanGivesOneRanksValuesWithBiasesAndSharedExpertOnce) {
  const LayerSpec spec = random_layer(5, 7, 6, true);
  const MoeLayer single(spec);
  on_ranks(4, [&] {
    for (const char* text : {"4", "ep=2,tp=2", "dp=2,ep=2", "tp=2,2", "dp=4"}) {
      const MeshShape shape = parse_mesh(text);
      const ProcessMesh mesh(shape.sizes, shape.names);
      for (const char* plan : {"auto", "ep", "ep-a2a", "tp"}) {
        SCOPED_TRACE(std::string(text) + " " + plan);
        const MoeLayer layer(spec, {.mesh = mesh, .plan = plan});
        const Trace trace;
        for (const Shape& x_shape : {Shape{6}, Shape{2, 0, 6}, Shape{3, 3, 6}}) {
          const Tensor x = sixteenths(x_shape, 1);
          EXPECT_LE(relative_error(layer(x), single(x)), 1e-5);
          Placements placements(mesh.ndim(), Partial());
          placements[0] = Shard(std::max<int>(x.ndim() - 2, 0));
          const DistTensor y = layer(spread(x, mesh, placements));
          EXPECT_EQ(y.placements()[0], placements[0]);
          EXPECT_FALSE(y.placements().back().is_partial());
          EXPECT_LE(relative_error(y.full(), single(x)), 1e-5);
        }
        EXPECT_EQ(weight_bytes_sent(trace), 0);
      }
    }
  });
}

TEST(MoeLayerOnMesh, NamesAndThePlanSettleTheRoles) {
  const LayerSpec spec = random_layer(8, 8, 8, false);
  const auto roles = [&](const char* mesh, const char* plan) {
    return explain_layer(spec, parse_mesh(mesh), {.plan = plan}).roles;
  };
  EXPECT_THAT(roles("dp=2,ep=2,tp=2", "auto"), ElementsAre("dp", "ep", "tp"));
  EXPECT_THAT(roles("ep=2,tp=2", "ep-a2a"), ElementsAre("ep-a2a", "tp"));
  EXPECT_THAT(roles("ep=2,2", "tp"), ElementsAre("ep", "tp"));
  EXPECT_THAT(roles("dp=2,ep=2", "tp"), ElementsAre("dp", "tp"));
  EXPECT_THAT(message_of<InvalidArgument>([&] { roles("2", "dp"); }), HasSubstr("plan must be"));
}

TEST(MoeLayerOnMesh, AutoFollowsTheCostModel) {
  const auto role = [](int64_t experts, int64_t width, int64_t top_k, DType format, int64_t ranks) {
    LayerSpec spec;
    spec.router = Tensor::view(nullptr, {experts, 2048}, DType::Float32);
    spec.top_k = top_k;
    spec.experts.up = Tensor::view(nullptr, {experts, width, 2048}, format);
    spec.experts.down = Tensor::view(nullptr, {experts, 2048, width}, format);
    return explain_layer(spec, {{ranks}, {}}).roles.at(0);
  };
  EXPECT_EQ(role(3, 8192, 2, DType::Float16, 2), "tp");     // three experts do not halve
  EXPECT_EQ(role(128, 768, 8, DType::Q4_K, 2), "ep");       // nor do three blocks
  EXPECT_EQ(role(256, 512, 2, DType::Q4_K, 64), "ep-a2a");  // far more ranks than slots
}

TEST(MoeLayerOnMesh, SendsWhatExplainSays) {
  const LayerSpec spec = random_layer(12, 8, 32, false);
  const Tensor x = sixteenths({2048, 32}, 1, DType::Float16);
  for (const char* plan : {"ep", "ep-a2a", "tp"}) {
    for (const char* text : {"4", "dp=2,2"}) {
      const MeshShape shape = parse_mesh(text);
      std::atomic<int64_t> sent = 0;
      on_ranks(4, [&] {
        const MoeLayer layer(spec, {.mesh = ProcessMesh(shape.sizes, shape.names), .plan = plan});
        const Trace trace;
        layer(x);
        sent += trace.bytes_sent();
      });
      const auto expected = static_cast<double>(
          explain_layer(spec, shape, {plan, x.size(0), x.dtype()}).bytes_sent_per_rank());
      EXPECT_NEAR(static_cast<double>(sent) / 4, expected, 0.05 * expected) << plan << " " << text;
    }
  }
}

TEST(MoeLayerOnMesh, BatchInvariantBitsDependOnNoOtherToken) {
  const BatchInvariant mode;
  LayerSpec spec = random_layer(7, 24, 16, true);
  for (const bool weight_input : {false, true}) {
    spec.weight_input = weight_input;
    const MoeLayer single(spec);
    on_mesh({3}, [&](const ProcessMesh& mesh) {
      for (const std::string plan : {"ep", "ep-a2a", "tp"}) {
        const MoeLayer layer(spec, {.mesh = mesh, .plan = plan});
        const Tensor x = sixteenths({17, 16}, 1, weight_input ? DType::BFloat16 : DType::Float32);
        const Tensor y = layer(x);
        for (const int64_t token : {0, 8, 16}) {
          EXPECT_EQ(values_of(layer(x.select(0, token))), values_of(y.select(0, token))) << plan;
        }
        if (plan == "ep-a2a") {
          EXPECT_EQ(values_of(y), values_of(single(x)));
        }
      }
    });
  }
}

TEST(MoeLayerOnMesh, QuantisedShardsLineUpOnOneGranule) {
  struct Case {
    DType up_format, down_format;
    int64_t width;
    Shape pieces;
  };
  for (const Case& test : {Case{DType::Q4_K, DType::Q4_K, 768, {256, 256, 256, 0}},
                           Case{DType::Q8_0, DType::MXFP4, 2880, {736, 736, 704, 704}}}) {
    LayerSpec spec = random_layer(3, 1, 256, false);
    const auto repeated = [&](int64_t rows, int64_t columns, DType format) {
      return quantize(sixteenths({1, rows, columns}, 1), format).broadcast_to({3, rows, columns});
    };
    const Tensor up = repeated(test.width, 256, test.up_format);
    spec.experts = {up, up, repeated(256, test.width, test.down_format)};
    const Tensor x = sixteenths({3, 256}, 2);
    const Tensor expected = MoeLayer(spec)(x);
    on_mesh({4}, [&](const ProcessMesh& mesh) {
      for (const bool pack : {false, true}) {
        const MoeLayer layer(spec, {.pack = pack, .mesh = mesh, .plan = "tp"});
        EXPECT_EQ(DistTensor(layer.spec().experts.gate).local().size(1), test.pieces[rank()]);
        EXPECT_EQ(DistTensor(layer.spec().experts.down).local().size(2), test.pieces[rank()]);
        EXPECT_LE(relative_error(layer(x), expected), 1e-4);
      }
    });
  }
}

TEST(MoeLayerOnMesh, EveryFormatLoadsInEveryPlan) {
  const LayerSpec floats = random_layer(2, 512, 256, false);
  const Tensor x = sixteenths({2, 256}, 2);
  std::mt19937 random(1);
  for (const KernelChoice& kernel : cpu_info().kernels) {
    const auto convert = [&](const Tensor& weight) {
      if (!has_encoder(kernel.format)) return random_weights(weight.shape(), kernel.format, random);
      return is_quantized(kernel.format) ? quantize(weight, kernel.format)
                                         : weight.to(kernel.format);
    };
    LayerSpec spec = floats;
    spec.top_k = 2;
    spec.experts = {{}, convert(floats.experts.up), convert(floats.experts.down)};
    const Tensor expected = MoeLayer(spec)(x);
    on_mesh({3}, [&](const ProcessMesh& mesh) {
      for (const char* plan : {"ep", "ep-a2a", "tp"}) {
        for (const bool pack : {false, true}) {
          const MoeLayer layer(spec,
                               {.pack = pack, .mesh = mesh, .plan = plan, .layout = Layout::Fast});
          EXPECT_LE(relative_error(layer(x), expected), 1e-4)
              << plan << ' ' << dtype_name(kernel.format);
        }
      }
    });
  }
}

}  // namespace
}  // namespace moemesh::test
