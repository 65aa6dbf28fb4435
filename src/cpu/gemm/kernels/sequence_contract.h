#pragma once

#include "core/cache_formats.h"
#include "cpu/gemm/kernels/contract.h"

// What the drivers of attention and of the recurrent ops know of an instruction set, under the
// rules of contract.h. Sizes are padded to multiples of kDepthUnit, and scores count in powers of
// two.
namespace moemesh::cpu {

/// The cells of a cache that attention takes at a time.
inline constexpr int kBlockCells = 128;
inline constexpr int kMostLanes = 16;
inline constexpr float kHidden = -__builtin_inff();
/// The top score of a row that has seen nothing.
inline constexpr float kNoScore = -__FLT_MAX__;

/// One head of some cells, each `offset` bytes after its pointer.
struct CellList {
  const std::byte* const* cells;
  int64_t offset;
  int count;
  int size;
};

/// A null cell gives zeros.
using DecodeCells = void (*)(CellList list, float* out, int64_t out_stride);

/// Some heads of one token, with their running softmax, and the cells that it sees. The lists of
/// cells and the mask go on to a multiple of kMostLanes, with cells that the mask hides.
struct HeadRows {
  const float* q;       ///< [rows][keys.size]
  const float* slopes;  ///< [rows]
  float* top;           ///< [rows]
  float* sum;           ///< [rows]
  float* out;           ///< [rows][values.size]
  const float* mask;
  float softcap;
  float* weights;  ///< room for [kBlockCells][rows]
};

/// For one number of rows. The first two have an entry for each of kCacheFormats, which is null
/// where the cells must be decoded first.
struct HeadRowKernels {
  void (*score[kCacheFormats.size()])(const HeadRows& rows, CellList keys, PrefetchShare);
  void (*add_values[kCacheFormats.size()])(const HeadRows& rows, const float* kept, CellList values,
                                           PrefetchShare);
  /// Turns scores into weights. `kept` gets what each row's earlier sums must be multiplied by.
  void (*weigh)(const HeadRows& rows, int cells, float* kept);
};

/// One head of a block of cells, in both forms that tiles read.
struct CellBlock {
  int key_size;
  int value_size;
  int value_stride;
  float* keys;         ///< [kBlockCells][key_size]
  float* values;       ///< [kBlockCells][value_stride]
  float* key_factors;  ///< 1, or NaN for a cell whose values were not finite and are now zeros
  float* key_energy;   ///< each cell's sum of squares
  float* value_energy;
  uint32_t* key_pairs;    ///< [kBlockCells][key_size / 2]
  uint32_t* value_pairs;  ///< [kBlockCells / 2][value_stride]
  float* key_steps;       ///< for each cell
  float* value_steps;     ///< for each column
};

/// Rows of tokens and heads. They lie along the last dim of each array, and so along the lanes.
struct RowTile {
  float* q;           ///< [key_size][rows]
  uint32_t* q_pairs;  ///< [key_size / 2][rows]
  float* q_steps;
  float* top;
  float* sum;
  float* out;  ///< [value_size][rows]
};

struct TileWork {
  int cells;          ///< a multiple of 8
  const float* mask;  ///< [cells][rows], or null for zeros
  float softcap;
  bool rounds_keys;
  bool rounds_values;
  float* scores;           ///< room for [kBlockCells][rows]
  uint32_t* weight_pairs;  ///< and for half as many
  PrefetchShare next_keys;
  PrefetchShare next_values;
};

struct RowTileKernels {
  int rows;
  /// Fills q_pairs and q_steps, and returns the largest sum of squares.
  float (*round_queries)(const RowTile& tile, int key_size);
  void (*add_block)(const RowTile& tile, const CellBlock& block, const TileWork& work);
  const MatrixUnit* unit = nullptr;  ///< that add_block runs on
};

/// For each token, row j of a state becomes decay * row + d * key, and gives out[j] = row . query.
/// d is gain * (input[j] - decay * row . key) with `corrects`, and else gain * input[j].
struct Recurrence {
  const float* from;  ///< [rows][size]
  float* to;          ///< It may be `from`.
  int rows;           ///< a multiple of kMostLanes
  int size;
  int tokens;
  bool corrects;
  const float* decays;  ///< [tokens][size], as are the next two
  const float* keys;
  const float* queries;
  const float* gains;  ///< [tokens]
  float* values;       ///< [tokens][padded rows]: the inputs, and then the outputs
  int64_t value_stride;
  float* scratch;  ///< room for [tokens][2 * size + kMostLanes]
};

struct SequenceKernels {
  DecodeCells decode[kCacheFormats.size()];
  /// For 1, 2, 4 and 8 rows, as far as the set has them.
  HeadRowKernels head_rows[4];
  int most_head_rows;

  RowTileKernels narrow;
  RowTileKernels wide;
  /// Fills the energies and key_factors.
  void (*measure)(const CellBlock& block, int cells);
  /// These fill the pairs and the steps. Null where 16-bit products are no faster than floats.
  void (*round_keys)(const CellBlock& block, int cells);
  void (*round_values)(const CellBlock& block, int cells);

  void (*recur)(const Recurrence& work);
  /// sums += left * right
  void (*add_products)(const float* left, const float* right, int64_t count, float* sums);
  /// Any count.
  void (*sigmoid)(const float* values, int64_t count, float* out);
};

extern const SequenceKernels kGenericSequence;
extern const SequenceKernels kAvx2Sequence;
extern const SequenceKernels kAvxVnniSequence;
extern const SequenceKernels kAvx512Sequence;
extern const SequenceKernels kAvx512VnniSequence;
extern const SequenceKernels kAmxSequence;
extern const SequenceKernels kNeonSequence;

}  // namespace moemesh::cpu
