#include "cpu/gemm/kernels/neon/neon_dot.h"

#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct NeonDot : NeonDotOperations {};

/// Multiplies centred, widened codes. One load brings four quads of a token, picked by lane.
template <class S, class Widened>
struct LaneDotTiles {
  using Floats = typename S::Floats;
  using Input = Int8BlockFor<Widened>;
  static constexpr int kVectors = 2;
  static constexpr int kGroups = kDepthUnit / Widened::kGroup;

  template <int Tokens>
  static void run(const Tile& tile) {
    using Sums = TileSums<S, Tokens, kVectors>;
    const PanelPiece piece = tile.weights;
    const TokenRows<Tokens> tokens(tile);
    const int64_t units = piece.depth / kDepthUnit;
    Prefetcher<S> prefetcher(tile.prefetch, Sums::kPasses * units);
    for (int first_row = 0; first_row < kPanelRows; first_row += Sums::kRows) {
      Sums sums(tile, first_row);
      for (int64_t unit = 0; unit < units; ++unit) {
        prefetcher.step();
        const Input* inputs[Tokens];
        MOEMESH_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          inputs[token] = reinterpret_cast<const Input*>(tokens.at[token]) + unit;
        }
        // All fields are words, so rows further on are the same columns at a later address.
        const std::byte* block = columns_of<S, Widened>(piece, unit, first_row).template at<4>(0);
        MOEMESH_UNROLL
        for (int group = 0; group < kGroups; ++group) add_group(sums, block, inputs, group);
      }
      sums.write(tile, first_row);
    }
  }

  template <int Tokens>
  MOEMESH_INLINE static void add_group(TileSums<S, Tokens, kVectors>& sums, const std::byte* block,
                                       const Input* const* inputs, int group) {
    int32x4_t dots[Tokens][kVectors];
    MOEMESH_UNROLL
    for (int index = 0; index < Tokens * kVectors; ++index) {
      dots[index / kVectors][index % kVectors] = S::origin();
    }
    MOEMESH_UNROLL
    for (int step = 0; step < Widened::kGroup; step += 16) {
      const int first = group * Widened::kGroup + step;
      int8x16_t values[Tokens];
      MOEMESH_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        values[token] = load<int8x16_t>(inputs[token]->codes + first);
      }
      add_quad<0>(dots, block, first, values);
      add_quad<1>(dots, block, first, values);
      add_quad<2>(dots, block, first, values);
      add_quad<3>(dots, block, first, values);
    }
    MOEMESH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      BlockScales<S, Widened> scales;
      scales.read_centred({block, nullptr, v * S::kLanes});
      MOEMESH_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const auto scale_and_sum = load<float32x2_t>(&inputs[token]->scale);
        Floats& sum = sums.at[token][v];
        sum = S::fma(S::from_origin(dots[token][v]),
                     vmulq_lane_f32(scales.scale[group], scale_and_sum, 0), sum);
        if constexpr (Widened::kHasOffset) {
          sum = group == 0 ? vfmaq_lane_f32(sum, scales.offset[0], scale_and_sum, 1)
                           : vfmaq_n_f32(sum, scales.offset[group], inputs[token]->sum[group]);
        }
      }
    }
  }

  template <int Lane, int Tokens>
  MOEMESH_INLINE static void add_quad(int32x4_t (&dots)[Tokens][kVectors], const std::byte* block,
                                      int first, const int8x16_t* values) {
    MOEMESH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto codes =
          as<int8x16_t>(Widened::codes({block, nullptr, v * S::kLanes}, 0, first / 4 + Lane));
      MOEMESH_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        dots[token][v] = vdotq_laneq_s32(dots[token][v], codes, values[token], Lane);
      }
    }
  }
};

}  // namespace

constinit const KernelSet kNeonDotKernels = int8_kernel_set<NeonDot, LaneDotTiles, true>();

}  // namespace moemesh::cpu
