// Nothing hangs: each mistake ends in an error that names the op, on every rank that it touches.
#include <gmock/gmock.h>

#include <algorithm>
#include <latch>

#include "dist/ranks.h"
#include "dist/step.h"

namespace moemesh::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

void expect_ranks_still_talk(const ProcessMesh& mesh) {
  const Tensor whole = sixteenths({5}, 1);
  EXPECT_EQ(relative_error(spread(whole, mesh, Placements(mesh.ndim(), Partial())).full(), whole),
            0);
}

TEST(Failure, ABadIdOnOneRankRaisesOnAll) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const Tensor x = sixteenths({3, 4}, 1);
    const Tensor weights = sixteenths({3, 1}, 2);
    const Tensor experts = sixteenths({3, 4, 4}, 3);
    const std::vector<int64_t> values = {0, 1, (int64_t{1} << 32) + 1};
    const Tensor ids =
        shard_tensor(Tensor::view(values.data(), {3, 1}, DType::Int64), mesh, {Shard(0)});
    for (const Placement& placement : Placements{Replicate(), Shard(0)}) {
      const Tensor w = shard_tensor(experts, mesh, {placement});
      EXPECT_THAT(message_of<InvalidArgument>([&] { moe_experts(x, ids, weights, w, w, w); }),
                  AllOf(StartsWith("moe_experts: "), HasSubstr("got 4294967297 at [2, 0]")));
      EXPECT_THAT(message_of<InvalidArgument>([&] { moe_expert_ffn(x, ids, w, w, w); }),
                  StartsWith("moe_expert_ffn: "));
    }
    const int32_t own_id = rank() == 1 ? -2 : 0;
    const Tensor own =
        from_local(Tensor::view(&own_id, {1, 1}, DType::Int32), mesh, {Shard(0)}, {3, 1});
    EXPECT_THAT(message_of<InvalidArgument>([&] { moe_combine(x.unsqueeze(1), own, weights); }),
                StartsWith("moe_combine: "));
    expect_ranks_still_talk(mesh);
  });
}

TEST(Failure, APieceOfTheWrongSizeRaisesOnAll) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    EXPECT_THAT(
        message_of<InvalidArgument>([&] { from_local(sixteenths({3}, 1), mesh, {Shard(0)}, {5}); }),
        HasSubstr("rank 1's piece of [5] as [S(0)] must have shape [2]; got [3]"));
    expect_ranks_still_talk(mesh);
  });
}

TEST(Failure, RanksThatDisagreeOnAShapeAreToldBothShapes) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const Tensor x = shard_tensor(sixteenths({rank() == 2 ? 0 : 4, 2}, 1), mesh, {Shard(1)});
    EXPECT_THAT(message_of<CommunicationError>([&] { softmax(x, 1); }),
                AllOf(StartsWith("softmax: "), HasSubstr("[4, 2]"), HasSubstr("[0, 2]")));
    expect_ranks_still_talk(mesh);
  });
}

TEST(Failure, ADisagreementThatLeavesNoMarkOnTheShapeIsStillFound) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const int64_t depth = 4 + rank();
    const DistTensor y = matmul(shard_tensor(sixteenths({2, depth}, 1), mesh, {Shard(1)}),
                                sixteenths({depth, 2}, 2));
    EXPECT_THAT(message_of<CommunicationError>([&] { static_cast<void>(y.full()); }),
                AllOf(HasSubstr("from matmul"), HasSubstr("disagree")));
  });
}

TEST(Failure, OtherValuesOfTheSameShapeAreFound) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const auto expect_refused = [&](const std::function<Tensor()>& make) {
      EXPECT_THAT(message_of<CommunicationError>([&] { (void)DistTensor(make()).full(); }),
                  HasSubstr("disagree on the values"));
      expect_ranks_still_talk(mesh);
    };
    const Tensor same = sixteenths({4, 4}, 1);
    const Tensor own = sixteenths({4, 4}, 2 + rank());
    const Placements rows = {Shard(0)};
    const std::array joined = {spread(same, mesh, rows), spread(same, mesh, rows)};
    const Tensor own_ids = Tensor::empty({4}, DType::Int32);
    std::fill_n(own_ids.data<int32_t>(), 4, rank());
    expect_refused([&] { return shard_tensor(own_ids, mesh, rows); });
    expect_refused([&] { return shard_tensor(own, mesh, rows); });
    expect_refused([&] { return shard_tensor(own.to(DType::BFloat16), mesh, rows); });
    expect_refused([&] { return shard_tensor(rank() == 0 ? same : add(same, same), mesh, rows); });
    expect_refused([&] { return matmul(own, joined[0]); });
    expect_refused([&] { return from_local(own, mesh, {Replicate()}, {4, 4}); });
    expect_refused([&] {
      Tensor long_chain = joined[0];
      for (int step = 0; step < 50; ++step) long_chain = add(long_chain, same);
      return add(long_chain, own);
    });
    expect_refused([&] { return matmul(joined[0], pack(own), false, true); });
    expect_refused([&] { return matmul(same, joined.at(rank())); });
    expect_refused([&] { return from_local(own_ids, mesh, {Replicate()}, {4}); });
    const ProcessMesh turned({2}, {}, {1, 0});
    expect_refused([&] { return reshard(joined.at(rank()), rows, turned); });
    const std::array moved = {reshard(joined[0], rows, turned), reshard(joined[1], rows, turned)};
    expect_refused([&] { return moved.at(rank()); });

    const auto layer_of = [&](unsigned seed) {
      LayerSpec spec;
      spec.router = same;
      spec.experts.up = spec.experts.down = sixteenths({4, 4, 4}, seed);
      return MoeLayer(spec, {.mesh = mesh});
    };
    const std::array layers = {layer_of(1), layer_of(2)};
    expect_refused([&] { return layer_of(rank())(same); });
    expect_refused([&] { return layers.at(rank())(same); });
    expect_refused([&] { return layers[0](own); });
  });
}

TEST(Failure, ErrorsOnAllRanksAndQuietCallsOnOneDoNoHarm) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const Tensor x = shard_tensor(sixteenths({4}, 1), mesh, {Shard(0)});
    if (rank() == 1) silu(x);
    expect_ranks_still_talk(mesh);
    for (int attempt = 0; attempt < 2; ++attempt) EXPECT_THROW(softmax(x, 5), InvalidArgument);
    expect_ranks_still_talk(mesh);
  });
}

TEST(Failure, AnErrorAfterACallsLastExchangeMakesAllKeepRaising) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    message_of<Error>([&] {
      dist::in_step(mesh.ranks(), "op", [&] {
        barrier(mesh);
        if (rank() == 1) throw Error("too late");
      });
    });
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_THAT(
          message_of<CommunicationError>([&] { barrier(mesh); }),
          AllOf(HasSubstr("out of step"), HasSubstr("rank 1 failed"), HasSubstr("too late")));
    }
  });
}

TEST(Failure, RanksThatCatchAnErrorAtDifferentDepthsKeepRaising) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const auto failing = [&] {
      run_together(mesh, "inner", [] {
        if (rank() == 0) throw Error("once");
      });
    };
    message_of<Error>([&] {
      run_together(mesh, "outer", [&] {
        if (rank() == 0) failing();
        message_of<Error>(failing);
        barrier(mesh);
      });
    });
    EXPECT_THAT(message_of<CommunicationError>([&] { barrier(mesh); }), HasSubstr("out of step"));
  });
}

TEST(Failure, ARankThatExitsIsNoticedAtOnce) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const Tensor x = shard_tensor(sixteenths({4}, 1), mesh, {Shard(0)});
    if (rank() == 1) return;
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_THAT(message_of<CommunicationError>([&] { softmax(x); }),
                  StartsWith("softmax: rank 1 has exited"));
    }
  });
}

TEST(Failure, ARankThatStallsTimesTheOthersOut) {
  const double usual = timeout();
  std::latch given_up(2);
  on_mesh({2}, [&](const ProcessMesh& mesh) {
    const Tensor x = shard_tensor(sixteenths({4}, 1), mesh, {Shard(0)});
    if (rank() == 0) {
      set_timeout(0.05);
      EXPECT_THAT(message_of<CommunicationError>([&] { softmax(x); }),
                  StartsWith("softmax: rank 0 timed out after 0.05 s of waiting for rank 1"));
      EXPECT_THAT(message_of<CommunicationError>([&] { barrier(mesh); }), HasSubstr("out of step"));
    }
    given_up.arrive_and_wait();
  });
  set_timeout(usual);
}

TEST(Failure, ALoadThatFailsOnOneRankFailsOnAll) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    LayerSpec spec;
    spec.router = sixteenths({2, 4}, 1);
    spec.experts.up = spec.experts.down = sixteenths({2, 4, 4}, 2);
    const auto progress = [](int64_t /*done*/, int64_t /*total*/) {
      if (rank() == 1) throw FileError("the disk is gone");
    };
    EXPECT_THAT(message_of<Error>([&] { MoeLayer(spec, {.progress = progress, .mesh = mesh}); }),
                HasSubstr("the disk is gone"));
  });
}

TEST(Failure, MeshesAndPlacementsAreChecked) {
  on_ranks(2, [] {
    const auto complaint = message_of<InvalidArgument>;
    EXPECT_THAT(complaint([] {
                  ProcessMesh({2, 2});
                }),
                HasSubstr("needs 4 ranks, but the job has 2"));
    EXPECT_THAT(complaint([] { ProcessMesh({2}, {}, {1, 1}); }), HasSubstr("1 twice"));
    EXPECT_THAT(complaint([] { ProcessMesh({1}, {}, {2}); }), HasSubstr("from 0 to 1"));
    EXPECT_THAT(complaint([] { ProcessMesh({2, 1}, {"a", "a"}); }), HasSubstr("'a' twice"));
    EXPECT_THAT(complaint([] { ProcessMesh({-2, -1}); }), HasSubstr("size 1 or more"));
    const ProcessMesh mesh({2});
    const Tensor x = sixteenths({4}, 1);
    EXPECT_THAT(complaint([&] { shard_tensor(x, mesh, {}); }), HasSubstr("one entry for each dim"));
    EXPECT_THAT(complaint([&] { shard_tensor(x, mesh, {Shard(1)}); }), HasSubstr("shard dim 1"));
    EXPECT_THAT(complaint([&] { shard_tensor(x, mesh, {Shard(0, 0)}); }), HasSubstr("granule"));
    const Tensor there = shard_tensor(x, ProcessMesh({2}, {}, {1, 0}), {Shard(-1)});
    EXPECT_THAT(complaint([&] { add(shard_tensor(x, mesh, {Shard(0)}), there); }),
                StartsWith("add: x and y must lie on the same mesh"));
  });
}

TEST(Failure, ARankOutsideTheMeshGetsShapesButNoData) {
  on_ranks(3, [] {
    const ProcessMesh mesh({2}, {}, {2, 0});
    const Tensor x = sixteenths({3, 4}, 1, DType::Float16);
    const DistTensor y = matmul(shard_tensor(x, mesh, {Shard(1)}), x, false, true);
    EXPECT_EQ(y.shape(), (Shape{3, 3}));
    EXPECT_EQ(y.placements(), Placements{Partial()});
    EXPECT_EQ(y.local().defined(), rank() != 1);
    const DistTensor moved = reshard(y, {Replicate()}, ProcessMesh({3}));
    EXPECT_EQ(relative_error(moved.local(), matmul(x, x, false, true)), 0);
    const DistTensor result = silu(shard_tensor(x, mesh, {Shard(0)}));
    const DistTensor joined =
        from_local(rank() == 1 ? x.select(0, 0) : x, mesh, {Replicate()}, x.shape());
    EXPECT_EQ(pack(result).layout(), Layout::Packed);
    EXPECT_EQ(pack(joined).layout(), Layout::Packed);
  });
}

}  // namespace
}  // namespace moemesh::test
