#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "moemesh/moemesh.h"

namespace moemesh {
namespace {

using namespace std::chrono_literals;

TEST(Pending, ReturnsBeforeTheWorkEndsAndKeepsTheOrder) {
  std::promise<void> release;
  const std::future<void> released = release.get_future();
  std::vector<int> order;
  const Pending first = submit([&] {
    released.wait();
    order.push_back(1);
    return Tensor();
  });
  const Pending second = submit([&] {
    order.push_back(2);
    return Tensor::zeros({3}, DType::Float32);
  });
  EXPECT_FALSE(first.done());
  EXPECT_FALSE(second.wait_for(1ms));
  release.set_value();
  EXPECT_EQ(second.result().numel(), 3);
  EXPECT_TRUE(first.done());
  EXPECT_EQ(order, (std::vector{1, 2}));
}

TEST(Pending, ThrowsTheCallsError) {
  const Pending call = submit_moe_experts({}, {}, {}, {}, {}, {});
  EXPECT_THROW((void)call.result(), InvalidArgument);
}

TEST(Pending, ACallThatSubmitsAnotherFailsInsteadOfHanging) {
  const Pending call = submit([] { return submit([] { return Tensor(); }).result(); });
  EXPECT_THROW((void)call.result(), InvalidArgument);
}

TEST(Pending, WaitsWhenDroppedAndReleasesInputsOnThatThread) {
  bool ran = false;
  std::thread::id released_on;
  std::shared_ptr<bool> input(&ran, [&](bool*) { released_on = std::this_thread::get_id(); });
  submit([input = std::move(input)] {
    std::this_thread::sleep_for(5ms);
    *input = true;
    return Tensor();
  });
  EXPECT_TRUE(ran);
  EXPECT_EQ(released_on, std::this_thread::get_id());
}

TEST(Pending, KeepsTheContextThatItWasSubmittedIn) {
  std::promise<void> go;
  const Pending blocker = submit([&] {
    go.get_future().wait();
    return Tensor();
  });
  std::optional<ContextScope> scope(Context({.threads = 5}));
  set_exact_activations(true);
  const Pending later = submit([] {
    return Tensor::empty({num_threads(), exact_activations(), batch_invariant()}, DType::Int8);
  });
  scope.reset();
  set_exact_activations(false);
  set_batch_invariant(true);
  go.set_value();
  EXPECT_EQ(later.result().shape(), (Shape{5, 1, 0}));
  set_batch_invariant(false);
}

TEST(Pending, ACancelledCallStopsOrNeverStarts) {
  std::promise<void> started;
  const Pending endless = submit([&] {
    started.set_value();
    for (const Tensor x = Tensor::zeros({8}, DType::Float32);;) static_cast<void>(silu(x));
    return Tensor();
  });
  bool ran = false;
  const Pending queued = submit([&] {
    ran = true;
    return Tensor();
  });
  started.get_future().wait();
  queued.cancel();
  EXPECT_TRUE(queued.done());
  endless.cancel();
  EXPECT_THROW(static_cast<void>(endless.result()), Interrupted);
  EXPECT_THROW(static_cast<void>(queued.result()), Interrupted);
  static_cast<void>(submit([] { return Tensor(); }).result());
  EXPECT_FALSE(ran);
}

TEST(Pending, ServesManySubmitters) {
  const auto submit_many = [] {
    const Tensor x = Tensor::zeros({4}, DType::Float32);
    const Trace trace;
    for (int call = 0; call < 50; ++call) (void)submit([x] { return silu(x); }).result();
    return trace.events().size();
  };
  auto other = std::async(std::launch::async, submit_many);
  EXPECT_EQ(submit_many(), 50);
  EXPECT_EQ(other.get(), 50);
}

}  // namespace
}  // namespace moemesh
