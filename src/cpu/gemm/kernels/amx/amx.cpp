#include "cpu/gemm/kernels/amx/amx.h"

#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

// Tokens are the left operand. Half a panel is a right one as it lies, 128 bytes from row to row.
namespace moemesh::cpu {
namespace {

struct Amx : Avx512VnniOperations {};
using Floats = Amx::Floats;
using Words = Amx::Words;

constexpr int64_t kPanelStride = 4 * kPanelRows;

/// Each group's sums leave the unit to be scaled, in the order of Int8Tiles and so with its bits.
/// The unit works two groups ahead, since a load must wait long for what it has just stored.
template <int Group, bool HasOffset, bool HasBias>
struct Int8Matrix {
  using Widened = WidenedDecoder<Amx, Group, HasOffset, CodeRange::FullBytes, true, false>;
  using Input = Int8BlockFor<Widened>;
  static constexpr int kParts = kDepthUnit / Group;

  struct Operands {
    PanelPiece weights;
    const std::byte* tokens;
    int64_t token_stride;
    int first_row;

    [[nodiscard]] MOEMESH_INLINE Columns<Amx> columns(uint64_t group) const {
      return columns_of<Amx, Widened>(weights, static_cast<int64_t>(group / kParts), first_row);
    }
    [[nodiscard]] MOEMESH_INLINE const Input& input(int token, uint64_t group) const {
      return reinterpret_cast<const Input*>(tokens + token * token_stride)[group / kParts];
    }
  };

  MOEMESH_INLINE static void start(const Operands& operands, uint64_t group) {
    const int column = static_cast<int>(group % kParts) * Group;
    const int8_t* left = operands.input(0, group).codes + column;
    const std::byte* right = operands.columns(group).template at<4>(column);
    if (group % 2 == 0) {
      _tile_zero(0);
      _tile_loadd(4, left, operands.token_stride);
      _tile_loadd(6, right, kPanelStride);
      _tile_dpbsud(0, 4, 6);
    } else {
      _tile_zero(1);
      _tile_loadd(5, left, operands.token_stride);
      _tile_loadd(7, right, kPanelStride);
      _tile_dpbsud(1, 5, 7);
    }
  }

  MOEMESH_INLINE static void collect(uint64_t group, AmxSums (&dots)[2]) {
    if (group % 2 == 0) {
      _tile_stored(0, &dots[0], kAmxRowBytes);
    } else {
      _tile_stored(1, &dots[1], kAmxRowBytes);
    }
  }

  /// `count` is one of the last four up to Tokens.
  template <int Tokens>
  static void multiply(const Tile& tile, int count, int64_t token_stride) {
    const auto is_real = [count](int token)
                             MOEMESH_INLINE_LAMBDA { return token + 3 < Tokens || token < count; };
    const uint64_t groups = tile.weights.depth / Group;
    Prefetcher<Amx> prefetcher(tile.prefetch, tile.weights.depth / Group * 2);
    AmxSums dots[2];
    for (int first_row = 0; first_row < kPanelRows; first_row += Amx::kLanes) {
      const Operands operands{tile.weights, tile.tokens[0] + tile.token_offset, token_stride,
                              first_row};
      Floats sums[Tokens] = {};
      MOEMESH_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        if (tile.accumulate && is_real(token)) {
          sums[token] = load<Floats>(tile.out + token * tile.out_stride + first_row);
        }
      }
      start(operands, 0);
      if (groups > 1) start(operands, 1);
      collect(0, dots);
      for (uint64_t group = 0; group < groups; ++group) {
        prefetcher.step();
        if (group + 2 < groups) start(operands, group + 2);
        if (group + 1 < groups) collect(group + 1, dots);
        const int part = static_cast<int>(group % kParts);
        const Columns<Amx> columns = operands.columns(group);
        const Floats scale = columns.float32(kDepthUnit + 4 * part);
        const Floats offset = HasOffset ? columns.float32(Widened::kOffsetAt + 4 * part) : Floats{};
        MOEMESH_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          if (!is_real(token)) continue;
          const Input& input = operands.input(token, group);
          auto dot = load<Words>(dots[group % 2].rows[token]);
          if constexpr (HasBias) dot += static_cast<uint32_t>(input.bias[part]);
          sums[token] = Amx::fma(to_floats<Amx>(dot), scale * input.scale, sums[token]);
          if constexpr (HasOffset) {
            sums[token] = Amx::fma(offset, splat<Floats>(input.sum[part]), sums[token]);
          }
        }
      }
      MOEMESH_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        if (is_real(token)) store(tile.out + token * tile.out_stride + first_row, sums[token]);
      }
    }
  }

  static void run(const Tile& tile, int tokens, int64_t token_stride) {
    constexpr decltype(&run) kByFours[] = {multiply<4>, multiply<8>, multiply<12>, multiply<16>};
    publish(&tile);
    kByFours[(tokens - 1) / 4](tile, tokens, token_stride);
  }
};

/// The sums stay in the unit through the whole piece.
void multiply_bfloat16(const Tile& tile, int tokens, int64_t token_stride) {
  alignas(64) float sums[kMatrixTokens][kPanelRows];
  if (tile.accumulate) {
    for (int token = 0; token < tokens; ++token) {
      __builtin_memcpy(sums[token], tile.out + token * tile.out_stride, sizeof sums[0]);
    }
    publish(sums);
    _tile_loadd(0, &sums[0][0], sizeof sums[0]);
    _tile_loadd(1, &sums[0][Amx::kLanes], sizeof sums[0]);
  } else {
    publish(&tile);
    _tile_zero(0);
    _tile_zero(1);
  }
  const int64_t units = tile.weights.depth / kDepthUnit;
  const std::byte* left = tile.tokens[0] + tile.token_offset;
  const std::byte* right = tile.weights.blocks;
  Prefetcher<Amx> prefetcher(tile.prefetch, units);
  for (int64_t unit = 0; unit < units; ++unit) {
    prefetcher.step();
    _tile_loadd(4, left, token_stride);
    _tile_loadd(6, right, kPanelStride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right + kAmxRowBytes, kPanelStride);
    _tile_dpbf16ps(1, 4, 7);
    left += kAmxRowBytes;
    right += kAmxRows * kPanelStride;
  }
  _tile_stored(0, &sums[0][0], sizeof sums[0]);
  _tile_stored(1, &sums[0][Amx::kLanes], sizeof sums[0]);
  for (int token = 0; token < tokens; ++token) {
    __builtin_memcpy(tile.out + token * tile.out_stride, sums[token], sizeof sums[0]);
  }
}

template <int DepthBytes, int ValueBytes>
int64_t spin_matrix(int64_t rounds, uint32_t operand, std::byte* out) {
  using Shapes = AmxShapes<Amx, DepthBytes>;
  static_assert(4 * sizeof(AmxSums) <= kMostSpinBytes);
  std::byte saved[kMatrixStateBytes];
  const auto row = splat<Words>(operand);
  Shapes::begin(saved);
  publish(&row);
  _tile_loadd(0, &row, 0);
  _tile_loadd(1, &row, 0);
  _tile_loadd(2, &row, 0);
  _tile_loadd(3, &row, 0);
  _tile_loadd(4, &row, 0);
  _tile_loadd(6, &row, 0);
  for (int64_t round = 0; round < rounds; ++round) {
    if constexpr (ValueBytes == 1) {
      _tile_dpbsud(0, 4, 6);
      _tile_dpbsud(1, 4, 6);
      _tile_dpbsud(2, 4, 6);
      _tile_dpbsud(3, 4, 6);
    } else {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 6);
      _tile_dpbf16ps(2, 4, 6);
      _tile_dpbf16ps(3, 4, 6);
    }
  }
  _tile_stored(0, out, kAmxRowBytes);
  _tile_stored(1, out + sizeof(AmxSums), kAmxRowBytes);
  _tile_stored(2, out + 2 * sizeof(AmxSums), kAmxRowBytes);
  _tile_stored(3, out + 3 * sizeof(AmxSums), kAmxRowBytes);
  Shapes::end(saved);
  return rounds * 4 * kAmxRows * Amx::kLanes * 2 * DepthBytes / ValueBytes;
}

constexpr KernelSet amx_kernel_set() {
  KernelSet set;
  for_each_code_decoder<Amx>(set, []<class Decoder>(Decoder, FormatKernels& format) {
    using Tiles = Int8Matrix<Decoder::kGroup, Decoder::kHasOffset, Decoder::kZero != 0>;
    // By an estimate, the unit pays once the tokens pass one tile of VNNI.
    format.int8.matrix = {&AmxShapes<Amx, Decoder::kGroup>::kUnit, Tiles::run,
                          Amx::kInt8Tokens + 1};
    format.int8.spin = spin_matrix<Decoder::kGroup, 1>;
  });
  GemmKernel& bfloat16 = set.formats[static_cast<int>(DType::BFloat16)].bfloat16;
  bfloat16.matrix = {&AmxShapes<Amx, kAmxRowBytes>::kUnit, multiply_bfloat16, 1};
  bfloat16.spin = spin_matrix<kAmxRowBytes, 2>;
  return set;
}

}  // namespace

constinit const KernelSet kAmxKernels = amx_kernel_set();

}  // namespace moemesh::cpu
