#include <algorithm>
#include <stdexcept>

#include "moe_plan.h"

namespace moe_ascend {
namespace {

constexpr int64_t kFractalSide = 16;
constexpr int64_t kFractalRowBytes = 32;
constexpr int64_t kSumBytes = 4;
constexpr int64_t kDeepestBaseBytes = 512;  // of a row: a transfer gains nothing from more

void require_cube(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("invalid TCubeTiling: ") + rule);
}

bool is_one_or_two(int64_t value) { return value == 1 || value == 2; }

bool fits(int64_t bytes, uint64_t capacity) { return bytes <= static_cast<int64_t>(capacity); }

}  // namespace

TCubeTiling make_cube_tiling(const Platform& platform, int32_t m, int32_t n, int32_t k,
                             int64_t operand_bytes) {
  const int64_t fractal_row = kFractalRowBytes / operand_bytes;
  const int64_t base_m = align_up(m, kFractalSide);
  const int64_t base_n = std::min<int64_t>(align_up(n, fractal_row), kMaxBlockColumns);
  // The deepest base block of which L0A and L0B hold two.
  const int64_t l0_depth = std::min(static_cast<int64_t>(platform.l0a) / base_m,
                                    static_cast<int64_t>(platform.l0b) / base_n) /
                           (2 * operand_bytes);
  int64_t base_k = fractal_row;
  while (2 * base_k <= l0_depth &&
         base_k < std::min<int64_t>(k, kDeepestBaseBytes / operand_bytes)) {
    base_k *= 2;
  }
  // L1 holds two steps of each operand, so that one loads while the other is used.
  const int64_t l1_steps =
      static_cast<int64_t>(platform.l1) / (2 * (base_m + base_n) * base_k * operand_bytes);
  int64_t step_k = 1;
  while (2 * step_k <= l1_steps && 2 * step_k <= divide_up(k, base_k)) step_k *= 2;

  TCubeTiling tiling = TCubeTiling();
  tiling.usedCoreNum = 1;
  tiling.M = tiling.singleCoreM = m;
  tiling.N = tiling.singleCoreN = n;
  tiling.Ka = tiling.Kb = tiling.singleCoreK = k;
  tiling.baseM = static_cast<int32_t>(base_m);
  tiling.baseN = static_cast<int32_t>(base_n);
  tiling.baseK = static_cast<int32_t>(base_k);
  tiling.stepM = tiling.stepN = 1;
  tiling.stepKa = tiling.stepKb = static_cast<int32_t>(step_k);
  tiling.depthA1 = tiling.depthB1 = static_cast<int32_t>(2 * step_k);
  tiling.dbL0A = tiling.dbL0B = 2;
  tiling.dbL0C = 1;
  validate_cube_tiling(platform, tiling, operand_bytes);
  return tiling;
}

void validate_cube_tiling(const Platform& platform, const TCubeTiling& t, int64_t operand_bytes) {
  const int64_t m = t.baseM;
  const int64_t n = t.baseN;
  const int64_t k = t.baseK;
  require_cube(m > 0 && n > 0 && k > 0 && m % kFractalSide == 0 && n % kFractalSide == 0 &&
                   k % kFractalSide == 0,
               "base sizes must be positive multiples of 16");
  require_cube(
      n * operand_bytes % kFractalRowBytes == 0 && k * operand_bytes % kFractalRowBytes == 0,
      "baseN and baseK must be multiples of 32 for int8");
  require_cube(is_one_or_two(t.dbL0A) && is_one_or_two(t.dbL0B) && is_one_or_two(t.dbL0C),
               "dbL0A, dbL0B and dbL0C must be 1 or 2");
  require_cube(fits(m * k * operand_bytes * t.dbL0A, platform.l0a), "the A block exceeds L0A");
  require_cube(fits(n * k * operand_bytes * t.dbL0B, platform.l0b), "the B block exceeds L0B");
  require_cube(fits(m * n * kSumBytes * t.dbL0C, platform.l0c), "the C block exceeds L0C");
  require_cube(t.stepM > 0 && t.stepN > 0 && t.stepKa > 0 && t.stepKb > 0,
               "steps must be positive");
  require_cube((t.depthA1 == t.stepM * t.stepKa || t.depthA1 == 2 * t.stepM * t.stepKa) &&
                   (t.depthB1 == t.stepN * t.stepKb || t.depthB1 == 2 * t.stepN * t.stepKb),
               "each depth must hold one or two steps");
  require_cube(fits((m * t.depthA1 + n * t.depthB1) * k * operand_bytes, platform.l1),
               "the steps exceed L1");
  require_cube(t.Ka > 0 && t.singleCoreK == t.Ka && t.Ka == t.Kb, "K must not be split");
  require_cube(t.Ka <= kMaxRowLength && t.N <= kMaxRowLength, "a row exceeds 65535 elements");
  const int64_t a_steps = divide_up(t.Ka, k * t.stepKa);
  const int64_t b_steps = divide_up(t.Kb, k * t.stepKb);
  require_cube((a_steps == 1 || t.stepM == 1) && (b_steps == 1 || t.stepN == 1),
               "stepM and stepN must be 1 unless all of K fits in one step");
  require_cube(a_steps % b_steps == 0 || b_steps % a_steps == 0,
               "the step counts of A and B must divide one another");
}

}  // namespace moe_ascend
