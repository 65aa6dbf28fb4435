// MatmulImpl. It is modelled as a whole: its buffers, its GM traffic and its cycles follow from the
// tiling, and the synchronisation inside it is taken to be right.
#include <algorithm>

#include "emulator/core.h"

namespace ascend_sim {
namespace {

constexpr int64_t kSide = 16;  // of a fractal
constexpr int64_t kFractalRowBytes = 32;
constexpr int64_t kSumSize = 4;

using moe_ascend::divide_up;

Core& cube_core(Site site) {
  Core& core = working_core();
  core.require(core.is_cube, Rule::kWrongCore, site, "MatmulImpl runs on a Cube core");
  return core;
}

void reserve(Core& core, uint64_t Report::*use, const char* buffer, int64_t bytes,
             uint64_t capacity, Site site) {
  if (static_cast<uint64_t>(bytes) > capacity) {
    core.fail(Rule::kCapacity, site,
              "the tiling needs " + std::to_string(bytes) + " bytes, and " + buffer + " offers " +
                  std::to_string(capacity));
  }
  core.report.*use = std::max(core.report.*use, static_cast<uint64_t>(bytes));
}

// Written apart from the host's validation, which it checks.
void check_tiling(const Core& core, const TCubeTiling& t, Type type, Site site) {
  const auto need = [&](bool holds, const char* rule) {
    core.require(holds, Rule::kMatmul, site, rule);
  };
  for (const int32_t base : {t.baseM, t.baseN, t.baseK}) {
    need(base > 0 && base % kSide == 0, "a base size is not a positive multiple of 16");
  }
  need(type != Type::kInt8 || (t.baseN % kFractalRowBytes == 0 && t.baseK % kFractalRowBytes == 0),
       "baseN or baseK is not a multiple of 32, as int8 needs");
  for (const int32_t copies : {t.dbL0A, t.dbL0B, t.dbL0C}) {
    need(copies == 1 || copies == 2, "a db value is neither 1 nor 2");
  }
  need(t.singleCoreK > 0 && t.singleCoreK == t.Ka, "singleCoreK differs from K");
  const auto steps_along_k = [&](int32_t depth, int32_t step, int32_t step_k) {
    need(step > 0 && step_k > 0, "a step is not positive");
    need(depth == step * step_k || depth == 2 * step * step_k, "a depth is not one or two steps");
    const int64_t steps = divide_up(t.singleCoreK, int64_t{t.baseK} * step_k);
    need(steps == 1 || step == 1, "stepM or stepN exceeds 1 although K takes several steps");
    return steps;
  };
  const int64_t a = steps_along_k(t.depthA1, t.stepM, t.stepKa);
  const int64_t b = steps_along_k(t.depthB1, t.stepN, t.stepKb);
  need(std::max(a, b) % std::min(a, b) == 0, "the step counts of A and B do not divide");
}

struct Matrix {
  Global at;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  int64_t element_size;
};

uint8_t* touch_matrix(Core& core, const Instruction& by, Access access, const Matrix& matrix) {
  core.require_range("a row pitch", matrix.pitch, matrix.columns, 65535, by.site);
  const auto bytes = static_cast<uint64_t>(matrix.columns * matrix.element_size);
  Global at = matrix.at;
  uint8_t* first = touch(core, by, access, at, bytes);
  for (int64_t row = 1; row < matrix.rows; ++row) {
    at.offset += static_cast<uint64_t>(matrix.pitch * matrix.element_size);
    touch(core, by, access, at, bytes);
  }
  return first;
}

// An int8 B in the format NZ lies in strips of 32 columns, each with all of its rows. Leaves it in
// `rows`, with a pitch of org_n.
const uint8_t* read_fractals(Core& core, const Instruction& by, const Matmul& matmul,
                             std::vector<uint8_t>& rows) {
  core.require(matmul.n % kFractalRowBytes == 0 && matmul.k % kFractalRowBytes == 0 &&
                   matmul.n <= matmul.org_n,
               Rule::kMatmul, by.site, "the emulated NZ takes N and K in multiples of 32");
  rows.resize(static_cast<size_t>(matmul.k * matmul.org_n));
  for (int64_t column = 0; column < matmul.n; column += kFractalRowBytes) {
    Global at = matmul.b;
    at.offset += static_cast<uint64_t>(column * divide_up(matmul.org_kb, kSide) * kSide);
    const uint8_t* strip =
        touch(core, by, Access::kRead, at, static_cast<uint64_t>(matmul.k * kFractalRowBytes));
    for (int64_t row = 0; row < matmul.k; ++row) {
      std::copy_n(strip + row * kFractalRowBytes, kFractalRowBytes,
                  rows.begin() + row * matmul.org_n + column);
    }
  }
  return rows.data();
}

void decode_row(Type type, const uint8_t* source, size_t count, float* target) {
  for (size_t i = 0; i < count; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, source + i * sizeof bits, sizeof bits);
    target[i] = type == Type::kFloat16 ? moe_ascend::decode_float16(bits)
                                       : moe_ascend::decode_bfloat16(bits);
  }
}

void decode_row(Type /*type*/, const uint8_t* source, size_t count, int32_t* target) {
  std::copy_n(reinterpret_cast<const int8_t*>(source), count, target);
}

// Sums in the order of k. The Cube's own order is not documented.
template <typename Sum>
void multiply(const Matmul& matmul, const uint8_t* a, const uint8_t* b, uint8_t* c) {
  const size_t size = size_of(matmul.type);
  constexpr size_t kDepth = 32;
  const auto m = static_cast<size_t>(matmul.m);
  const auto n = static_cast<size_t>(matmul.n);
  const auto k = static_cast<size_t>(matmul.k);
  const auto a_pitch = static_cast<size_t>(matmul.org_ka);
  const auto b_pitch = static_cast<size_t>(matmul.transpose_b ? matmul.org_kb : matmul.org_n);
  std::vector<Sum> sums(m * n);
  std::vector<Sum> panel(kDepth * n);
  for (size_t first = 0; first < k; first += kDepth) {
    const size_t depth = std::min(kDepth, k - first);
    Sum row[kDepth] = {};
    if (depth < kDepth) std::fill(panel.begin(), panel.end(), Sum{});
    for (size_t j = 0; matmul.transpose_b && j < n; ++j) {
      decode_row(matmul.type, b + (j * b_pitch + first) * size, depth, row);
      for (size_t d = 0; d < depth; ++d) panel[d * n + j] = row[d];
    }
    for (size_t d = 0; !matmul.transpose_b && d < depth; ++d) {
      decode_row(matmul.type, b + (first + d) * b_pitch * size, n, &panel[d * n]);
    }
    for (size_t i = 0; i < m; ++i) {
      decode_row(matmul.type, a + (i * a_pitch + first) * size, depth, row);
      Sum* __restrict sum = &sums[i * n];
      for (size_t d = 0; d < depth; d += 4) {
        const Sum* __restrict p = &panel[d * n];
        for (size_t j = 0; j < n; ++j) {
          sum[j] = sum[j] + row[d] * p[j] + row[d + 1] * p[n + j] + row[d + 2] * p[2 * n + j] +
                   row[d + 3] * p[3 * n + j];
        }
      }
    }
  }
  for (size_t i = 0; i < m; ++i) {
    std::memcpy(c + i * static_cast<size_t>(matmul.org_kc * kSumSize), &sums[i * n], n * kSumSize);
  }
}

}  // namespace

void init_matmul(Matmul& matmul, const TCubeTiling& t, Site site) {
  Core& core = cube_core(site);
  core.require(size_of(matmul.type) == 2 || matmul.type == Type::kInt8, Rule::kDtype, site,
               "the emulated Cube takes float16, bfloat16 or int8");
  check_tiling(core, t, matmul.type, site);
  const auto size = static_cast<int64_t>(size_of(matmul.type));
  const Soc& soc = core.chip->soc;
  const int64_t a = size * t.baseM * t.baseK;
  const int64_t b = size * t.baseN * t.baseK;
  reserve(core, &Report::l0a, "L0A", a * t.dbL0A, soc.platform.l0a, site);
  reserve(core, &Report::l0b, "L0B", b * t.dbL0B, soc.platform.l0b, site);
  reserve(core, &Report::l0c, "L0C", kSumSize * t.baseM * t.baseN * t.dbL0C, soc.platform.l0c,
          site);
  reserve(core, &Report::l1, "L1", a * t.depthA1 + b * t.depthB1, soc.platform.l1, site);
  matmul.tiling = t;
  matmul.ready = true;
}

void run_matmul(const Matmul& matmul, Global result, bool atomic, Site site) {
  Core& core = cube_core(site);
  const TCubeTiling& t = matmul.tiling;
  core.require(matmul.ready, Rule::kMatmul, site, "the matmul lacks its Init");
  core.require(core.active_matmul == nullptr || core.active_matmul == &matmul, Rule::kMatmul, site,
               "another matmul still holds L1 and L0; it lacks its End");
  core.require(!matmul.transpose_a && (!matmul.transpose_b || matmul.may_transpose), Rule::kMatmul,
               site, "a transposed operand needs isTrans in its MatmulType");
  core.require(matmul.type != Type::kInt8 || matmul.transpose_b == matmul.may_transpose,
               Rule::kMatmul, site, "an int8 operand must be transposed just as isTrans says");
  core.require(!atomic, Rule::kMatmul, site, "atomic results are not emulated");
  core.require_range("singleM", matmul.m, 1, t.singleCoreM, site);
  core.require_range("singleN", matmul.n, 1, t.singleCoreN, site);
  core.require_range("singleK", matmul.k, t.singleCoreK, t.singleCoreK, site);
  core.active_matmul = &matmul;

  const auto size = static_cast<int64_t>(size_of(matmul.type));
  const Matrix a{matmul.a, matmul.m, matmul.k, matmul.org_ka, size};
  const Matrix b = matmul.transpose_b ? Matrix{matmul.b, matmul.n, matmul.k, matmul.org_kb, size}
                                      : Matrix{matmul.b, matmul.k, matmul.n, matmul.org_n, size};
  if (core.report.phases.size() <= core.phase) {
    core.report.phases.resize(core.phase + 1, std::vector<CubeWork>(1));
  }
  CubeWork& work = core.report.phases[core.phase].front();
  // Each base block of the result loads its own strips of A and B.
  const Instruction load = core.issue(Pipe::kLoad, site);
  const uint8_t* a_data = nullptr;
  const uint8_t* b_data = nullptr;
  std::vector<uint8_t> b_rows;
  for (int64_t column = 0; column < matmul.n; column += t.baseN) {
    a_data = touch_matrix(core, load, Access::kRead, a);
  }
  for (int64_t row = 0; row < matmul.m; row += t.baseM) {
    b_data = matmul.b_is_fractal ? read_fractals(core, load, matmul, b_rows)
                                 : touch_matrix(core, load, Access::kRead, b);
    work.weight_bytes += static_cast<uint64_t>(matmul.n * matmul.k * size);
  }
  work.cycles += static_cast<uint64_t>(divide_up(matmul.m, kSide) * divide_up(matmul.n, kSide) *
                                       divide_up(matmul.k * size, kFractalRowBytes));

  core.learn(Pipe::kFixpipe, core.drained(Pipe::kLoad));
  const Matrix c{result, matmul.m, matmul.n, matmul.org_kc, kSumSize};
  uint8_t* c_data = touch_matrix(core, core.issue(Pipe::kFixpipe, site), Access::kWrite, c);
  (matmul.type == Type::kInt8 ? multiply<int32_t> : multiply<float>)(matmul, a_data, b_data,
                                                                     c_data);
}

void end_matmul(const Matmul& matmul, Site site) {
  Core& core = cube_core(site);
  if (keeps_sync(core, site) && core.active_matmul == &matmul) core.active_matmul = nullptr;
}

}  // namespace ascend_sim
