#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "api/random_block.h"
#include "dist/ranks.h"

namespace moemesh::test {
namespace {

using testing::HasSubstr;
using Tensors = std::vector<Tensor>;
using Given = std::span<const Tensor>;

const Placements kCopies{Replicate()};
const Placements kRows{Shard(0)};
const Placements kColumns{Shard(1)};

template <class Call>
int64_t collectives_of(const Call& call) {
  const Trace trace;
  call();
  int64_t count = 0;
  for (const TraceEvent& event : trace.events()) count += std::ssize(event.collectives);
  return count;
}

TEST(ShardedPrograms, RandomOnesGiveTheBitsOfTheirEagerCalls) {
  for (const Shape& shape : {Shape{2}, Shape{3}, Shape{2, 2}}) {
    on_mesh(shape, [&](const ProcessMesh& mesh) {
      const std::vector<Placements> choices = all_placements(2, mesh.ndim());
      for (unsigned seed = 0; seed < (mesh.ndim() == 1 ? 16 : 4); ++seed) {
        SCOPED_TRACE(seed);
        const RandomBlock block(seed, 64, mesh);
        const Compiled compiled = compile(block);
        for (unsigned turn = 0; turn < 2; ++turn) {
          const auto arguments = [&] {
            std::mt19937 random(seed);
            Tensors all = block.arguments(turn);
            for (Tensor& one : all) one = spread(one, mesh, choices[random() % choices.size()]);
            return all;
          };
          const Tensors expected = block(arguments());
          const Tensors got = compiled(arguments());
          for (size_t index = 0; index < got.size(); ++index) {
            EXPECT_EQ(DistTensor(got[index]).placements(),
                      DistTensor(expected[index]).placements());
            expect_same_numbers(DistTensor(got[index]).local(),
                                DistTensor(expected[index]).local());
          }
        }
      }
    });
  }
}

TEST(ShardedPrograms, GatherXOnceForQKAndV) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const Tensor w = shard_tensor(sixteenths({64, 192}, 1), mesh, kColumns);
    const Block project = [&](Given x) {
      return Tensors{matmul(x[0], w), matmul(x[0], w), matmul(x[0], w)};
    };
    const Tensors x{shard_tensor(sixteenths({4, 64}, 2), mesh, kRows)};
    EXPECT_EQ(collectives_of([&] { project(x); }), 3);
    EXPECT_EQ(collectives_of([&] { compile(project)(x); }), 1);
  });
}

TEST(ShardedPrograms, GatherAValueAgainOnceItIsWritten) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const Tensor w = shard_tensor(sixteenths({64, 192}, 1), mesh, kColumns);
    const Block block = [&](Given x) {
      const Tensor before = matmul(x[0], w);
      const Tensor piece = DistTensor(x[0]).local();
      add_out(piece, piece, piece);
      return Tensors{DistTensor(subtract(matmul(x[0], w), before)).full()};
    };
    const Tensor x = sixteenths({4, 64}, 2);
    const Tensor got = compile(block)({shard_tensor(x.clone(), mesh, kRows)})[0];
    EXPECT_EQ(values_of(got), values_of(matmul(x, sixteenths({64, 192}, 1))));
  });
}

TEST(ShardedPrograms, ReduceNoGradientThatNobodyAskedFor) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const Tensor scale = shard_tensor(sixteenths({16}, 1), mesh, kCopies);
    const Block backward = [&](Given x) {
      return Tensors{multiply_grad(x[0], scale, x[0]).x_grad};
    };
    const Tensors x{shard_tensor(sixteenths({6, 16}, 2), mesh, kRows)};
    EXPECT_EQ(collectives_of([&] { backward(x); }), 1);
    EXPECT_EQ(collectives_of([&] { compile(backward)(x); }), 0);
  });
}

TEST(ShardedPrograms, OneRanksErrorReachesAllAndHarmsNoLaterRun) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const Tensor w = shard_tensor(sixteenths({2, 16, 16}, 1), mesh, kCopies);
    const Tensor x = shard_tensor(sixteenths({4, 16}, 2), mesh, kRows);
    bool refuses = rank() == 1;
    const Block block = [&](Given ids) {
      const DistTensor y = grouped_matmul(x, ids[0], w);
      if (std::exchange(refuses, false)) throw InvalidArgument("not now");
      return Tensors{y.full()};
    };
    const Compiled compiled = compile(block);
    const Tensor own_ids = Tensor::zeros({2, 1}, DType::Int32);
    const Tensors ids{from_local(own_ids, mesh, kRows, {4, 1})};
    EXPECT_THAT(message_of<std::exception>([&] { compiled(ids); }), HasSubstr("not now"));
    *own_ids.data<int32_t>() = 7 * rank();
    EXPECT_THAT(message_of<std::exception>([&] { compiled(ids); }),
                HasSubstr("grouped_matmul: ids"));
    *own_ids.data<int32_t>() = rank();
    EXPECT_EQ(values_of(compiled(ids)[0]), values_of(block(ids)[0]));
  });
}

TEST(ShardedPrograms, RanksThatRunDifferentOnesAreTold) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const Compiled block = compile([](Given x) {
      return Tensors{DistTensor(rank() == 0 ? silu(x[0]) : add(x[0], x[0])).full()};
    });
    const Tensor x = shard_tensor(sixteenths({4, 16}, 2), mesh, kRows);
    EXPECT_THROW(block({x}), CommunicationError);
  });
}

}  // namespace
}  // namespace moemesh::test
