#include <cmath>

#include "tests/fault_fixture.h"

namespace ascend_test {

using InQueue = TQue<TPosition::VECIN, 1>;

// --- Capacity

VECTOR_FAULT(ub_overflow, kCapacity, "UB offers 188160") {
  s.fresh<uint8_t>(184 * 1024 - 256 + (s.faulty ? 1 : 0));
}

VECTOR_FAULT(too_many_buffers, kCapacity, "64 buffers") {
  for (int i = 0; i < (s.faulty ? 65 : 64); ++i) s.fresh();
}

VECTOR_FAULT(too_many_queue_buffers, kCapacity, "8 queue buffers") {
  InQueue queue;
  s.pipe.InitBuffer(queue, s.faulty ? 9 : 8, 32);
}

VECTOR_FAULT(event_ids_exhausted, kCapacity, "every id") {
  InQueue queue;
  s.pipe.InitBuffer(queue, s.faulty ? 7 : 6, 32);
  for (int i = 0; i < 7; ++i) {
    LocalTensor<float> tensor = queue.AllocTensor<float>();
    queue.FreeTensor(tensor);
  }
}

// --- Alignment, ranges and dtypes

VECTOR_FAULT(misaligned_operand, kAlignment, "multiple of 32") {
  Duplicate(s.fresh()[s.faulty ? 4 : 8], 0.0f, 8);
}

VECTOR_FAULT(misaligned_copy, kAlignment, "multiple of 32") {
  load(s.fresh()[s.faulty ? 1 : 8], s.input[1], 3);
}

VECTOR_FAULT(copy_of_half_an_element, kAlignment, "whole number") {
  DataCopyPad(s.workspace, s.zeros(), DataCopyExtParams(1, s.faulty ? 6 : 8, 0, 0, 0));
}

VECTOR_FAULT(misaligned_sort, kAlignment, "multiple of 128") {
  Sort32(s.fresh(), s.zeros()[s.faulty ? 8 : 32], s.zeros<uint32_t>(), 1);
}

VECTOR_FAULT(compare_of_part_of_a_repeat, kAlignment, "256 bytes") {
  Compare(s.fresh<uint8_t>(256), s.zeros(), s.zeros(), CMPMODE::EQ, s.faulty ? 32 : 64);
}

VECTOR_FAULT(mask_too_wide, kParameter, "mask must be 1 to 64") {
  const LocalTensor<float> a = s.zeros(128);
  Add(a, a, a, s.faulty ? 65 : 64, 1, BinaryRepeatParams(1, 1, 1, 8, 8, 8));
}

VECTOR_FAULT(too_many_repeats, kParameter, "1 to 255") {
  WholeReduceSum(s.fresh(256), s.zeros(), 64, s.faulty ? 256 : 255, 1, 1, 0);
}

VECTOR_FAULT(zero_count, kParameter, "count") { Exp(s.fresh(), s.zeros(), s.faulty ? 0 : 1); }

VECTOR_FAULT(zero_target_stride, kParameter, "block stride") {
  Add(s.fresh(), s.zeros(), s.zeros(), 64, 1, BinaryRepeatParams(s.faulty ? 0 : 1, 1, 1, 8, 8, 8));
}

VECTOR_FAULT(too_many_copy_blocks, kParameter, "blockCount") {
  DataCopyPad(s.workspace, s.zeros(), DataCopyExtParams(s.faulty ? 4096 : 2, 4, 0, 0, 0));
}

VECTOR_FAULT(sort_of_nan, kParameter, "NaN") {
  const LocalTensor<float> keys = s.zeros();
  keys.SetValue(3, s.faulty ? NAN : INFINITY);
  MOE_FENCE(S_V);
  Sort32(s.fresh(), keys, s.zeros<uint32_t>(), 1);
}

VECTOR_FAULT(merge_of_unsorted_list, kParameter, "not sorted") {
  const LocalTensor<float> list = s.zeros();
  list.SetValue(s.faulty ? 2 : 0, 1.0f);
  MOE_FENCE(S_V);
  const uint16_t lengths[4] = {4, 4, 0, 0};
  MrgSort(s.fresh(), MrgSortSrcList<float>(list, list, list, list),
          MrgSort4Info(lengths, false, 3, 1));
}

VECTOR_FAULT(bfloat16_arithmetic, kDtype, "bfloat16") {
  Add(s.fresh<half>(), s.zeros<half>(), s.zeros<half>(), 16);
  if (s.faulty) Add(s.fresh<bfloat16_t>(), s.zeros<bfloat16_t>(), s.zeros<bfloat16_t>(), 16);
}

VECTOR_FAULT(bfloat16_without_rounding, kDtype, "CAST_RINT") {
  Cast(s.fresh<bfloat16_t>(), s.zeros(), s.faulty ? RoundMode::CAST_NONE : RoundMode::CAST_RINT, 8);
}

VECTOR_FAULT(half_to_bfloat16, kDtype, "float32") {
  if (s.faulty) Cast(s.fresh<bfloat16_t>(), s.zeros<half>(), RoundMode::CAST_RINT, 8);
}

VECTOR_FAULT(float_to_int8, kDtype, "float16 to int8") {
  Cast(s.fresh<int8_t>(), s.zeros<half>(), RoundMode::CAST_RINT, 8);
  if (s.faulty) Cast(s.fresh<int8_t>(), s.zeros(), RoundMode::CAST_RINT, 8);
}

// --- Bounds and overlap

VECTOR_FAULT(gather_past_its_source, kBounds, "UB buffer") {
  Gather(s.fresh(), s.zeros(), s.zeros<uint32_t>(), s.faulty ? 256 : 252, 8);
}

VECTOR_FAULT(gather_between_elements, kAlignment, "multiple of 4") {
  Gather(s.fresh(), s.zeros(), s.zeros<uint32_t>(), s.faulty ? 2 : 4, 8);
}

TEST(output_shares_memory_with_an_input) {
  std::array<float, 16> values{};
  ascend_sim::Launch launch;
  launch.entry = [](GM_ADDR, GM_ADDR) { KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY); };
  launch.tensors = {{"x", values.data(), 36, false}, {"y", values.data() + 8, 32, true}};
  expect_fault(Rule::kOverlap, "y shares memory with x",
               [&] { run(ascend_sim::find_soc("910B1"), launch); });
}

VECTOR_FAULT(past_the_ub_buffer, kBounds, "UB buffer") {
  Exp(s.fresh(128), s.zeros(64), s.faulty ? 65 : 64);
}

VECTOR_FAULT(stride_past_the_ub_buffer, kBounds, "UB buffer") {
  WholeReduceSum(s.fresh(), s.zeros(128), 64, 2, 1, 1, s.faulty ? 9 : 8);
}

VECTOR_FAULT(past_the_gm_tensor, kBounds, "end of input") {
  load(s.fresh(), s.input[kFloats - 8], s.faulty ? 9 : 8);
}

VECTOR_FAULT(write_to_an_input, kBounds, "is an input") {
  store(s.faulty ? s.input : s.workspace, s.zeros(), 8);
}

VECTOR_FAULT(partial_overlap, kOverlap, "overlaps") {
  const LocalTensor<float> a = s.zeros();
  Exp(a[s.faulty ? 8 : 16], a, 16);
}

VECTOR_FAULT(widening_in_place, kOverlap, "overlaps") {
  const LocalTensor<half> a = s.zeros<half>();
  Cast(a.ReinterpretCast<float>()[s.faulty ? 0 : 8], a, RoundMode::CAST_NONE, 16);
}

// --- Uninitialised and unread data

VECTOR_FAULT(padding_reaches_a_store, kUninitialized, "never written") {
  const LocalTensor<float> a = s.fresh();
  load(a, s.input, 5);
  MOE_FENCE(MTE2_V);
  Exp(a, a, 8);
  MOE_FENCE(V_MTE3);
  store(s.workspace, a, s.faulty ? 6 : 5);
}

VECTOR_FAULT(unwritten_lanes_are_reduced, kUninitialized, "never written") {
  WholeReduceSum(s.fresh(), s.faulty ? s.fresh() : s.zeros(), 8, 1, 1, 1, 8);
}

VECTOR_FAULT(unwritten_scalar, kUninitialized, "never written") {
  const LocalTensor<float> a = s.fresh();
  a.SetValue(0, 1.0f);
  a.GetValue(s.faulty ? 1 : 0);
}

VECTOR_FAULT(unwritten_workspace, kUninitialized, "byte 32 of the workspace") {
  store(s.workspace, s.zeros(), 8);
  MOE_FENCE(MTE3_MTE2);
  load(s.fresh(), s.workspace, s.faulty ? 9 : 8);
}

VECTOR_FAULT(load_is_overwritten, kUnreadLoad, "nothing has read") {
  const LocalTensor<float> a = s.fresh();
  load(a, s.input, 8);
  MOE_FENCE(MTE2_V);
  Exp(a, s.faulty ? s.zeros() : a, 8);
}

TEST(unwritten_output) {
  float output = 0;
  ascend_sim::Launch launch;
  launch.tensors = {{"y", &output, sizeof output, true}};
  launch.entry = [](GM_ADDR, GM_ADDR) { KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY); };
  expect_fault(Rule::kUninitialized, "byte 0 of y",
               [&] { run(ascend_sim::find_soc("910B1"), launch); });
}

// --- Leases

VECTOR_FAULT(queue_without_init_buffer, kBufferUse, "InitBuffer") {
  InQueue queue;
  if (!s.faulty) s.pipe.InitBuffer(queue, 1, 32);
  LocalTensor<float> a = queue.AllocTensor<float>();
  queue.FreeTensor(a);
}

VECTOR_FAULT(tensor_is_never_freed, kBufferUse, "never freed") {
  InQueue queue;
  s.pipe.InitBuffer(queue, 1, 32);
  LocalTensor<float> a = queue.AllocTensor<float>();
  if (!s.faulty) queue.FreeTensor(a);
}

VECTOR_FAULT(tensor_is_freed_twice, kBufferUse, "has been freed") {
  InQueue queue;
  s.pipe.InitBuffer(queue, 1, 32);
  LocalTensor<float> a = queue.AllocTensor<float>();
  for (int i = 0; i < (s.faulty ? 2 : 1); ++i) queue.FreeTensor(a);
}

VECTOR_FAULT(tensor_of_an_earlier_lease, kBufferUse, "has been freed") {
  InQueue queue;
  s.pipe.InitBuffer(queue, 1, 32);
  LocalTensor<float> old = queue.AllocTensor<float>();
  queue.FreeTensor(old);
  LocalTensor<float> renewed = queue.AllocTensor<float>();
  load(s.faulty ? old : renewed, s.input, 8);
  queue.FreeTensor(renewed);
}

VECTOR_FAULT(tensor_is_used_before_dequeue, kBufferUse, "between EnQue and DeQue") {
  InQueue queue;
  s.pipe.InitBuffer(queue, 1, 32);
  LocalTensor<float> a = queue.AllocTensor<float>();
  load(a, s.input, 8);
  queue.EnQue(a);
  if (!s.faulty) a = queue.DeQue<float>();
  Exp(a, a, 8);
  queue.FreeTensor(a);
}

VECTOR_FAULT(no_free_buffer, kBufferUse, "no free buffer") {
  InQueue queue;
  s.pipe.InitBuffer(queue, s.faulty ? 1 : 2, 32);
  LocalTensor<float> a = queue.AllocTensor<float>();
  LocalTensor<float> b = queue.AllocTensor<float>();
  queue.FreeTensor(a);
  queue.FreeTensor(b);
}

VECTOR_FAULT(buffer_outlives_reset, kBufferUse, "has been freed") {
  const LocalTensor<float> a = s.zeros();
  if (s.faulty) s.pipe.Reset();
  Exp(a, a, 8);
}

VECTOR_FAULT(second_pipe, kBufferUse, "one TPipe") {
  if (s.faulty) const TPipe second;
}

// --- Synchronisation within a core

VECTOR_FAULT(vector_reads_an_unfinished_load, kPipeHazard, "flag MTE2_V") {
  const LocalTensor<float> a = s.fresh();
  load(a, s.input, 8);
  if (!s.faulty) MOE_FENCE(MTE2_V);
  Exp(a, a, 8);
}

VECTOR_FAULT(dependent_vector_instructions, kPipeHazard, "PipeBarrier<PIPE_V>") {
  const LocalTensor<float> a = s.zeros();
  Exp(a, a, 8);
  if (!s.faulty) PipeBarrier<PIPE_V>();
  Exp(a, a, 8);
}

VECTOR_FAULT(load_overwrites_a_running_store, kPipeHazard, "flag MTE3_MTE2") {
  const LocalTensor<float> a = s.zeros();
  store(s.workspace, a, 8);
  if (!s.faulty) MOE_FENCE(MTE3_MTE2);
  load(a, s.input, 8);
}

VECTOR_FAULT(scalar_reads_an_unfinished_result, kPipeHazard, "flag V_S") {
  const LocalTensor<float> a = s.fresh();
  Duplicate(a, 1.0f, 8);
  if (!s.faulty) MOE_FENCE(V_S);
  a.GetValue(0);
}

VECTOR_FAULT(flag_is_set_too_early, kPipeHazard, "flag MTE2_V") {
  const LocalTensor<float> a = s.fresh();
  if (s.faulty) SetFlag<HardEvent::MTE2_V>(0);
  load(a, s.input, 8);
  if (!s.faulty) SetFlag<HardEvent::MTE2_V>(0);
  WaitFlag<HardEvent::MTE2_V>(0);
  Exp(a, a, 8);
}

VECTOR_FAULT(vecin_queue_does_not_order_a_store, kPipeHazard, "flag MTE2_MTE3") {
  const auto copy_through = [&s](auto queue) {
    s.pipe.InitBuffer(queue, 1, 32);
    LocalTensor<float> a = queue.template AllocTensor<float>();
    load(a, s.input, 8);
    queue.EnQue(a);
    a = queue.template DeQue<float>();
    store(s.workspace, a, 8);
    queue.FreeTensor(a);
  };
  copy_through(TQueBind<TPosition::VECIN, TPosition::VECOUT, 1>());
  PipeBarrier<PIPE_ALL>();
  if (s.faulty) copy_through(InQueue());
}

VECTOR_FAULT(overlapping_stores, kPipeHazard, "of the workspace") {
  const LocalTensor<float> a = s.zeros();
  store(s.workspace, a, 8);
  if (!s.faulty) PipeBarrier<PIPE_MTE3>();
  store(s.workspace[7], a, 8);
}

VECTOR_FAULT(flag_is_set_twice, kFlag, "already set") {
  SetFlag<HardEvent::V_S>(0);
  SetFlag<HardEvent::V_S>(s.faulty ? 0 : 1);
  WaitFlag<HardEvent::V_S>(0);
  WaitFlag<HardEvent::V_S>(1);
}

VECTOR_FAULT(flag_is_left_set, kFlag, "left set") {
  SetFlag<HardEvent::V_S>(0);
  if (!s.faulty) WaitFlag<HardEvent::V_S>(0);
}

VECTOR_FAULT(wait_without_set, kDeadlock, "never set") {
  if (!s.faulty) SetFlag<HardEvent::V_S>(0);
  WaitFlag<HardEvent::V_S>(0);
}

VECTOR_FAULT(reserved_event_id, kParameter, "event id") {
  SetFlag<HardEvent::V_S>(s.faulty ? 6 : 5);
  WaitFlag<HardEvent::V_S>(5);
}

VECTOR_FAULT(scalar_barrier, kParameter, "PIPE_S") {
  if (s.faulty) PipeBarrier<PIPE_S>();
}

}  // namespace ascend_test
