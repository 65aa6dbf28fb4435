#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "c_api/arrays.h"
#include "c_api/count_allocations.h"
#include "cpu/random_tensors.h"
#include "moemesh/moemesh.h"

namespace moemesh::test {
namespace {

class CRecorder : public ::testing::Test {
 protected:
  using Array = const moemesh_array*;
  using CProgram = Owned<moemesh_program, moemesh_program_free>;

  static void expect_ok(moemesh_status status) {
    EXPECT_EQ(status, MOEMESH_OK) << moemesh_last_error();
  }
  static void expect_refused(moemesh_status status, const char* message) {
    EXPECT_EQ(status, MOEMESH_INVALID_ARGUMENT);
    EXPECT_THAT(moemesh_last_error(), ::testing::HasSubstr(message));
  }
  [[nodiscard]] Array argument(const Tensor& like) const {
    Array placeholder = nullptr;
    expect_ok(moemesh_recorder_argument(recorder_, CArray(like), &placeholder));
    return placeholder;
  }
  [[nodiscard]] CProgram finish() const {
    return CProgram(
        [&](moemesh_program** made) { return moemesh_recorder_finish(recorder_, made); });
  }

  std::mt19937 random_{4};
  const Tensor x_ = random_floats({8, 64}, random_);
  const Owned<moemesh_recorder, moemesh_recorder_free> recorder_{
      [](moemesh_recorder** made) { return moemesh_recorder_create(nullptr, made); }};
};

TEST_F(CRecorder, ALayerRunsInPlaceWithoutAllocating) {
  const Tensor w = random_weights({4, 64, 64}, DType::Q4_0, random_);
  const Tensor router = random_floats({4, 64}, random_);
  Array x = argument(x_);
  auto norm = moemesh_rms_norm_options_default();
  norm.weight = argument(router.select(0, 0));
  Array normed = nullptr;
  Array ids = nullptr;
  Array weights = nullptr;
  Array y = nullptr;
  expect_ok(moemesh_record_rms_norm(recorder_, x, &norm, &normed));
  expect_ok(moemesh_record_moe_routing_topk(recorder_, normed, borrowed(router), 2, nullptr, &ids,
                                            &weights));
  EXPECT_TRUE(ids->dtype == MOEMESH_INT32 && ids->shape[0] == 8 && ids->shape[1] == 2);
  const CWeights down([&](moemesh_weights** made) {
    return moemesh_recorder_weights_argument(recorder_, borrowed(w), made);
  });
  expect_ok(moemesh_record_moe_experts(recorder_, normed, ids, weights, borrowed(w), borrowed(w),
                                       down, nullptr, &y));
  expect_ok(moemesh_record_add(recorder_, x, y, nullptr, &x));
  const CProgram program = finish();

  for (const int turn : {0, 1}) {
    const Tensor tokens = random_floats({8, 64}, random_);
    const Tensor input = rms_norm(tokens, router.select(0, turn));
    const auto routed = moe_routing_topk(input, router, 2);
    const Tensor other = random_weights({4, 64, 64}, DType::Q4_0, random_);
    const Tensor expected =
        add(tokens, moe_experts(input, routed.ids, routed.weights, w, w, other));
    const moemesh_array arrays[] = {CArray(tokens), CArray(router.select(0, turn))};
    const CWeights layer = borrowed(other);
    const moemesh_argument arguments[] = {
        {arrays, nullptr}, {arrays + 1, nullptr}, {nullptr, layer}};
    expect_ok(moemesh_program_prepare(nullptr, program, arguments, 3));
    const int64_t count =
        allocations_of([&] { expect_ok(moemesh_program_run(nullptr, program, arguments, 3)); });
    EXPECT_EQ(count == 0, turn == 1);
    EXPECT_TRUE(same_bits(tokens, expected));
  }
}

TEST_F(CRecorder, APartOfAResultServesAsWeights) {
  const Tensor out = Tensor::zeros({8, 3}, DType::Float32);
  Array x = argument(x_);
  Array target = argument(out);
  Array active = nullptr;
  Array rows = nullptr;
  expect_ok(moemesh_record_silu(recorder_, x, nullptr, &active));
  expect_ok(moemesh_recorder_view(recorder_, active, active->strides[0],
                                  CArray(x_.slice(0, 0, 6, 2)), &rows));
  const CWeights w(
      [&](moemesh_weights** made) { return moemesh_recorder_weights(recorder_, rows, made); });
  auto options = moemesh_matmul_options_default();
  options.transpose_y = 1;
  expect_ok(moemesh_record_matmul(recorder_, x, w, &options, &target));
  const moemesh_array arrays[] = {CArray(x_), CArray(out)};
  const moemesh_argument arguments[] = {{arrays, nullptr}, {arrays + 1, nullptr}};
  expect_ok(moemesh_program_run(nullptr, finish(), arguments, 2));
  EXPECT_TRUE(same_bits(out, matmul(x_, silu(x_).slice(0, 1, 7, 2), false, true)));
}

TEST_F(CRecorder, MistakesAreRefusedAndLeaveItUsable) {
  Array x = argument(x_);
  Array y = nullptr;
  const CArray constant(x_);
  expect_refused(moemesh_record_add(recorder_, x, CArray(x_.slice(1, 0, 5)), nullptr, &y), "add: ");
  expect_refused(moemesh_record_silu(nullptr, x, nullptr, &y), "recorder is null");
  expect_refused(moemesh_record_silu(recorder_, x, nullptr, nullptr), "is null");
  expect_refused(moemesh_silu(nullptr, x, nullptr, constant), "has no data");
  for (const int64_t offset : {int64_t{-4}, int64_t{4}, INT64_MAX, INT64_MIN}) {
    expect_refused(moemesh_recorder_view(recorder_, x, offset, constant, &y), "is no part of");
  }
  y = constant;
  expect_refused(moemesh_record_silu(recorder_, x, nullptr, &y), "must be a placeholder");
  expect_ok(moemesh_record_silu(recorder_, x, nullptr, &x));
  const CProgram program = finish();
  expect_refused(moemesh_record_silu(recorder_, x, nullptr, &x), "has finished");
  expect_refused(moemesh_program_run(nullptr, program, nullptr, 1), "arguments is null");
  const auto run = [&](Array array) {
    const moemesh_argument only = {array, nullptr};
    return moemesh_program_run(nullptr, program, &only, 1);
  };
  expect_refused(run(nullptr), "an argument is null");
  expect_refused(run(CArray(x_.slice(0, 0, 2))), "as it was recorded");
  const Tensor expected = silu(x_);
  expect_ok(run(constant));
  EXPECT_TRUE(same_bits(x_, expected));
}

}  // namespace
}  // namespace moemesh::test
