// Rank 0 leads the others through the C interface.
#include <gmock/gmock.h>

#include <atomic>
#include <random>

#include "c_api/arrays.h"
#include "dist/ranks.h"

namespace moemesh::test {
namespace {

using testing::HasSubstr;

/// Runs `program` on rank 0, and `prepare` on the others before they follow it.
void leading(
    int ranks, const std::function<void()>& program, const std::function<void()>& prepare = [] {}) {
  on_ranks(ranks, [&] {
    if (rank() == 0) return program();
    prepare();
    EXPECT_EQ(moemesh_follow(nullptr), MOEMESH_OK) << moemesh_last_error();
  });
}

std::vector<std::byte> bytes_of(const Tensor& tensor) {
  return {tensor.bytes(), tensor.bytes() + tensor.nbytes()};
}

/// Five experts of three blocks' width, so that most shares are uneven and some are empty.
class SpreadLayer {
 public:
  SpreadLayer(DType format, const char* plan) {
    const auto stack = [&](const Shape& shape, unsigned seed) {
      return format == DType::Float32 ? sixteenths(shape, seed)
                                      : quantize(sixteenths(shape, seed), format);
    };
    whole_ = {stack({5, 96, 32}, 1), stack({5, 96, 32}, 2), stack({5, 32, 96}, 3)};
    const CWeights gate = borrowed(whole_.gate), up = borrowed(whole_.up),
                   down = borrowed(whole_.down);
    const moemesh_experts outlines{gate, up, down};
    moemesh_spread_options options = moemesh_spread_options_default();
    options.plan = plan;
    EXPECT_EQ(moemesh_experts_spread(&outlines, 1, &options, &spread), MOEMESH_OK)
        << moemesh_last_error();
    std::minstd_rand random(7);
    for (const auto& [handle, tensor] : stacks()) {
      for (int64_t done = 0, step = 0; done < tensor.nbytes(); done += step) {
        step = std::min<int64_t>(1 + random() % 9000, tensor.nbytes() - done);
        EXPECT_EQ(moemesh_weights_write(nullptr, handle, done, tensor.bytes() + done, step),
                  MOEMESH_OK);
      }
    }
  }
  SpreadLayer(const SpreadLayer&) = delete;
  SpreadLayer& operator=(const SpreadLayer&) = delete;
  ~SpreadLayer() {
    for (const auto& stack : stacks()) moemesh_weights_free(stack.first);
  }

  [[nodiscard]] std::vector<std::pair<moemesh_weights*, Tensor>> stacks() const {
    return {{spread.gate, whole_.gate}, {spread.up, whole_.up}, {spread.down, whole_.down}};
  }

  /// A call that succeeds must give what one rank gives.
  moemesh_status call(unsigned seed, const Tensor& ids = random_ids({3, 2}, 5, 1)) const {
    const Tensor x = sixteenths({3, 32}, seed), weights = sixteenths({3, 2}, seed + 1);
    const Tensor y = Tensor::zeros({3, 32}, DType::Float32);
    const CArray up_bias(biases.slice(1, 0, 96)), down_bias(biases.slice(1, 96, 128));
    moemesh_moe_experts_options options = moemesh_moe_experts_options_default();
    options.up_bias = up_bias;
    options.down_bias = down_bias;
    options.clamp = 2;
    const moemesh_status status =
        moemesh_moe_experts(nullptr, CArray(x), CArray(ids), CArray(weights), spread.gate,
                            spread.up, spread.down, &options, CArray(y));
    if (status != MOEMESH_OK) return status;
    const InterruptScope without_faults({});
    const Tensor expected = moe_experts(
        x, ids, weights, whole_.gate, whole_.up, whole_.down,
        {.clamp = 2, .up_bias = biases.slice(1, 0, 96), .down_bias = biases.slice(1, 96, 128)});
    EXPECT_LT(relative_error(y, expected), 1e-5);
    return status;
  }

  moemesh_experts spread{};
  const Tensor biases = sixteenths({5, 128}, 4);

 private:
  ExpertWeights whole_;
};

TEST(Orders, SpreadExpertsGiveOneRanksResults) {
  for (const auto& [ranks, plan] :
       {std::pair{1, "auto"}, {2, "tp"}, {4, "tp"}, {6, "ep"}, {6, "auto"}}) {
    leading(ranks, [plan = plan] {
      const SpreadLayer layer(DType::Q8_0, plan);
      EXPECT_EQ(layer.call(1), MOEMESH_OK) << moemesh_last_error();
      const Tensor ids = random_ids({3, 2}, 5, 2);
      for (const auto& [handle, whole] : layer.stacks()) {
        const Tensor x = sixteenths({3, 2, whole.size(2)}, 3);
        const Tensor y = Tensor::zeros({whole.size(1), 2, 3}, DType::Float32).swap_dims(0, 2);
        EXPECT_EQ(
            moemesh_grouped_matmul(nullptr, CArray(x), CArray(ids), handle, nullptr, CArray(y)),
            MOEMESH_OK);
        EXPECT_LT(relative_error(y, grouped_matmul(x, ids, whole)), 1e-5);
        std::vector<std::byte> bytes = bytes_of(whole);
        std::fill(bytes.begin() + 5, bytes.end() - 7, std::byte{0});
        EXPECT_EQ(moemesh_weights_read(nullptr, handle, 5, &bytes[5], std::ssize(bytes) - 12),
                  MOEMESH_OK);
        EXPECT_TRUE(bytes == bytes_of(whole));
      }
    });
  }
}

TEST(Orders, KeptBytesAreNotSentAgain) {
  leading(2, [] {
    const SpreadLayer layer(DType::Float32, "ep");
    const auto bytes_of_call = [&] {
      EXPECT_EQ(layer.call(1), MOEMESH_OK);  // The first also sends the program.
      const Trace trace;
      EXPECT_EQ(layer.call(1), MOEMESH_OK);
      return trace.bytes_sent();
    };
    EXPECT_GT(bytes_of_call(), 2 * layer.biases.nbytes() / 5);
    EXPECT_EQ(moemesh_weights_keep(layer.spread.up, layer.biases.bytes(), layer.biases.nbytes()),
              MOEMESH_OK);
    EXPECT_LT(bytes_of_call(), layer.biases.nbytes() / 3);
  });
}

TEST(Orders, AMistakeIsNamedAndLeavesTheRanksInStep) {
  leading(3, [] {
    const SpreadLayer layer(DType::Float32, "ep");
    EXPECT_EQ(layer.call(1, random_ids({3, 2}, 500, 1)), MOEMESH_INVALID_ARGUMENT);
    EXPECT_THAT(moemesh_last_error(), HasSubstr("ids must be -1 or"));
    const Tensor x = sixteenths({3, 32}, 1), ids = random_ids({3, 2}, 5, 1);
    EXPECT_EQ(moemesh_grouped_matmul(nullptr, CArray(x), CArray(ids), layer.spread.up, nullptr,
                                     CArray(x)),
              MOEMESH_INVALID_ARGUMENT);
    EXPECT_THAT(moemesh_last_error(), HasSubstr("out must be float32 [3, 2, 96]"));
    moemesh_weights* packed = nullptr;
    EXPECT_EQ(moemesh_weights_pack(nullptr, layer.spread.up, nullptr, &packed),
              MOEMESH_INVALID_ARGUMENT);
    EXPECT_THAT(moemesh_last_error(), HasSubstr("must not be spread"));
    EXPECT_EQ(moemesh_weights_write(nullptr, layer.spread.up, 1 << 20, x.bytes(), 4),
              MOEMESH_INVALID_ARGUMENT);
    EXPECT_THAT(message_of<Error>([] { barrier(ProcessMesh({3})); }), HasSubstr("rank 0 leads"));
    EXPECT_EQ(layer.call(2), MOEMESH_OK) << moemesh_last_error();
  });
}

/// Injects a fault at each point in turn, and returns how many the job survived.
int sweep_faults(int victim) {
  int recoveries = 0;
  for (int point = 0, struck = 1; struck != 0; ++point) {
    std::atomic<int> countdown = -1;
    const auto arm = [&] {
      if (rank() != victim) return;
      fault_hook() = [&] {
        if (countdown >= 0 && countdown-- == 0) throw Error("injected");
      };
    };
    on_ranks(3, [&] {
      arm();
      const InterruptScope between_tasks(pass_fault_point);
      if (rank() != 0) return static_cast<void>(moemesh_follow(nullptr));
      const SpreadLayer layer(DType::Float32, "tp");
      countdown = point;
      const bool has_failed = layer.call(1) != MOEMESH_OK;
      struck = countdown.exchange(-1) < 0 ? 1 : 0;
      const moemesh_status next = layer.call(2);
      recoveries += has_failed && next == MOEMESH_OK ? 1 : 0;
      if (next == MOEMESH_OK) return;
      EXPECT_EQ(struck, 1);
      EXPECT_THAT(moemesh_last_error(),
                  testing::AnyOf(HasSubstr("injected"), HasSubstr("has exited")));
    });
  }
  return recoveries;
}

TEST(Sweep, AFaultOnALedRankGivesNoWrongNumberAndNoHang) {
  // Each wait adds points as it lasts, so one sweep can step over those inside a kernel.
  constexpr int kMostSweeps = 12;
  for (int victim = 0; victim < 3; ++victim) {
    int recoveries = 0;
    for (int sweep = 0; sweep < kMostSweeps && recoveries == 0; ++sweep)
      recoveries = sweep_faults(victim);
    EXPECT_GT(recoveries, 0) << "An error in a kernel must not end the job.";
  }
}

}  // namespace
}  // namespace moemesh::test
