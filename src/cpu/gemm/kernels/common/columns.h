#pragma once

#include "cpu/gemm/kernels/common/vectors.h"

namespace moemesh::cpu {

template <int Lanes>
struct PickEvenOfFirst {
  static constexpr int at(int lane) { return lane % 2 * Lanes + lane; }
};

/// Reads the fields of a block for S::kLanes rows of a panel at once.
///
/// A panel block is the transpose of its 32 rows' blocks: the field at byte `offset` of a row's
/// block becomes a column of 32 such fields at byte 32 * offset. A decoder therefore uses the
/// offsets of the format's own definition.
template <class S>
struct Columns {
  const std::byte* block;
  const float* scales;  // of the block, for formats with scales apart
  int first_row;
  int vector = 0;  // of rows after first_row, for a decoder that shares work between two

  template <int FieldBytes>
  [[nodiscard]] MOEMESH_INLINE const std::byte* at(int64_t offset) const {
    return block + offset * kPanelRows + (first_row + vector * S::kLanes) * FieldBytes;
  }
  [[nodiscard]] MOEMESH_INLINE typename S::Words word(int64_t offset) const {
    return load<typename S::Words>(at<4>(offset));
  }
  /// One half of that word, and then the same half of the word 16 bytes further on.
  [[nodiscard]] MOEMESH_INLINE typename S::Words joined(int64_t offset, int half) const {
    // Loads that are two bytes off bring each pair into its place.
    using Shorts = typename S::Shorts;
    const std::byte* first = at<4>(offset) + 2 * half;
    return as<typename S::Words>(shuffle<PickEvenOfFirst<2 * S::kLanes>>(
        load<Shorts>(first), load<Shorts>(first + 16 * kPanelRows - 2)));
  }
  [[nodiscard]] MOEMESH_INLINE typename S::Floats float32(int64_t offset) const {
    return load<typename S::Floats>(at<4>(offset));
  }
  [[nodiscard]] MOEMESH_INLINE typename S::Floats float16(int64_t offset) const {
    return S::from_float16(load<typename S::Halves>(at<2>(offset)));
  }
  [[nodiscard]] MOEMESH_INLINE typename S::Words byte(int64_t offset) const {
    return S::load_bytes(at<1>(offset));
  }
  [[nodiscard]] MOEMESH_INLINE typename S::Floats scale_apart(int index = 0) const {
    return load<typename S::Floats>(scales + index * kPanelRows + first_row + vector * S::kLanes);
  }
};

/// The geometry of a format's panel block.
template <DType Type, Layout In = Layout::Packed>
struct BlockOf {
  static constexpr DType kFormat = Type;
  static constexpr Layout kLayout = In;
  static constexpr int kValues = panel_block_values(Type);
  static constexpr int kRowBytes = panel_block_row_bytes(Type, In);
  static constexpr int kUnitScales = unit_scales(format_of(Type));
  static constexpr bool kScalesApart = format_of(Type).kind == FormatKind::ScalesApart;
};

template <class S, class Decoder>
MOEMESH_INLINE Columns<S> columns_of(const PanelPiece& piece, int64_t block, int first_row) {
  return {
      piece.blocks + block * (Decoder::kRowBytes * kPanelRows),
      Decoder::kScalesApart ? piece.scales + block * (Decoder::kUnitScales * kPanelRows) : nullptr,
      first_row};
}

/// The E4M3 value of the low byte of each lane, less its sign and over 256. NaN is not kept.
template <class S>
MOEMESH_INLINE typename S::Floats e4m3_magnitude(typename S::Words bytes) {
  return S::from_float16(low_halves<S>((bytes & 0x7fU) << 7));
}

}  // namespace moemesh::cpu
