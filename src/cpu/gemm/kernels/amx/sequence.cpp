#include "cpu/gemm/kernels/amx/amx.h"
#include "cpu/gemm/kernels/common/repack.h"
#include "cpu/gemm/kernels/sequence/table.h"

// The unit has no products of 16-bit integers, and bfloat16 would lose half their bits. So those
// are split into a signed high byte and an unsigned low one, whose four products give the same
// sums.
namespace moemesh::cpu {
namespace {

/// Pairs of depth that become one operand of high bytes, and one of low bytes after it.
constexpr int kSplitSteps = 2 * kAmxRows;

constexpr bool splits_keys(int key_size) { return key_size % (2 * kSplitSteps) == 0; }

struct Amx : Avx512VnniOperations {
  static constexpr int kTileVectors = 4;
  static constexpr bool kDotsShorts = true;

  /// Takes over RowTiles' product of pairs, if they have been split.
  template <class Tiles>
  static bool multiply_pairs(const typename Tiles::Product& product, int count, PrefetchShare next);
};
using Words = Amx::Words;

/// `first` gets the high bytes of both vectors, and `second` the low ones.
MOEMESH_INLINE void split(uint32_t* first, uint32_t* second) {
  constexpr uint32_t kLow = 0x00ff00ff;
  const auto left = load<Words>(first);
  const auto right = load<Words>(second);
  store(first, ((left >> 8) & kLow) | (right & ~kLow));
  store(second, (left & kLow) | ((right << 8) & ~kLow));
}

/// For pairs that lie as [steps][stride], up to a multiple of kSplitSteps.
void split_steps(uint32_t* pairs, int steps, int64_t stride, int columns) {
  for (int first = 0; first < steps; first += kSplitSteps) {
    for (uint32_t* row = pairs + first * stride; row < pairs + (first + kAmxRows) * stride;
         row += stride) {
      for (int column = 0; column < columns; column += Amx::kLanes) {
        split(row + column, row + kAmxRows * stride + column);
      }
    }
  }
}

void split_keys(const CellBlock& block, int cells) {
  round_keys<Amx>(block, cells);
  for (int first = 0; splits_keys(block.key_size) && first < cells * block.key_size / 2;
       first += kSplitSteps) {
    split(block.key_pairs + first, block.key_pairs + first + kAmxRows);
  }
}

/// The values are the left operand, so each square of them is also turned where it lies.
void split_values(const CellBlock& block, int cells) {
  const int64_t stride = block.value_stride;
  const int steps = (cells / 2 + kSplitSteps - 1) / kSplitSteps * kSplitSteps;
  round_values<Amx>(block, cells);
  split_steps(block.value_pairs, steps, stride, block.value_size);
  for (int first = 0; first < steps; first += kAmxRows) {
    for (int column = 0; column < block.value_size; column += Amx::kLanes) {
      uint32_t* square = block.value_pairs + first * stride + column;
      Words turned[kAmxRows];
      read_square<Amx>(reinterpret_cast<const std::byte*>(square), 4 * stride, turned);
      MOEMESH_UNROLL
      for (int row = 0; row < kAmxRows; ++row) store(square + row * stride, turned[row]);
    }
  }
}

/// A left operand's rows are `left_stride` words apart, and its low bytes `left_plane`.
MOEMESH_INLINE void multiply_square(const uint32_t* left, int64_t left_stride, int64_t left_plane,
                                    const uint32_t* right, int64_t right_stride, int steps) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (; steps > 0; steps -= kSplitSteps) {
    _tile_loadd(4, left, 4 * left_stride);
    _tile_loadd(6, right, 4 * right_stride);
    _tile_dpbssd(0, 4, 6);
    _tile_loadd(7, right + kAmxRows * right_stride, 4 * right_stride);
    _tile_dpbsud(1, 4, 7);
    _tile_loadd(5, left + left_plane, 4 * left_stride);
    _tile_dpbusd(2, 5, 6);
    _tile_dpbuud(3, 5, 7);
    left += 2 * left_plane;
    right += kSplitSteps * right_stride;
  }
}

template <class Tiles>
bool Amx::multiply_pairs(const typename Tiles::Product& product, int count, PrefetchShare next) {
  constexpr int kRows = Tiles::kRows;
  const bool is_values = product.kept != nullptr;
  if (!is_values && !splits_keys(2 * product.steps)) return false;
  auto* right = static_cast<uint32_t*>(product.right);
  if (is_values) {
    const int spare_steps = -product.steps & (kSplitSteps - 1);
    __builtin_memset(right + product.steps * kRows, 0, sizeof(uint32_t) * spare_steps * kRows);
    split_steps(right, product.steps, kRows, kRows);
  }
  publish(right);
  const int squares = (count + kAmxRows - 1) / kAmxRows * Tiles::kVectors;
  const auto first_of = [](int square) { return square / Tiles::kVectors * kAmxRows; };
  const auto lane_of = [](int square) { return square % Tiles::kVectors * kLanes; };
  const auto start = [&](int square) MOEMESH_INLINE_LAMBDA {
    multiply_square(
        static_cast<const uint32_t*>(product.left) + first_of(square) * product.left_row,
        is_values ? product.left_step : product.left_row, kAmxRows * product.left_step,
        right + lane_of(square), kRows, product.steps);
  };
  Prefetcher<Amx> prefetcher(next, squares);
  AmxSums parts[4];
  start(0);
  for (int square = 0; square < squares; ++square) {
    prefetcher.step();
    _tile_stored(0, &parts[0], kAmxRowBytes);
    _tile_stored(1, &parts[1], kAmxRowBytes);
    _tile_stored(2, &parts[2], kAmxRowBytes);
    _tile_stored(3, &parts[3], kAmxRowBytes);
    if (square + 1 < squares) start(square + 1);
    for (int row = 0; row < kAmxRows && first_of(square) + row < count; ++row) {
      const auto part = [&](int index)
                            MOEMESH_INLINE_LAMBDA { return load<Words>(parts[index].rows[row]); };
      const Words sums = (part(0) << 16) + ((part(1) + part(2)) << 8) + part(3);
      const int place = first_of(square) + row;
      product.deliver(place, lane_of(square), product.step_of(place), to_floats<Amx>(sums));
    }
  }
  return true;
}

template <int Vectors>
float split_queries(const RowTile& tile, int key_size) {
  using Tiles = RowTiles<Amx, Vectors>;
  const float largest = Tiles::round_queries(tile, key_size);
  if (splits_keys(key_size)) split_steps(tile.q_pairs, key_size / 2, Tiles::kRows, Tiles::kRows);
  return largest;
}

constexpr SequenceKernels amx_sequence_kernels() {
  SequenceKernels set = tile_kernels<Amx>();
  set.narrow.round_queries = split_queries<Amx::kTileVectors / 2>;
  set.wide.round_queries = split_queries<Amx::kTileVectors>;
  set.narrow.unit = set.wide.unit = &AmxShapes<Amx, kAmxRowBytes>::kUnit;
  set.round_keys = split_keys;
  set.round_values = split_values;
  return set;
}

}  // namespace

constinit const SequenceKernels kAmxSequence = amx_sequence_kernels();

}  // namespace moemesh::cpu
