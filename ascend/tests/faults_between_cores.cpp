#include "op_kernel/moe_cube.h"
#include "tests/fault_fixture.h"

namespace ascend_test {
namespace {

template <typename T, bool may_transpose = false>
using Matmul =
    MatmulImpl<MatmulType<TPosition::GM, CubeFormat::ND, T>,
               MatmulType<TPosition::GM, CubeFormat::ND, T, may_transpose>,
               MatmulType<TPosition::GM, CubeFormat::ND, typename SumOf<T>::Type>,
               MatmulType<TPosition::GM, CubeFormat::ND, typename SumOf<T>::Type>, CFG_MDL>;

bool is_vector_core(int64_t index) { return ASCEND_IS_AIV && GetBlockIdx() == index; }

TCubeTiling small_tiling() {
  return make_cube_tiling(ascend_sim::find_soc("910B1").platform, 16, 16, 32);
}

// Writes 16 x 16 floats to the start of the workspace.
template <typename T>
void multiply(const Scene& s, T& matmul, bool transposed = false, int pitch = 32) {
  matmul.SetOrgShape(16, 16, pitch, 32, 16);
  matmul.SetSingleShape(16, 16, 32);
  matmul.SetTensorA(s.halves, false);
  matmul.SetTensorB(s.halves, transposed);
  matmul.template IterateAll<false>(s.workspace, 0);
}

void multiply_once(const Scene& s, const TCubeTiling& tiling, bool transposed = false,
                   int pitch = 32) {
  if ASCEND_IS_AIV
    return;
  Matmul<half> matmul;
  matmul.Init(&tiling, &s.pipe);
  multiply(s, matmul, transposed, pitch);
  matmul.End();
}

void multiply_int8(const Scene& s, int32_t base_n, bool transposed) {
  if ASCEND_IS_AIV
    return;
  TCubeTiling tiling = make_cube_tiling(ascend_sim::find_soc("910B1").platform, 16, 16, 32, 1);
  tiling.baseN = base_n;
  Multiplier<int8_t, true> multiplier(tiling, s.pipe);
  const Matrix<int8_t> codes{s.codes, 32};
  multiplier.multiply({s.sums, 16}, codes, codes, {16, 16, 32}, transposed);
  multiplier.finish();
}

}  // namespace

// --- Races

MIXED_FAULT(two_cores_write_one_byte, kCoreRace, "after the write by vector core") {
  if ASCEND_IS_AIV
    store(s.workspace[GetBlockIdx() * (s.faulty ? 2 : 3)], s.zeros(), 3);
}

MIXED_FAULT(read_without_a_barrier, kCoreRace, "after the write by vector core 0") {
  if ASCEND_IS_AIC
    return;
  if (is_vector_core(0)) store(s.workspace, s.zeros(), 8);
  if (!s.faulty) SyncAll();
  if (is_vector_core(1)) load(s.fresh(), s.workspace, 8);
}

MIXED_FAULT(flag_follows_the_wrong_pipe, kCoreRace, "Cube core 0 (FIX)") {
  multiply_once(s, small_tiling());
  if ASCEND_IS_AIV {
    CrossCoreWaitFlag(0);
    load(s.fresh(), s.workspace, 8);
  } else if (s.faulty) {
    CrossCoreSetFlag<2, PIPE_MTE2>(0);
  } else {
    CrossCoreSetFlag<2, PIPE_FIX>(0);
  }
}

MIXED_FAULT(slot_is_refilled_while_it_is_read, kCoreRace, "after the read by vector core") {
  multiply_once(s, small_tiling());
  SyncAll<false>();
  if ASCEND_IS_AIV {
    if (s.faulty) CrossCoreSetFlag<2, PIPE_MTE2>(0);
    load(s.fresh(), s.workspace, 8);
    if (!s.faulty) CrossCoreSetFlag<2, PIPE_MTE2>(0);
  } else {
    CrossCoreWaitFlag(0);
    multiply_once(s, small_tiling());
  }
}

MIXED_FAULT(scalar_cache_is_flushed_too_early, kStaleCache, "not invalidated") {
  const auto flush = [&s] {
    DataCacheCleanAndInvalid<float, CacheLine::ENTIRE_DATA_CACHE, DcciDst::CACHELINE_OUT>(
        s.workspace);
  };
  if (is_vector_core(0)) store(s.workspace, s.zeros(), 8);
  if (s.faulty) flush();
  SyncAll<false>();
  if (!s.faulty) flush();
  s.workspace.GetValue(0);
}

// --- Flags and deadlock

MIXED_FAULT(idle_vector_core_does_not_answer, kDeadlock, "Cube core 0 waiting for flag 1") {
  if ASCEND_IS_AIC {
    CrossCoreWaitFlag(1);
  } else if (is_vector_core(0) || !s.faulty) {
    CrossCoreSetFlag<2, PIPE_MTE3>(1);
  }
}

MIXED_FAULT(core_skips_a_barrier, kDeadlock, "and 1 more") {
  if (!s.faulty || !is_vector_core(1)) SyncAll<false>();
}

MIXED_FAULT(peer_does_not_set_its_flag, kDeadlock, "vector core 0 waiting") {
  if (ASCEND_IS_AIC || (s.faulty && is_vector_core(1))) return;
  CrossCoreSetFlag<0, PIPE_MTE3>(2);
  CrossCoreSetFlag<1, PIPE_MTE3>(3);
  CrossCoreWaitFlag(2);
  CrossCoreWaitFlag(3);
}

MIXED_FAULT(counter_passes_fifteen, kFlag, "more than 15") {
  const int sets = s.faulty ? 16 : 15;
  for (int i = 0; ASCEND_IS_AIC && i < sets; ++i) CrossCoreSetFlag<2, PIPE_FIX>(0);
  SyncAll<false>();
  for (int i = 0; ASCEND_IS_AIV && i < sets; ++i) CrossCoreWaitFlag(0);
}

MIXED_FAULT(cross_core_flag_is_left_set, kFlag, "cross-core flag 4 is left set") {
  if ASCEND_IS_AIC {
    CrossCoreSetFlag<2, PIPE_FIX>(4);
  } else if (!s.faulty) {
    CrossCoreWaitFlag(4);
  }
}

MIXED_FAULT(flag_id_of_sync_all, kParameter, "flag id") {
  if (s.faulty) CrossCoreWaitFlag(11);
}

// --- The wrong core

VECTOR_FAULT(barrier_without_a_mix_type, kWrongCore, "MIX") {
  if (s.faulty) SyncAll();
}

MIXED_FAULT(ub_on_a_cube_core, kWrongCore, "no UB") {
  if (s.faulty || ASCEND_IS_AIV) s.zeros();
}

MIXED_FAULT(matmul_on_a_vector_core, kWrongCore, "Cube core") {
  const TCubeTiling tiling = small_tiling();
  Matmul<half> matmul;
  if (s.faulty || ASCEND_IS_AIC) matmul.Init(&tiling, &s.pipe);
}

TEST(more_blocks_than_cores) {
  ascend_sim::Launch launch;
  launch.entry = [](GM_ADDR, GM_ADDR) { KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2); };
  launch.block_dim = 24;
  CHECK(run(ascend_sim::find_soc("910B2"), launch).vector_cores == 48);
  expect_fault(Rule::kParameter, "1 to 20", [&] { run(ascend_sim::find_soc("910B3"), launch); });
}

// --- The Cube

MIXED_FAULT(l0b_overflow, kCapacity, "L0B") {
  TCubeTiling tiling = small_tiling();
  tiling.baseN = 256;
  tiling.baseK = s.faulty ? 128 : 64;
  multiply_once(s, tiling);
}

MIXED_FAULT(l0a_overflow, kCapacity, "L0A") {
  TCubeTiling tiling = small_tiling();
  tiling.baseM = s.faulty ? 528 : 512;
  multiply_once(s, tiling);
}

MIXED_FAULT(l0c_overflow, kCapacity, "L0C") {
  TCubeTiling tiling = small_tiling();
  tiling.baseM = s.faulty ? 144 : 128;
  tiling.baseN = 256;
  multiply_once(s, tiling);
}

MIXED_FAULT(l1_overflow, kCapacity, "L1") {
  TCubeTiling tiling = small_tiling();
  tiling.stepKa = tiling.depthA1 = s.faulty ? 510 : 509;
  multiply_once(s, tiling);
}

MIXED_FAULT(base_block_is_not_whole_fractals, kMatmul, "multiple of 16") {
  TCubeTiling tiling = small_tiling();
  tiling.baseM = s.faulty ? 24 : 32;
  multiply_once(s, tiling);
}

MIXED_FAULT(depth_is_not_whole_steps, kMatmul, "depth") {
  TCubeTiling tiling = small_tiling();
  tiling.depthB1 = s.faulty ? 3 : 1;
  multiply_once(s, tiling);
}

MIXED_FAULT(transpose_without_is_trans, kMatmul, "isTrans") {
  multiply_once(s, small_tiling(), s.faulty);
}

MIXED_FAULT(int8_block_is_not_whole_fractals, kMatmul, "multiple of 32") {
  multiply_int8(s, s.faulty ? 16 : 32, true);
}

MIXED_FAULT(int8_is_not_transposed_as_declared, kMatmul, "just as isTrans") {
  multiply_int8(s, 32, !s.faulty);
}

MIXED_FAULT(row_pitch_passes_16_bits, kParameter, "row pitch") {
  multiply_once(s, small_tiling(), false, s.faulty ? 65536 : 64);
}

MIXED_FAULT(two_matmuls_without_end, kMatmul, "another matmul") {
  if ASCEND_IS_AIV
    return;
  const TCubeTiling tiling = small_tiling();
  Matmul<half> first;
  Matmul<half> second;
  first.Init(&tiling, &s.pipe);
  second.Init(&tiling, &s.pipe);
  multiply(s, first);
  if (!s.faulty) first.End();
  PipeBarrier<PIPE_ALL>();
  multiply(s, second);
  second.End();
}

}  // namespace ascend_test
