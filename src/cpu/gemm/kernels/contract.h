#pragma once

#include <cstddef>
#include <cstdint>

#include "core/formats.h"

// All that the driver knows of an instruction set. Kernels only compute: they allocate nothing,
// start no thread and touch no byte outside what they are given. Files built for a newer
// instruction set include this header, so it holds plain structs and no code.
namespace moemesh::cpu {

/// Depths and counts of values are multiples of this, and of the format's block.
inline constexpr int kDepthUnit = 32;
inline constexpr int kMostTileTokens = 8;

/// Memory serves a core this many long streams side by side faster than one.
inline constexpr int kStreams = 4;

/// Walks through equally spaced runs of bytes that will be needed soon. Addresses are integers
/// because the walk may leave the weights; a prefetch of any address is harmless.
struct PrefetchCursor {
  uintptr_t next = 0;
  uintptr_t run_end = 0;
  int64_t run_bytes = 0;
  int64_t run_stride = 0;
  int64_t stream_stride = 0;  ///< if not 0, each address stands for kStreams, this far apart
};

/// A kernel advances the cursor by `bytes`, evenly over its run time.
struct PrefetchShare {
  PrefetchCursor* cursor = nullptr;
  int64_t bytes = 0;
};

/// A stretch of one panel.
struct PanelPiece {
  const std::byte* blocks;
  /// For formats with scales apart: [depth / 32][unit_scales()][kPanelRows]. With `groups`, it has
  /// all the groups of the panel in place of the units.
  const float* scales;
  int64_t depth;
  int64_t row_stride = 0;  ///< only for rowwise tiles, whose `blocks` is a row as it is stored
  const int32_t* groups = nullptr;  ///< of each column, for a format with column groups
};

/// A scale and a zero point, two scales, one or none.
constexpr int unit_scales(const Format& format) {
  if (format.kind != FormatKind::ScalesApart) return 0;
  return format.has_zero_points ? 2 : kDepthUnit / format.scale_values;
}

/// out[token][row] = or += the sum over the piece's depth of weight times activation. Each sum
/// runs in one order, so neither the number of tokens nor the cut into pieces changes its bits.
struct Tile {
  PanelPiece weights;
  const std::byte* const* tokens;  ///< prepared rows
  int64_t token_offset;            ///< bytes from the start of a row to the piece
  float* out;
  int64_t out_stride;  ///< in floats
  bool accumulate;
  PrefetchShare prefetch;
};

/// `stride` leads to the next row of row-major weights, or to the next column of column-major ones.
using RepackFunction = void (*)(const std::byte* source, int64_t stride, int64_t depth,
                                std::byte* panel, PrefetchShare);
using PrepareFunction = void (*)(const float* values, int64_t count, std::byte* prepared);
using WidenFunction = void (*)(const PanelPiece& piece, std::byte* widened, PrefetchShare);
using TileFunction = void (*)(const Tile& tile);

inline constexpr float kShrinkFactor = 0x1p-64F;

/// The form in which a kernel reads activations, and which the driver prepares for it.
struct ActivationForm {
  PrepareFunction prepare = nullptr;
  /// Rows are prepared and cut in whole units. A unit divides the block of the weights' panels.
  int unit_values = kDepthUnit;
  int unit_bytes = 0;
  /// Multiplies prepared activations by kShrinkFactor. Returns whether all of them are finite.
  bool (*shrink)(std::byte* prepared, int64_t count) = nullptr;
};

inline constexpr int kMostSpinBytes = 4096;

struct TileSet {
  int most_tokens = 0;
  TileFunction by_tokens[kMostTileTokens] = {};  ///< indexed by tokens - 1
  int least_tokens = 1;  ///< thinner tiles wait on the latency of their sums
};

/// For a few tokens on row-major weights, where repacking would not pay. They read the rows as
/// they are stored.
struct RowwiseTileSet {
  TileSet tiles;
  int rows = 0;               ///< of a tile
  int most_batch_tokens = 0;  ///< over as many tiles as that takes
  bool keeps_bits = false;    ///< whether they sum in the order of the panels' tiles
};

inline constexpr int kMatrixTokens = 16;
inline constexpr int kMatrixStateBytes = 64;

/// The shapes of a matrix unit's registers belong to the thread. A host may have set its own once
/// and for all, so `end` puts back what `begin` has saved.
struct MatrixUnit {
  void (*begin)(std::byte* saved);
  void (*end)(const std::byte* saved);
};

/// Tiles of up to kMatrixTokens, on the widened layout if the kernel has one. They read that many
/// rows from the first token's on, `token_stride` apart, and ignore what the spare ones hold.
struct MatrixTiles {
  const MatrixUnit* unit = nullptr;
  void (*run)(const Tile& tile, int tokens, int64_t token_stride) = nullptr;
  int least_tokens = 0;  ///< in a batch; 1 if their bits are not those of the other tiles
};

/// One way to multiply by one format. A few tokens go through `direct`, which decodes in
/// registers. For more, `widen` decodes a piece once into a layout that formats share.
/// The two routes give the same bits.
struct GemmKernel {
  ActivationForm input;
  TileSet direct;
  int most_direct_tokens = 0;     ///< in a batch, over as many tiles as that takes
  WidenFunction widen = nullptr;  ///< null if `direct` serves any number of tokens
  int widened_unit_bytes = 0;     ///< for kDepthUnit columns of a panel
  TileSet widened;
  RowwiseTileSet rowwise;
  MatrixTiles matrix;  ///< A set may offer only these and `spin`, for the kernel below it.
  /// Runs the kernel's multiply-add on registers alone, and returns the operations done. Every 32
  /// bits of the operands and of the first sums are `operand`; the last sums go to `sums`.
  int64_t (*spin)(int64_t rounds, uint32_t operand, std::byte* sums) = nullptr;
};

/// The fields that a row's block is cut into, each of which is a column of the panel.
struct PanelFields {
  int head_bytes = 0;
  int word_bytes = 0;
  int tail_bytes = 0;
};

struct FormatKernels {
  PanelFields fields;
  RepackFunction repack_rows = nullptr;
  RepackFunction repack_columns = nullptr;  ///< for formats whose block is one value or word
  WidenFunction to_float = nullptr;         ///< writes float [depth][kPanelRows]
  WidenFunction from_compact = nullptr;     ///< makes the fast layout
  GemmKernel exact;                         ///< float32 activations
  GemmKernel int8;                          ///< for quantised formats
  GemmKernel bfloat16;                      ///< native bfloat16 products
};

enum class Nonlinearity : uint8_t { Silu, GeluTanh, SquaredRelu, CappedSilu, Situ };

struct Gating {
  Nonlinearity function;
  float alpha;
  float clamp;  ///< infinity for none
  float up_offset;
};

/// Loops over one row. `count` is a multiple of kDepthUnit.
struct RowKernels {
  void (*from_float16)(const std::byte* values, int64_t count, float* out);
  void (*from_bfloat16)(const std::byte* values, int64_t count, float* out);
  void (*to_float16)(const float* values, int64_t count, std::byte* out);
  void (*to_bfloat16)(const float* values, int64_t count, std::byte* out);
  /// up = function(gate) * up, or function(up) if gate is null.
  void (*activate)(const Gating& gating, const float* gate, float* up, int64_t count);
  /// Writes what activate() gives to `hidden`. From `hidden_grad`, gate and up become their own
  /// gradients.
  void (*activate_grad)(const Gating& gating, float* gate, float* up, const float* hidden_grad,
                        int64_t count, float* hidden);
  float (*dot)(const float* left, const float* right, int64_t count);
  /// The same in doubles, on eight chains in every set.
  double (*wide_dot)(const float* left, const float* right, int64_t count);
  /// out = values * factor * weights, rounded to float32 only at the end.
  void (*normalize)(const float* values, double factor, const float* weights, int64_t count,
                    float* out);
  /// sums += weight * values, the product and the sum each rounded.
  void (*add_scaled)(const float* values, float weight, int64_t count, float* sums);
  /// values *= factor. Returns whether all of them are then finite.
  bool (*scale)(float factor, int64_t count, float* values);
  /// Turns 16 bytes of scales in each row of a panel into float [scales][kPanelRows].
  void (*transpose_scales)(const std::byte* scales, int64_t row_stride, DType dtype, float* out);
  /// Reads `streams` equal parts of the bytes side by side, to measure bandwidth.
  int32_t (*read)(const std::byte* bytes, int64_t count, int streams);
};

/// What one instruction set offers. Null entries are served by the sets below it, and those of a
/// format that has another's kernels stay null.
struct KernelSet {
  FormatKernels formats[kFormats.size()];
  FormatKernels fast[kFormats.size()];  ///< for the fast layout
  const RowKernels* rows = nullptr;
};

}  // namespace moemesh::cpu
