#include "moemesh/context.h"

#include <gtest/gtest.h>

#include <thread>
#include <tuple>

#include "moemesh/error.h"
#include "moemesh/runtime.h"

namespace moemesh {
namespace {

std::tuple<int, bool, bool> settings() {
  return {num_threads(), exact_activations(), batch_invariant()};
}

class Contexts : public testing::Test {
 protected:
  void SetUp() override { set_num_threads(7); }
  void TearDown() override {
    set_num_threads(0);
    set_batch_invariant(false);
  }
};

TEST_F(Contexts, InheritWhatTheyLeaveOutAndHoldForOneThread) {
  const Context inner({.threads = 3});
  {
    const ContextScope outer(Context({.threads = 2, .exact_activations = true}));
    const ContextScope scope(inner);
    EXPECT_EQ(settings(), std::tuple(3, true, false));
    set_batch_invariant(true);
    set_num_threads(9);
    EXPECT_EQ(settings(), std::tuple(3, true, true));
    std::thread([] { EXPECT_EQ(settings(), std::tuple(9, false, true)); }).join();
  }
  const ContextScope again(inner);
  inner.set_threads(4);
  EXPECT_EQ(settings(), std::tuple(4, false, true));
}

TEST_F(Contexts, ScopesMayEndInAnyOrder) {
  std::optional<ContextScope> first(Context({.exact_activations = true}));
  std::optional<ContextScope> second(Context({.threads = 3}));
  first.reset();
  EXPECT_EQ(settings(), std::tuple(3, false, false));
  second.reset();
  EXPECT_EQ(settings(), std::tuple(7, false, false));
}

TEST_F(Contexts, TheCurrentOneCarriesEverythingToAnotherThread) {
  const ContextScope scope(Context({.exact_activations = true}));
  const Context carried = Context::current();
  set_num_threads(2);
  set_batch_invariant(true);
  std::thread([&] {
    const ContextScope there(carried);
    EXPECT_EQ(settings(), std::tuple(7, true, false));
  }).join();
}

TEST_F(Contexts, RefuseAWrongCount) {
  EXPECT_THROW(Context({.threads = -1}), InvalidArgument);
  EXPECT_THROW(Context().set_threads(1025), InvalidArgument);
}

}  // namespace
}  // namespace moemesh
