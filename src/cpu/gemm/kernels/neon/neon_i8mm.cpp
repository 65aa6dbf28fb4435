// smmla multiplies 8 values of two tokens by 8 codes of two rows. Its four sums are, in order, the
// first token with both rows and then the second token with both rows. A few tokens still go
// through sdot, whose integer sums and float steps are the same.
#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/neon/neon_dot.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct NeonI8mm : NeonDotOperations {
  /// Keeps each sum in one register; GCC would otherwise copy some of them around the loop.
  MOEMESH_INLINE static Floats add_in_place(Floats left, Floats right, Floats sum) {
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(left), "w"(right));
    return sum;
  }
};

/// 32 widened columns of two rows. Scales and offsets lie in the order of smmla's sums.
template <class Widened>
struct RowPair {
  static constexpr int kGroups = kDepthUnit / Widened::kGroup;
  static constexpr int kScalesAt = 2 * kDepthUnit;
  static constexpr int kOffsetAt = kScalesAt + 16 * kGroups;
  static constexpr int kBytes = kOffsetAt + (Widened::kHasOffset ? 16 * kGroups : 0);
  static constexpr int kUnitBytes = kBytes * kPanelRows / 2;
};

/// The low halves of both vectors, or the high ones.
template <class V>
MOEMESH_INLINE V join_halves(V first, V second, int high) {
  const auto left = as<uint64x2_t>(first);
  const auto right = as<uint64x2_t>(second);
  return as<V>(high == 0 ? vzip1q_u64(left, right) : vzip2q_u64(left, right));
}

template <class S, class Decoder>
void widen_to_row_pairs(const PanelPiece& piece, std::byte* widened, PrefetchShare prefetch) {
  using Pair = RowPair<WidenedFrom<S, Decoder>>;
  constexpr int kUnits = Decoder::kValues / kDepthUnit;
  const PanelPiece source = piece;
  const int64_t blocks = source.depth / Decoder::kValues;
  Prefetcher<S> prefetcher(prefetch, blocks * (kPanelRows / S::kLanes));
  for (int64_t block = 0; block < blocks; ++block) {
    MOEMESH_NO_UNROLL
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      prefetcher.step();
      const auto columns = columns_of<S, Decoder>(source, block, row);
      BlockScales<S, Decoder> scales;
      scales.read_centred(columns);
      const UnitReader<S, Decoder> reader{columns};
      for_each_unit<Decoder>([&](int unit) MOEMESH_INLINE_LAMBDA {
        std::byte* out =
            widened + (block * kUnits + unit) * Pair::kUnitBytes + row / 2 * Pair::kBytes;
        const auto write = [out](int offset, auto first_pair, auto second_pair) {
          store(out + offset, first_pair);
          store(out + offset + Pair::kBytes, second_pair);
        };
        const auto write_twice = [write](int offset, typename S::Floats rows) {
          write(offset, join_halves(rows, rows, 0), join_halves(rows, rows, 1));
        };
        typename S::Words codes[8];
        reader.read(unit, codes);
        MOEMESH_UNROLL
        for (auto& quad : codes) quad = S::template centred<Decoder::kZero>(quad);
        MOEMESH_UNROLL
        for (int quad = 0; quad < 8; quad += 2) {
          write(8 * quad, vzip1q_u32(codes[quad], codes[quad + 1]),
                vzip2q_u32(codes[quad], codes[quad + 1]));
        }
        MOEMESH_UNROLL
        for (int group = 0; group < Pair::kGroups; ++group) {
          write_twice(Pair::kScalesAt + 16 * group, scales.scale[unit * Pair::kGroups + group]);
          if constexpr (Decoder::kHasOffset) {
            write_twice(Pair::kOffsetAt + 16 * group, scales.offset[unit * Pair::kGroups + group]);
          }
        }
      });
    }
  }
}

template <class S, class Widened>
struct RowPairTiles {
  using Floats = typename S::Floats;
  using Pair = RowPair<Widened>;
  using Input = Int8BlockFor<Widened>;
  static constexpr int kVectors = 4;
  static constexpr int kRowPairs = 2 * kVectors;
  static constexpr int kSteps = Widened::kGroup / 8;

  /// The second token of a pair. An odd token at the end is paired with itself.
  static constexpr int partner(int pair, int tokens) {
    return 2 * pair + 1 < tokens ? 2 * pair + 1 : 2 * pair;
  }

  template <int Tokens>
  static void run(const Tile& tile) {
    using Sums = TileSums<S, Tokens, kVectors>;
    constexpr int kPairs = (Tokens + 1) / 2;
    const PanelPiece piece = tile.weights;
    const TokenRows<Tokens> tokens(tile);
    const int64_t units = piece.depth / kDepthUnit;
    Prefetcher<S> prefetcher(tile.prefetch, Sums::kPasses * units);
    for (int first_row = 0; first_row < kPanelRows; first_row += Sums::kRows) {
      Sums sums(tile, first_row);
      Floats paired[kPairs][kRowPairs];
      MOEMESH_UNROLL
      for (int index = 0; index < kPairs * kRowPairs; ++index) {
        const int pair = index / kRowPairs;
        const int v = index % kRowPairs / 2;
        paired[pair][index % kRowPairs] =
            join_halves(sums.at[2 * pair][v], sums.at[partner(pair, Tokens)][v], index % 2);
      }
      const std::byte* rows = piece.blocks + first_row / 2 * Pair::kBytes;
      for (int64_t unit = 0; unit < units; ++unit, rows += Pair::kUnitBytes) {
        prefetcher.step();
        const Input* inputs[kPairs][2];
        MOEMESH_UNROLL
        for (int index = 0; index < 2 * kPairs; ++index) {
          const std::byte* row = tokens.at[index < Tokens ? index : Tokens - 1];
          inputs[index / 2][index % 2] = reinterpret_cast<const Input*>(row) + unit;
        }
        MOEMESH_UNROLL
        for (int group = 0; group < Pair::kGroups; ++group) {
          add_group(paired, rows, inputs, group);
          if constexpr (Widened::kHasOffset) add_offsets(paired, rows, inputs, group);
        }
      }
      MOEMESH_UNROLL
      for (int index = 0; index < Tokens * kVectors; ++index) {
        const int token = index / kVectors;
        const Floats* both = paired[token / 2] + index % kVectors * 2;
        sums.at[token][index % kVectors] = join_halves(both[0], both[1], token % 2);
      }
      sums.write(tile, first_row);
    }
  }

  /// A value of each of two tokens, in the order of smmla's sums.
  MOEMESH_INLINE static Floats for_both_rows(const float& first, const float& second) {
    return join_halves(vld1q_dup_f32(&first), vld1q_dup_f32(&second), 0);
  }

  template <int Pairs>
  MOEMESH_INLINE static void add_group(Floats (&sums)[Pairs][kRowPairs], const std::byte* rows,
                                       const Input* (&inputs)[Pairs][2], int group) {
    int8x16_t values[Pairs][kSteps];
    Floats token_scales[Pairs];
    MOEMESH_UNROLL
    for (int pair = 0; pair < Pairs; ++pair) {
      token_scales[pair] = for_both_rows(inputs[pair][0]->scale, inputs[pair][1]->scale);
      MOEMESH_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int first = group * Widened::kGroup + step / 2 * 16;
        values[pair][step] = join_halves(load<int8x16_t>(inputs[pair][0]->codes + first),
                                         load<int8x16_t>(inputs[pair][1]->codes + first), step % 2);
      }
    }
    MOEMESH_UNROLL
    for (int row = 0; row < kRowPairs; ++row, rows += Pair::kBytes) {
      int32x4_t dots[Pairs];
      MOEMESH_UNROLL
      for (int32x4_t& dot : dots) dot = S::origin();
      MOEMESH_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const auto codes = load<int8x16_t>(rows + 16 * (group * kSteps + step));
        MOEMESH_UNROLL
        for (int pair = 0; pair < Pairs; ++pair) {
          dots[pair] = vmmlaq_s32(dots[pair], values[pair][step], codes);
        }
      }
      const auto scales = load<Floats>(rows + Pair::kScalesAt + 16 * group);
      MOEMESH_UNROLL
      for (int pair = 0; pair < Pairs; ++pair) {
        sums[pair][row] = S::add_in_place(S::from_origin(dots[pair]), scales * token_scales[pair],
                                          sums[pair][row]);
      }
    }
  }

  template <int Pairs>
  MOEMESH_INLINE static void add_offsets(Floats (&sums)[Pairs][kRowPairs], const std::byte* rows,
                                         const Input* (&inputs)[Pairs][2], int group) {
    MOEMESH_UNROLL
    for (int row = 0; row < kRowPairs; ++row, rows += Pair::kBytes) {
      MOEMESH_UNROLL
      for (int pair = 0; pair < Pairs; ++pair) {
        sums[pair][row] =
            S::add_in_place(load<Floats>(rows + Pair::kOffsetAt + 16 * group),
                            for_both_rows(inputs[pair][0]->sum[group], inputs[pair][1]->sum[group]),
                            sums[pair][row]);
      }
    }
  }
};

int64_t spin_smmla(int64_t rounds, uint32_t operand, std::byte* out) {
  return spin_chains<NeonI8mm, int32x4_t>(
      rounds, operand, out, 16, [](int32x4_t sums, int32x4_t factor) {
        return vmmlaq_s32(sums, as<int8x16_t>(factor), as<int8x16_t>(factor));
      });
}

constexpr KernelSet neon_i8mm_kernel_set() {
  KernelSet set = int8_kernel_set<NeonI8mm, RowPairTiles>();
  for_each_code_decoder<NeonI8mm>(set, []<class Decoder>(Decoder, FormatKernels& format) {
    GemmKernel& kernel = format.int8;
    kernel.widen = widen_to_row_pairs<NeonI8mm, Decoder>;
    kernel.widened_unit_bytes = RowPair<WidenedFrom<NeonI8mm, Decoder>>::kUnitBytes;
    kernel.spin = spin_smmla;
  });
  return set;
}

}  // namespace

constinit const KernelSet kNeonI8mmKernels = neon_i8mm_kernel_set();

}  // namespace moemesh::cpu
