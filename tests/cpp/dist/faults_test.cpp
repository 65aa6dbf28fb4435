// A fault at every step of a run, on every rank: each call is right or raises, and none hangs.
#include <gmock/gmock.h>

#include <atomic>
#include <cstdlib>
#include <latch>
#include <numeric>

#include "dist/ranks.h"

namespace moemesh::test {
namespace {

constexpr int kCalls = 3;

enum class Fault : uint8_t {
  BadArgument,  // in the first call
  SkippedCall,  // by an error in the caller's own code
  Thrown,       // at a fault point: between a kernel's tasks, or in the transport
};

using Function = std::function<Tensor(const Tensor&)>;

struct Program {
  const char* name;
  Shape mesh;
  Function expected;
  std::function<Function(const ProcessMesh&)> start;
  bool has_own_data = false;  // Then no rank can tell which batch another's piece is from.

  [[nodiscard]] int ranks() const {
    return std::accumulate(mesh.begin(), mesh.end(), 1, std::multiplies<int>());
  }
};

std::vector<Program> programs(unsigned seed) {
  LayerSpec spec;
  spec.router = sixteenths({4, 4}, seed);
  spec.top_k = 2;
  spec.experts = {{}, sixteenths({4, 4, 4}, seed + 1), sixteenths({4, 4, 4}, seed + 2)};
  const Function alone = MoeLayer(spec, {.pack = false});
  const auto layer = [spec](const char* plan) {
    return [=](const ProcessMesh& mesh) -> Function {
      return MoeLayer(spec, {.pack = false, .mesh = mesh, .plan = plan});
    };
  };
  const Tensor w = spec.router;
  const auto ops = [w](const ProcessMesh& mesh) -> Function {
    return [=](const Tensor& x) {
      // The ranks meet in pairs along one mesh dim, and then along the other.
      const Tensor terms = matmul(shard_tensor(x, mesh, {Shard(0), Shard(1)}), w);
      return DistTensor(silu(terms)).full();
    };
  };
  const auto own_pieces = [](const ProcessMesh& mesh) -> Function {
    return [=](const Tensor& x) {
      const Tensor piece = expected_piece(x, mesh, {Shard(0)});
      return DistTensor(silu(from_local(piece, mesh, {Shard(0)}, {4, 4}))).full();
    };
  };
  return {{"ep", {3}, alone, layer("ep")},
          {"ep-a2a", {2}, alone, layer("ep-a2a")},
          {"ops", {2, 2}, [w](const Tensor& x) { return silu(matmul(x, w)); }, ops},
          {"own pieces", {2}, [](const Tensor& x) { return silu(x); }, own_pieces, true}};
}

struct Outcome {
  std::atomic<bool> struck{false};
  std::atomic<int> right_at_end{0};
};

void run(const Program& program, const std::vector<Tensor>& batches, Fault fault, int victim,
         int point, Outcome& outcome) {
  std::latch finished(program.ranks());
  on_mesh(program.mesh, [&](const ProcessMesh& mesh) {
    const auto strikes = [&](Fault kind) { return fault == kind && rank() == victim; };
    int points = 0;
    if (strikes(Fault::Thrown)) {
      fault_hook() = [&] {
        if (points++ != point) return;
        outcome.struck = true;
        throw Error("injected");
      };
    }
    const InterruptScope between_tasks(pass_fault_point);
    Function function;
    std::string error = message_of<Error>([&] { function = program.start(mesh); });
    for (int call = 0; function && call < kCalls; ++call) {
      if (call == 0 && strikes(Fault::SkippedCall)) continue;
      if (call == 1) fault_hook() = {};  // The later calls show what the fault left behind.
      const Tensor& x = batches[call];
      error += message_of<Error>([&] {
        const Tensor y = function(call == 0 && strikes(Fault::BadArgument) ? x.slice(1, 0, 3) : x);
        EXPECT_LT(relative_error(y, program.expected(x)), 1e-5)
            << program.name << ", rank " << rank() << ", call " << call << ", fault "
            << static_cast<int>(fault) << " on rank " << victim << " at " << point;
        if (call == kCalls - 1) ++outcome.right_at_end;
      });
    }
    EXPECT_THAT(error, testing::Not(testing::HasSubstr("timed out")));
    // No exit frees a waiting rank, unless it waits for a call that is never made.
    if (fault != Fault::SkippedCall && function) return finished.arrive_and_wait();
    finished.count_down();
  });
}

TEST(Sweep, AFaultAnywhereGivesNoWrongNumberAndNoHang) {
  const char* chosen = std::getenv("MOEMESH_FAULT_SEED");
  const auto seed = static_cast<unsigned>(chosen == nullptr ? 1 : std::atoi(chosen));
  std::vector<Tensor> batches(kCalls);
  for (int call = 0; call < kCalls; ++call) batches[call] = sixteenths({4, 4}, seed * 9 + call);
  for (const Program& program : programs(seed)) {
    const int ranks = program.ranks();
    for (int victim = 0; victim < ranks; ++victim) {
      Outcome mistake;
      run(program, batches, Fault::BadArgument, victim, 0, mistake);
      // The ranks meet in the function that fails, so all leave it together and go on.
      EXPECT_EQ(mistake.right_at_end, ranks) << program.name;
      Outcome skipped;
      if (!program.has_own_data) run(program, batches, Fault::SkippedCall, victim, 0, skipped);
      for (int point = 0;; ++point) {
        Outcome outcome;
        run(program, batches, Fault::Thrown, victim, point, outcome);
        EXPECT_THAT(outcome.right_at_end.load(), testing::AnyOf(0, ranks)) << program.name;
        if (outcome.struck) continue;
        EXPECT_EQ(outcome.right_at_end, ranks);
        EXPECT_GE(point, 6) << program.name;
        break;
      }
    }
  }
}

}  // namespace
}  // namespace moemesh::test
