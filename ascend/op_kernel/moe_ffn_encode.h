// Turns rows of floats into the Cube's operands, each row with a scale of its own. An int8 row
// spans -127 to 127. A float16 row is divided by a power of two, so that nothing overflows on the
// way to a result that fits. bfloat16 has float's range and needs neither.
#pragma once

#include "moe_arrays.h"

namespace moe_ascend {

template <typename T>
class RowEncoder {
 public:
  __aicore__ inline RowEncoder(const FloatArray& source, int32_t columns, TPipe& pipe)
      : source_(source), columns_(columns) {
    pipe.InitBuffer(tile_in_, kDoubleBuffer, kTileValues * kSizeOf<float>);
    pipe.InitBuffer(tile_out_, kDoubleBuffer, kTileValues * kSizeOf<T>);
    pipe.InitBuffer(scales_out_, kDoubleBuffer, kMostRows * kSizeOf<float>);
    pipe.InitBuffer(values_, kTileValues * kSizeOf<float>);
    pipe.InitBuffer(halves_, kTileValues * kSizeOf<half>);
    pipe.InitBuffer(largest_, kMostRows * kSizeOf<float>);
    pipe.InitBuffer(blocks_, kMostRows * kBlockBytes);
  }

  // All vector cores share the rows.
  __aicore__ inline void run(GM_ADDR target, GM_ADDR scales, int32_t rows) {
    const int32_t cores = 2 * block_count();
    const int32_t step = lesser(kMostRows, ceil_div(rows, cores));
    for (int32_t row = core_index() * step; row < rows; row += cores * step) {
      const Span band{row, lesser(row + step, rows)};
      find_largest(band);
      choose_scales(global_tensor<float>(scales)[row], band.end - row);
      encode(global_tensor<T>(target), band);
    }
  }

 private:
  static constexpr int32_t kTileValues = 6144;
  static constexpr int32_t kMostRows = 24;
  static constexpr int32_t kWidestTile = 1984;  // a repeat stride has 8 bits

  // Few rows come in wide tiles, which take fewer steps.
  __aicore__ inline static int32_t tile_columns(const Span& band) {
    const int32_t room = kTileValues / (band.end - band.begin);
    return lesser(kWidestTile, room / kRepeatFloats * kRepeatFloats);
  }

  // Leaves a tile in values_.
  __aicore__ inline Rows fetch(const Span& band, int32_t column) {
    const int32_t columns = lesser(tile_columns(band), columns_ - column);
    const Rows rows{band.end - band.begin, columns, round_up(columns, kBlockBytes)};
    LocalTensor<float> raw = tile_in_.AllocTensor<float>();
    source_.load_tile(raw, rows, row_start(band.begin, columns_) + column, columns_);
    tile_in_.EnQue(raw);
    raw = tile_in_.DeQue<float>();
    source_.widen(values_.Get<float>(), raw, rows.count * rows.pitch);
    tile_in_.FreeTensor(raw);
    PipeBarrier<PIPE_V>();
    return rows;
  }

  __aicore__ inline void find_largest(const Span& band) {
    constexpr float kFloor = 1e-30f;  // gives a row of zeros a scale to divide by
    const LocalTensor<float> values = values_.Get<float>();
    const LocalTensor<float> largest = largest_.Get<float>();
    Duplicate(largest, kFloor, band.end - band.begin);
    for (int32_t column = 0; column < columns_; column += tile_columns(band)) {
      const Rows rows = fetch(band, column);
      Abs(values, values, rows.count * rows.pitch);
      PipeBarrier<PIPE_V>();
      reduce_rows<Reduce::kMax>(blocks_.Get<float>(), values, rows);
      PipeBarrier<PIPE_V>();
      Max(largest, largest, blocks_.Get<float>(), rows.count);
    }
    PipeBarrier<PIPE_V>();
  }

  // Stores the scales, and spreads them into blocks_.
  __aicore__ inline void choose_scales(const GlobalTensor<float>& record, int32_t count) {
    constexpr bool kIsInt8 = IsSameType<T, int8_t>::value;
    constexpr float kLargestBecomes = kIsInt8 ? 127.0f : 16384.0f;
    if constexpr (!kIsInt8) {
      constexpr uint32_t kMantissaBits = 23;
      const LocalTensor<uint32_t> bits = largest_.Get<uint32_t>();
      ShiftRight(bits, bits, kMantissaBits, count);
      PipeBarrier<PIPE_V>();
      ShiftLeft(bits, bits, kMantissaBits, count);
      PipeBarrier<PIPE_V>();
    }
    LocalTensor<float> scales = scales_out_.AllocTensor<float>();
    Muls(scales, largest_.Get<float>(), 1.0f / kLargestBecomes, count);
    PipeBarrier<PIPE_V>();
    spread(blocks_.Get<float>(), scales, count);
    scales_out_.EnQue(scales);
    scales = scales_out_.DeQue<float>();
    store(record, scales, count);
    scales_out_.FreeTensor(scales);
  }

  __aicore__ inline void encode(const GlobalTensor<T>& target, const Span& band) {
    const LocalTensor<float> values = values_.Get<float>();
    for (int32_t column = 0; column < columns_; column += tile_columns(band)) {
      const Rows rows = fetch(band, column);
      const int32_t count = rows.count * rows.pitch;
      apply_rows<Apply::kDivide>(values, rows, blocks_.Get<float>());
      PipeBarrier<PIPE_V>();
      LocalTensor<T> codes = tile_out_.AllocTensor<T>();
      if constexpr (IsSameType<T, int8_t>::value) {
        // No cast leads from float to int8.
        Cast(halves_.Get<half>(), values, RoundMode::CAST_RINT, count);
        PipeBarrier<PIPE_V>();
        Cast(codes, halves_.Get<half>(), RoundMode::CAST_RINT, count);
      } else {
        Cast(codes, values, RoundMode::CAST_RINT, count);
        PipeBarrier<PIPE_V>();
      }
      tile_out_.EnQue(codes);
      codes = tile_out_.DeQue<T>();
      store_rows(target[row_start(band.begin, columns_) + column], columns_, codes, rows);
      tile_out_.FreeTensor(codes);
    }
  }

  FloatArray source_;
  int32_t columns_;
  TQue<TPosition::VECIN, 1> tile_in_;
  TQue<TPosition::VECOUT, 1> tile_out_;
  TQue<TPosition::VECOUT, 1> scales_out_;
  TBuf<TPosition::VECCALC> values_;
  TBuf<TPosition::VECCALC> halves_;
  TBuf<TPosition::VECCALC> largest_;
  TBuf<TPosition::VECCALC> blocks_;
};

}  // namespace moe_ascend
