#include <gmock/gmock.h>

#include <atomic>

#include "cpu/random_tensors.h"
#include "dist/ranks.h"
#include "spmd/reshard_plan.h"

namespace moemesh::test {
namespace {

using testing::HasSubstr;

void expect_holds(const DistTensor& tensor, const Tensor& whole, const Placements& placements) {
  ASSERT_EQ(tensor.placements(), placements);
  if (!tensor.mesh().coordinate(rank())) {
    EXPECT_FALSE(tensor.local().defined());
    EXPECT_FALSE(tensor.full().defined());
  } else if (spmd::has_partial(placements)) {
    EXPECT_EQ(relative_error(tensor.full(), whole), 0);
  } else {
    EXPECT_EQ(relative_error(tensor.local(), expected_piece(whole, tensor.mesh(), placements)), 0);
  }
}

/// Also checks that the planner's bytes are those that the ranks send.
void sweep_pairs(const Shape& mesh_shape, const Tensor& whole, const std::vector<Placements>& all) {
  std::vector<std::atomic<int64_t>> sent(all.size() * all.size());
  on_mesh(mesh_shape, [&](const ProcessMesh& mesh) {
    size_t pair = 0;
    for (const Placements& from : all) {
      const DistTensor source = spread(whole, mesh, from);
      for (const Placements& to : all) {
        SCOPED_TRACE(placements_text(from) + " to " + placements_text(to));
        Trace trace;
        const DistTensor moved = reshard(source, to);
        sent[pair++] += trace.bytes_sent();
        expect_holds(moved, whole, to);
      }
      expect_holds(source, whole, from);
    }
  });
  for (size_t pair = 0; pair < sent.size(); ++pair) {
    int64_t planned = 0;
    const spmd::Spec source = spmd::spec_of(whole, all[pair / all.size()]);
    for (const auto& step : spmd::plan_reshard(source, mesh_shape, all[pair % all.size()])) {
      planned += step.bytes;
    }
    EXPECT_EQ(sent[pair], planned)
        << placements_text(source.placements) << " to " << placements_text(all[pair % all.size()]);
  }
}

TEST(Reshard, EveryPairKeepsTheValueOnUnevenAndEmptyShards) {
  for (const Shape& mesh : {Shape{2}, Shape{3}, Shape{2, 2}}) {
    for (const Shape& shape : {Shape{5, 3}, Shape{1, 7}, Shape{0}, Shape{}}) {
      sweep_pairs(mesh, sixteenths(shape, 1), all_placements(std::ssize(shape), std::ssize(mesh)));
    }
  }
}

TEST(Reshard, EveryPairOnOtherMeshesAndDtypes) {
  sweep_pairs({2, 1, 2}, sixteenths({7}, 2, DType::Float16), all_placements(1, 3));
  sweep_pairs({3, 2}, random_ids({5}, 100, 3), all_placements(1, 2));
  sweep_pairs({2, 2}, sixteenths({11, 5}, 4, DType::BFloat16),
              {{Shard(0, 4), Shard(0, 3)},
               {Shard(0), Shard(1, 2)},
               {Partial(), Shard(0, 2)},
               {Shard(0, 3), Partial()},
               {Shard(1, 99), Replicate()}});
}

TEST(Reshard, EachPairTakesItsNaturalCollective) {
  struct Case {
    Placement from, to;
    std::string collective;
    int64_t bytes;
  };
  constexpr int64_t kBytes = 8 * 12 * 4;
  const std::vector<Case> cases = {{Replicate(), Shard(0), "", 0},
                                   {Replicate(), Partial(), "", 0},
                                   {Shard(0), Partial(), "", 0},
                                   {Shard(0), Replicate(), "all_gather", kBytes * 3 / 4},
                                   {Shard(0), Shard(1), "all_to_all", kBytes * 3 / 16},
                                   {Partial(), Shard(1), "reduce_scatter", kBytes * 3 / 4},
                                   {Partial(), Replicate(), "all_reduce", 2 * kBytes * 3 / 4}};
  on_mesh({4}, [&](const ProcessMesh& mesh) {
    for (const auto& [from, to, collective, bytes] : cases) {
      const DistTensor source = spread(sixteenths({8, 12}, 1), mesh, {from});
      const Trace trace;
      reshard(source, {to});
      EXPECT_EQ(trace.bytes_sent(), bytes);
      EXPECT_EQ(bytes_under(trace, collective), bytes);
      EXPECT_EQ(trace.events().at(0).reshards.at(0).bytes_sent, bytes);
    }
  });
}

TEST(Reshard, ADimThatStaysIsNotGathered) {
  on_mesh({2, 2}, [](const ProcessMesh& mesh) {
    const DistTensor source = shard_tensor(sixteenths({8, 8}, 1), mesh, {Shard(0), Shard(1)});
    const Trace trace;
    reshard(source, {Shard(0), Replicate()});
    EXPECT_EQ(trace.bytes_sent(), 4 * 4 * 4);
  });
}

TEST(Reshard, OneThatMovesNothingIsNoCollective) {
  on_mesh({2, 1, 2}, [](const ProcessMesh& mesh) {
    const auto expect_quiet = [&](const Shape& shape, const char* from, const char* to,
                                  const ProcessMesh& target) {
      const Tensor whole = sixteenths(shape, 1, DType::Float16);
      const DistTensor source = spread(whole, mesh, parse_placements(from));
      // Only one rank makes the call, so it would fail if it waited for the others.
      if (rank() == 3) {
        const Trace trace;
        const DistTensor moved = reshard(source, parse_placements(to), target);
        EXPECT_TRUE(trace.events().at(0).collectives.empty()) << from << " to " << to;
        EXPECT_EQ(relative_error(moved.local(), expected_piece(whole, target, moved.placements())),
                  0);
      }
    };
    expect_quiet({8, 8}, "S0,R,S1", "S0/4,R,S1/2", mesh);
    expect_quiet({8, 8}, "S0/2,R,S0", "S0,R,S0/2", mesh);
    expect_quiet({8, 8}, "S0,P,R", "S0,R,R", mesh);
    expect_quiet({1, 1}, "S0,R,R", "S1,R,R", mesh);
    expect_quiet({8, 8}, "S0,R,S0", "S0", ProcessMesh({4}));
  });
}

TEST(Reshard, EveryPairOfGranulesKeepsTheValues) {
  const Tensor whole = sixteenths({12}, 1);
  const auto placements = [](int choice) {
    const auto one = [](int granule) { return granule == 0 ? Placement{} : Shard(0, granule); };
    return Placements{one(choice / 4), one(choice % 4)};
  };
  on_mesh({2, 2}, [&](const ProcessMesh& mesh) {
    for (int from = 0; from < 16; ++from) {
      const DistTensor source = shard_tensor(whole, mesh, placements(from));
      for (int to = 0; to < 16; ++to)
        expect_holds(reshard(source, placements(to)), whole, placements(to));
    }
  });
}

TEST(Reshard, MovesBetweenMeshes) {
  on_ranks(4, [] {
    const Tensor whole = sixteenths({5, 3}, 1, DType::Float16);
    const std::vector<ProcessMesh> meshes = {ProcessMesh({2}, {}, {0, 1}),
                                             ProcessMesh({3}, {}, {3, 1, 2}),
                                             ProcessMesh({1}, {}, {2}), ProcessMesh({2, 2})};
    for (const ProcessMesh& source : meshes) {
      for (const ProcessMesh& target : meshes) {
        if (source == target) continue;
        for (const Placements& from : all_placements(2, source.ndim())) {
          const DistTensor tensor = spread(whole, source, from);
          for (const Placements& to : all_placements(2, target.ndim())) {
            expect_holds(reshard(tensor, to, target), whole, to);
          }
        }
      }
    }
  });
}

TEST(Reshard, HalfPrecisionTermsAreAddedInFloat32) {
  on_mesh({4}, [](const ProcessMesh& mesh) {
    const std::vector<float> terms = {60000, 60000, -60000, -59968};
    const Tensor term = Tensor::view(&terms[rank()], {1}, DType::Float32).to(DType::Float16);
    const Tensor sum = from_local(term, mesh, {Partial()}, {1}).full();
    EXPECT_EQ(sum.dtype(), DType::Float16);
    EXPECT_EQ(values_of(sum), std::vector<double>{32});
  });
}

TEST(Reshard, MovesEverySideAndTheFastLayout) {
  std::mt19937 random(1);
  const Placements choices = {Replicate(), Shard(0), Shard(1, 32), Shard(2, 256)};
  for (const DType format : {DType::IQ2_XS, DType::NVFP4_HF, DType::INT4_AWQ, DType::INT4_REORDERED,
                             DType::INT8_SCALED}) {
    const Tensor stored = random_weights({2, 40, 512}, format, random);
    const Tensor values = dequantize(stored);
    on_mesh({2}, [&](const ProcessMesh& mesh) {
      for (const Tensor& weight : {stored, pack(stored, {.layout = Layout::Fast})}) {
        for (size_t from = 0; from < choices.size(); ++from) {
          const Placement& to = choices[(from + 1) % choices.size()];
          const DistTensor moved = reshard(shard_tensor(weight, mesh, {choices[from]}), {to});
          EXPECT_TRUE(same_bits(dequantize(moved).full(), values))
              << describe(weight) << ", " << from;
        }
      }
    });
  }
}

TEST(Reshard, MovesQuantisedPackedAndScaledWeights) {
  const Tensor floats = sixteenths({3, 40, 96}, 1);
  const Tensor codes = random_ids({3, 40, 96}, 100, 2).to(DType::Int8);
  for (int64_t index = 0; index < codes.numel(); ++index) codes.data<int8_t>()[index] &= 0x3f;
  const Tensor fp8 = from_blocks(codes, DType::FP8_E4M3, codes.shape(),
                                 {sixteenths({3, 3, 3}, 3), ScaleBlock{16, 32}});
  const Tensor listed = Tensor::from_list({fp8.select(0, 2), fp8.select(0, 0), fp8.select(0, 1)});
  const Tensor q8 = quantize(floats, DType::Q8_0);
  const Placements choices = {Replicate(), Shard(0), Shard(1, 32), Shard(2, 32)};
  on_mesh({4}, [&](const ProcessMesh& mesh) {
    for (const Tensor& weight : {q8, pack(q8), pack(floats), fp8, pack(fp8), listed}) {
      const Tensor values = dequantize(weight);
      for (const Placement& from : choices) {
        for (const Placement& to : choices) {
          const DistTensor moved = reshard(shard_tensor(weight, mesh, {from}), {to});
          EXPECT_EQ(moved.dtype(), weight.dtype());
          expect_holds(dequantize(moved), values, {to});
        }
      }
    }
    EXPECT_THAT(message_of<InvalidArgument>([&] { shard_tensor(q8, mesh, {Shard(2)}); }),
                HasSubstr("use Shard(2, granule=32)"));
    EXPECT_THAT(message_of<InvalidArgument>([&] { shard_tensor(q8, mesh, {Partial()}); }),
                HasSubstr("cannot be Partial"));
  });
}

TEST(Reshard, PiecesThatWereScaledOnTheirOwnKeepTheirScales) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const Tensor whole = sixteenths({64, 64}, 1);
    const Tensor x = shard_tensor(sixteenths({500, 64}, 2), mesh, {Shard(0)});
    for (const int dim : {0, 1}) {
      // Both pieces lie inside one block of 128 x 128, and their scales differ a hundredfold.
      const float factor = rank() == 0 ? 1 : 100;
      const Tensor piece = quantize(multiply(expected_piece(whole, mesh, {Shard(dim)}),
                                             Tensor::view(&factor, {}, DType::Float32)),
                                    DType::FP8_E4M3);
      const DistTensor weight = from_local(piece, mesh, {Shard(dim)}, whole.shape());
      EXPECT_THAT(message_of<InvalidArgument>([&] { static_cast<void>(weight.full()); }),
                  HasSubstr("cannot be joined"));
      const DistTensor y = matmul(x, weight, false, true);
      const DistTensor expected = matmul(x, dequantize(weight), false, true);
      EXPECT_LE(relative_error(y.full(), expected.full()), 1e-5);
    }
  });
}

TEST(Reshard, PiecesWithOneScaleForEachOfTheirRowsServeAtAnyWidth) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const Tensor codes = quantize(sixteenths({4, 20}, rank()), DType::FP8_E4M3);
    const Tensor piece = codes.with_scales(sixteenths({4, 1}, 2 + rank()), {1, 20});
    const DistTensor router = from_local(piece, mesh, {Shard(1)}, {4, 40});
    const Tensor x = sixteenths({3, 40}, 4);
    const DistTensor ids = moe_routing_topk(x, router, 4).ids;
    const Tensor expected = moe_routing_topk(x, dequantize(router).full(), 4).ids;
    EXPECT_EQ(relative_error(ids.full(), expected), 0);
  });
}

TEST(Reshard, PiecesThatWerePackedOnTheirOwnStillServe) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const Tensor weight = sixteenths({20, 32}, 1);
    const DistTensor packed = pack(shard_tensor(weight, mesh, {Shard(0)}));
    EXPECT_EQ(relative_error(dequantize(packed.full()), weight), 0);
    for (const int64_t tokens : {2, 500}) {
      const Tensor x = sixteenths({tokens, 32}, 2);
      const DistTensor y = matmul(shard_tensor(x, mesh, {Shard(0)}), packed, false, true);
      EXPECT_EQ(relative_error(y.full(), matmul(x, weight, false, true)), 0);
    }
  });
}

}  // namespace
}  // namespace moemesh::test
