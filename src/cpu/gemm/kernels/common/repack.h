#pragma once

#include "cpu/gemm/kernels/common/columns.h"

// Turns weights as they are stored into panels. pack() does this once; weights read in place go
// through it a piece at a time, so both run on the same tiles and give the same bits.
namespace moemesh::cpu {

/// Interleaves runs of Width lanes from the low or the high half of every four lanes.
template <int Lanes, int Width, int High>
struct PickInterleaved {
  static constexpr int at(int lane) {
    const int run = lane % 4 / Width;
    return run % 2 * Lanes + lane / 4 * 4 + 2 * High + run / 2 * Width + lane % Width;
  }
};

/// Takes the even or the odd quads of both vectors.
template <int Odd>
struct PickQuads {
  static constexpr int at(int lane) { return (lane / 4 * 2 + Odd) * 4 + lane % 4; }
};

/// Transposes each 4 by 4 block of four vectors.
template <class S>
MOEMESH_INLINE void transpose_quads(typename S::Words* rows) {
  constexpr int kLanes = S::kLanes;
  const auto a = shuffle<PickInterleaved<kLanes, 1, 0>>(rows[0], rows[1]);
  const auto b = shuffle<PickInterleaved<kLanes, 1, 1>>(rows[0], rows[1]);
  const auto c = shuffle<PickInterleaved<kLanes, 1, 0>>(rows[2], rows[3]);
  const auto d = shuffle<PickInterleaved<kLanes, 1, 1>>(rows[2], rows[3]);
  rows[0] = shuffle<PickInterleaved<kLanes, 2, 0>>(a, c);
  rows[1] = shuffle<PickInterleaved<kLanes, 2, 1>>(a, c);
  rows[2] = shuffle<PickInterleaved<kLanes, 2, 0>>(b, d);
  rows[3] = shuffle<PickInterleaved<kLanes, 2, 1>>(b, d);
}

/// Four 32-bit columns of S::kLanes rows.
template <class S>
MOEMESH_INLINE void read_four_columns(const std::byte* source, int64_t stride,
                                      typename S::Words* columns) {
  MOEMESH_UNROLL
  for (int row = 0; row < 4; ++row) {
    columns[row] = S::load_quads(source + row * stride, 4 * stride);
  }
  transpose_quads<S>(columns);
}

/// S::kLanes columns of as many rows. Whole vectors are loaded because rows a power of two apart
/// evict each other from the cache before a second read.
template <class S>
MOEMESH_INLINE void read_square(const std::byte* source, int64_t stride,
                                typename S::Words* columns) {
  constexpr int kQuads = S::kLanes / 4;
  MOEMESH_UNROLL
  for (int row = 0; row < S::kLanes; ++row) {
    columns[row] = load<typename S::Words>(source + row * stride);
    if (row % 4 == 3) transpose_quads<S>(columns + row - 3);
  }
  MOEMESH_UNROLL
  for (int first = 0; first < 4; ++first) {
    MOEMESH_UNROLL
    for (int round = 0; round < kQuads / 2; ++round) {
      typename S::Words before[kQuads];
      MOEMESH_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) before[quad] = columns[first + 4 * quad];
      MOEMESH_UNROLL
      for (int pair = 0; pair < kQuads / 2; ++pair) {
        const auto left = before[2 * pair];
        const auto right = before[2 * pair + 1];
        columns[first + 4 * pair] = shuffle<PickQuads<0>>(left, right);
        columns[first + 4 * (pair + kQuads / 2)] = shuffle<PickQuads<1>>(left, right);
      }
    }
  }
}

/// Writes the 32-bit column from byte `offset` as columns of FieldBytes.
template <class S, int FieldBytes>
MOEMESH_INLINE void write_column(std::byte* panel, int64_t offset, int row,
                                 typename S::Words column) {
  MOEMESH_UNROLL
  for (int byte = 0; byte < 4; byte += FieldBytes) {
    std::byte* out = panel + (offset + byte) * kPanelRows + row * FieldBytes;
    if constexpr (FieldBytes == 4) store(out, column);
    if constexpr (FieldBytes == 2) store(out, low_halves<S>(column >> (8 * byte)));
  }
}

/// For rows that are one run of equal fields; UnitBytes is the size of 32 values.
template <class S, int UnitBytes, int FieldBytes>
void repack_field_rows(const std::byte* source, int64_t stride, int64_t depth, std::byte* panel,
                       PrefetchShare prefetch) {
  constexpr int kLineBytes = 64;
  const int64_t row_bytes = depth / kDepthUnit * UnitBytes;
  Prefetcher<S> prefetcher(prefetch, row_bytes / kLineBytes * (kPanelRows / S::kLanes));
  typename S::Words columns[S::kLanes];
  for (int row = 0; row < kPanelRows; row += S::kLanes) {
    const std::byte* rows = source + row * stride;
    int64_t offset = 0;
    for (; offset + 4 * S::kLanes <= row_bytes; offset += 4 * S::kLanes) {
      if (offset % kLineBytes == 0) prefetcher.step();
      read_square<S>(rows + offset, stride, columns);
      MOEMESH_UNROLL
      for (int column = 0; column < S::kLanes; ++column) {
        write_column<S, FieldBytes>(panel, offset + 4 * column, row, columns[column]);
      }
    }
    for (; offset < row_bytes; offset += 16) {
      read_four_columns<S>(rows + offset, stride, columns);
      MOEMESH_UNROLL
      for (int column = 0; column < 4; ++column) {
        write_column<S, FieldBytes>(panel, offset + 4 * column, row, columns[column]);
      }
    }
  }
}

/// The first or the last FieldBytes of the 16 bytes at `source`, for S::kLanes rows.
template <class S, int FieldBytes, bool Last>
MOEMESH_INLINE void copy_short_column(const std::byte* source, int64_t stride, std::byte* out) {
  typename S::Words columns[4];
  read_four_columns<S>(source, stride, columns);
  const auto fields = Last ? columns[3] >> (32 - 8 * FieldBytes) : columns[0];
  if constexpr (FieldBytes == 1) S::store_bytes(out, fields);
  if constexpr (FieldBytes == 2) store(out, low_halves<S>(fields));
}

/// For rows of blocks that hold 32-bit words between a short head and a short tail.
template <class S, int Values, int RowBytes, int HeadBytes, int TailBytes>
void repack_block_rows(const std::byte* source, int64_t stride, int64_t depth, std::byte* panel,
                       PrefetchShare prefetch) {
  constexpr int kWordsEnd = RowBytes - TailBytes;
  constexpr int kReads = (kWordsEnd - HeadBytes + 15) / 16;
  const int64_t blocks = depth / Values;
  Prefetcher<S> prefetcher(prefetch, blocks * ((kReads + 1) / 2) * (kPanelRows / S::kLanes));
  typename S::Words columns[4];
  for (int64_t block = 0; block < blocks; ++block) {
    MOEMESH_NO_UNROLL
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      const std::byte* in = source + row * stride + block * RowBytes;
      std::byte* out = panel + block * RowBytes * kPanelRows;
      if constexpr (HeadBytes != 0)
        copy_short_column<S, HeadBytes, false>(in, stride, out + row * HeadBytes);
      MOEMESH_UNROLL
      for (int read = 0; read < kReads; ++read) {
        if (read % 2 == 0) prefetcher.step();
        // The last read overlaps the one before rather than pass the block's end.
        const int offset = read == kReads - 1 ? kWordsEnd - 16 : HeadBytes + 16 * read;
        read_four_columns<S>(in + offset, stride, columns);
        MOEMESH_UNROLL
        for (int column = 0; column < 4; ++column) {
          write_column<S, 4>(out, offset + 4 * column, row, columns[column]);
        }
      }
      if constexpr (TailBytes != 0) {
        copy_short_column<S, TailBytes, true>(in + RowBytes - 16, stride,
                                              out + kWordsEnd * kPanelRows + row * TailBytes);
      }
    }
  }
}

/// For column-major weights, whose columns only need to be brought together or paired.
template <class S, int ValueBytes, int FieldBytes, int CellValues = 1>
void repack_columns(const std::byte* source, int64_t stride, int64_t depth, std::byte* panel,
                    PrefetchShare prefetch) {
  constexpr int kColumnBytes = ValueBytes * kPanelRows;
  Prefetcher<S> prefetcher(prefetch, depth / CellValues / 2);
  for (int64_t column = 0; column < depth / CellValues; column += 2) {
    prefetcher.step();
    const std::byte* in = source + column * stride;
    std::byte* out = panel + column * kColumnBytes;
    if constexpr (FieldBytes == ValueBytes) {
      constexpr int kMoveBytes = 4 * S::kLanes < kColumnBytes ? 4 * S::kLanes : kColumnBytes;
      MOEMESH_UNROLL
      for (int byte = 0; byte < 2 * kColumnBytes; byte += kMoveBytes) {
        store(out + byte, load<Vector<uint8_t, kMoveBytes>>(in + byte / kColumnBytes * stride +
                                                            byte % kColumnBytes));
      }
    } else {
      MOEMESH_UNROLL
      for (int row = 0; row < kPanelRows; row += S::kLanes) {
        if constexpr (ValueBytes == 2) {
          store(out + 4 * row, S::load_halves(in + 2 * row) | S::load_halves(in + stride + 2 * row)
                                                                  << 16);
        } else {
          store(out + 2 * row,
                low_halves<S>(S::load_bytes(in + row) | S::load_bytes(in + stride + row) << 8));
        }
      }
    }
  }
}

template <class S>
void transpose_scales(const std::byte* scales, int64_t row_stride, DType dtype, float* out) {
  using Words = typename S::Words;
  for (int row = 0; row < kPanelRows; row += S::kLanes) {
    Words columns[4];
    read_four_columns<S>(scales + row * row_stride, row_stride, columns);
    float* next = out + row;
    int64_t written = 0;
    const auto emit = [&](auto values) { store(next + kPanelRows * written++, values); };
    MOEMESH_UNROLL
    for (const Words column : columns) {
      if (dtype == DType::Float32) {
        emit(column);
      } else if (dtype == DType::BFloat16) {
        emit(column << 16);
        emit(column & 0xffff0000U);
      } else if (dtype == DType::Float16) {
        emit(S::from_float16(low_halves<S>(column)));
        emit(S::from_float16(low_halves<S>(column >> 16)));
      } else {
        MOEMESH_UNROLL
        for (int index = 0; index < 4; ++index) {
          const Words byte = unsigned_byte<S>(column, index);
          if (dtype == DType::UInt8) {
            emit(byte == 0 ? splat<Words>(0x00400000U) : byte << 23);
          } else if (dtype == DType::Int8) {
            emit(to_floats<S>(signed_byte<S>(column, index)));
          } else {
            const auto value = as<Words>(e4m3_magnitude<S>(byte) * 256.0F) | (byte & 0x80U) << 24;
            emit((byte & 0x7fU) == 0x7f ? splat<Words>(0x7fc00000U) : value);
          }
        }
      }
    }
  }
}

}  // namespace moemesh::cpu
