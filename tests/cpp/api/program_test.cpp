#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

#include "api/joint_products.h"
#include "api/random_block.h"
#include "api/recorder.h"
#include "api/session.h"

namespace moemesh::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Tensors = std::vector<Tensor>;
using Given = std::span<const Tensor>;

/// The eager calls run on one thread, and the program in `context`, on other memory each turn.
void expect_eager_bits(const RandomBlock& block, const Context& context, unsigned turns = 3) {
  const Compiled compiled = compile(block);
  for (unsigned turn = 0; turn < turns; ++turn) {
    const Tensors eager_arguments = block.arguments(turn);
    const Tensors arguments = block.arguments(turn);
    const ContextScope alone(Context({.threads = 1}));
    const Tensors expected = block(eager_arguments);
    const ContextScope scope(context);
    const Tensors got = compiled(arguments);
    for (size_t index = 0; index < got.size(); ++index)
      expect_same_numbers(got[index], expected[index]);
    for (size_t index = 0; index < arguments.size(); ++index) {
      expect_same_numbers(arguments[index], eager_arguments[index]);
    }
  }
}

void run_in_turn(int workers, void (*work)(void*), void* job) {
  for (int worker = 0; worker < workers; ++worker) std::jthread(work, job).join();
}

TEST(RandomPrograms, GiveTheBitsOfTheirEagerCalls) {
  const Context context({.threads = 1});
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    expect_eager_bits(RandomBlock(seed, 32), context);
  }
}

TEST(RandomPrograms, GiveThemOn1To64Threads) {
  for (const int threads : {1, 2, 3, 4, 7, 16, 33, 64}) {
    SCOPED_TRACE(threads);
    expect_eager_bits(RandomBlock(100 + threads, 160), Context({.threads = threads}), 2);
  }
}

TEST(RandomPrograms, GiveThemOnThreadsThatComeInTurn) {
  for (const unsigned seed : {200, 201, 202}) {
    SCOPED_TRACE(seed);
    expect_eager_bits(RandomBlock(seed, 160), Context({.threads = 5, .executor = run_in_turn}), 1);
  }
}

class Programs : public testing::Test {
 protected:
  /// Two branches of large stages, so that workers are in several at once.
  [[nodiscard]] Tensors layer(const Tensor& x, const Tensor& ids) const {
    const Tensor normed = rms_norm(x);
    const Tensor shared = silu(matmul(normed, w_.select(0, 0), false, true));
    const Tensor routed = moe_experts(normed, ids, weights_, w_, w_, w_);
    return {add(add(x, shared), routed)};
  }

  ContextScope scope_{Context({.threads = 3})};
  std::mt19937 random_{3};
  const Tensor x_ = random_floats({80, 256}, random_);
  const Tensor w_ = random_floats({2, 256, 256}, random_, 0.1F);
  const Tensor ids_ = moe_routing_topk(x_, w_.select(1, 0), 1).ids;
  const Tensor weights_ = random_floats({80, 1}, random_);
  const Compiled layer_ = compile([this](Given given) { return layer(given[0], given[1]); });
  const Tensor expected_ = layer(x_, ids_)[0];
};

TEST_F(Programs, EnterTheThreadsOnce) {
  int jobs = 0;
  const auto executor = [&](int workers, void (*work)(void*), void* job) {
    ++jobs;
    run_in_turn(workers, work, job);
  };
  const ContextScope scope(Context({.threads = 4, .executor = executor}));
  expect_same_numbers(layer_({x_, ids_})[0], expected_);
  EXPECT_EQ(jobs, 1);
  static_cast<void>(layer(x_, ids_));
  EXPECT_GT(jobs, 4);
}

TEST_F(Programs, JoinTheProductsOfOneInputInAnyFormats) {
  const Tensors weights = {pack(random_weights({70, 256}, DType::Q4_0, random_)),
                           random_floats({1, 256}, random_),
                           random_weights({200, 256}, DType::Q8_0, random_),
                           random_weights({33, 256}, DType::Q4_0, random_)};
  const Block block = [&](Given given) {
    Tensors all;
    for (const Tensor& weight : weights) all.push_back(silu(matmul(given[0], weight, false, true)));
    return all;
  };
  for (const Tensor& x : {x_.slice(0, 0, 1), x_}) {
    const Tensors expected = block({&x, 1});
    const Tensors got = compile(block)({x});
    for (size_t index = 0; index < got.size(); ++index)
      expect_same_numbers(got[index], expected[index]);
  }

  api::Recorder recorder;
  const api::Recorder::Scope scope(recorder);
  const auto program = recorder.finish(block(Tensors{recorder.argument(x_)})).program;
  EXPECT_EQ(api::with_joint_products(program, program::Sharing(program->buffers))->nodes.size(),
            1 + weights.size());
}

TEST_F(Programs, RunConcurrentlyInOneContext) {
  const auto run = [&, shared = Context::current()] {
    const ContextScope scope(shared);
    for (int turn = 0; turn < 4; ++turn) expect_same_numbers(layer_({x_, ids_})[0], expected_);
  };
  const std::jthread others[] = {std::jthread(run), std::jthread(run)};
  run();
}

TEST_F(Programs, AFailedStageStopsAllThreadsAndHarmsNoLaterRun) {
  const Tensor wrong = ids_.clone();
  wrong.data<int32_t>()[79] = 2;
  for (int turn = 0; turn < 3; ++turn) {
    EXPECT_THAT(
        [&] {
          layer_({x_, wrong});
        },
        ThrowsMessage<InvalidArgument>(testing::StartsWith("moe_experts: ids")));
    expect_same_numbers(layer_({x_, ids_})[0], expected_);
  }
}

TEST_F(Programs, AnInterruptAtAnyCheckStopsAllThreadsAndHarmsNoLaterRun) {
  int stops = 0;
  for (int stop_at = 0; stop_at < 200; stop_at = stop_at * 3 / 2 + 1) {
    int checks = 0;
    try {
      const InterruptScope interrupts([&] {
        if (checks++ == stop_at) throw Interrupted("stop");
      });
      expect_same_numbers(layer_({x_, ids_})[0], expected_);
    } catch (const Interrupted&) {
      ++stops;
    }
  }
  EXPECT_GT(stops, 0);
  expect_same_numbers(layer_({x_, ids_})[0], expected_);
}

TEST_F(Programs, ABadOneGetsTheEagerCallsErrorWhenItIsRecorded) {
  const Block bad[] = {
      [&](Given given) { return Tensors{matmul(silu(given[0]), given[0])}; },
      [&](Given given) { return Tensors{silu(given[1])}; },
      [&](Given given) { return Tensors{silu_out(given[0].slice(0, 0, 3), given[0])}; },
      [&](Given given) { return Tensors{topk(given[0], 300).values}; },
      [&](Given given) { return Tensors{matmul(given[0], pack(w_.select(0, 0)), true)}; },
      [&](Given given) { return Tensors{moe_experts(given[0], given[0], weights_, w_, w_, w_)}; },
      [&](Given given) { return Tensors{given[0].slice(0, 0, 81)}; },
  };
  const Tensors arguments{x_, ids_};
  for (const Block& block : bad) {
    std::string eager = "nothing was thrown";
    try {
      block(arguments);
    } catch (const InvalidArgument& error) {
      eager = error.what();
    }
    EXPECT_THAT([&] { Program::record(block, arguments); }, ThrowsMessage<InvalidArgument>(eager));
    EXPECT_FALSE(Program::is_recording());
  }
}

TEST_F(Programs, RefuseWhatWouldHappenOnlyOnce) {
  const auto expect_refusal = [&](const char* why, const std::function<Tensor(const Tensor&)>& op) {
    EXPECT_THAT([&] { compile([&](Given given) { return Tensors{op(given[0])}; })({x_}); },
                ThrowsMessage<InvalidArgument>(HasSubstr(why)));
  };
  expect_refusal("placeholder", [](const Tensor& x) { return pack(silu(x)); });
  expect_refusal("out must be an argument",
                 [&](const Tensor& x) { return silu_out(x_.clone(), x); });
  Tensor leaked;
  compile([&](Given given) { return Tensors{leaked = silu(given[0])}; })({x_});
  expect_refusal("placeholder", [&](const Tensor& x) { return add(x, leaked); });
  EXPECT_THAT([&] { silu(leaked); }, ThrowsMessage<InvalidArgument>(HasSubstr("placeholder")));
}

TEST_F(Programs, TakeOnlyArgumentsLikeTheExamples) {
  const Program program =
      Program::record([](Given given) { return Tensors{silu(given[0])}; }, {&x_, 1});
  EXPECT_THAT([&] { program({x_, x_}); }, ThrowsMessage<InvalidArgument>(HasSubstr("expected 1")));
  for (const Tensor& other : {x_.slice(0, 1, 80), x_.to(DType::Float16), Tensor(),
                              x_.swap_dims(0, 1).clone().swap_dims(0, 1)}) {
    EXPECT_THAT([&] { program({other}); },
                ThrowsMessage<InvalidArgument>(HasSubstr("argument 0 must be as it was recorded")));
  }
}

TEST_F(Programs, ReadTheirConstantsAnewAndLetGoOfThem) {
  std::weak_ptr<const void> memory;
  {
    const Tensor constant = x_.clone();
    memory = constant.owner();
    const Compiled block =
        compile([constant](Given given) { return Tensors{add(given[0], constant)}; });
    block({x_});
    constant.copy_from(expected_);
    expect_same_numbers(block({x_})[0], add(x_, expected_));
  }
  EXPECT_TRUE(memory.expired());
}

TEST_F(Programs, AreRecordedAgainOnlyForOtherShapesOrArithmeticOrOnceForgotten) {
  int recordings = 0;
  const Compiled block = compile([&](Given given) {
    ++recordings;
    return Tensors{silu(given[0])};
  });
  const auto recordings_after = [&](const Tensor& x) {
    block({x});
    return recordings;
  };
  EXPECT_EQ(recordings_after(x_), 1);
  EXPECT_EQ(recordings_after(expected_), 1);
  {
    const ContextScope scope(Context({.threads = 2}));
    EXPECT_EQ(recordings_after(x_), 1);
    const ContextScope exact(Context({.exact_activations = true}));
    EXPECT_EQ(recordings_after(x_), 2);
  }
  for (int rows = 1; rows <= 64; ++rows) block({x_.slice(0, 0, rows)});
  EXPECT_EQ(recordings_after(x_.slice(0, 0, 1)), 66);
  EXPECT_EQ(recordings_after(x_), 67);
}

TEST_F(Programs, AContextKeepsABoundedNumberOfSchedules) {
  const Tensor row = x_.reshaped({x_.numel()});
  for (int count = 1; count <= 1100; ++count) silu(row.slice(0, 0, count));
  EXPECT_THAT(api::Session().kept_schedules(), testing::AllOf(testing::Gt(512), testing::Le(1024)));
}

TEST_F(Programs, HaveNoNodeForAViewOrForWhatNobodyReads) {
  api::Recorder recorder;
  const api::Recorder::Scope scope(recorder);
  const Tensor x = recorder.argument(x_);
  const Tensor turned = transpose(reshape(x, {80, 2, 128}), {1, 0, 2});
  softmax(turned);
  const Tensor active = silu(turned);
  const Tensor gradient = multiply_grad(active, active, active).y_grad;
  const auto program = recorder.finish({&gradient, 1}).program;
  ASSERT_EQ(program->nodes.size(), 2);
  EXPECT_EQ(program->nodes[0].name, "silu");
  EXPECT_FALSE(program->nodes[1].outputs[0].defined());
}

}  // namespace
}  // namespace moemesh::test
