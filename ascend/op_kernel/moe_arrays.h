// Arrays in GM whose element type the tiling data names.
#pragma once

#include "moe_common.h"

namespace moe_ascend {

// float16, bfloat16 or float32. A `raw` tensor in UB holds values of that type, whatever its own.
class FloatArray {
 public:
  __aicore__ inline FloatArray(GM_ADDR address, Element type)
      : type_(type),
        singles_(global_tensor<float>(address)),
        halves_(global_tensor<half>(address)),
        brain_halves_(global_tensor<bfloat16_t>(address)) {}

  __aicore__ inline float value(int64_t index) const {
    if (type_ == Element::kFloat32) return singles_.GetValue(index);
    if (type_ == Element::kFloat16) return static_cast<float>(halves_.GetValue(index));
    return ToFloat(brain_halves_.GetValue(index));
  }

  __aicore__ inline void load_tile(const LocalTensor<float>& raw, const Rows& rows, int64_t first,
                                   int32_t pitch) const {
    if (type_ == Element::kFloat32) {
      load_rows(raw, rows, singles_[first], pitch);
    } else {
      load_rows(raw.ReinterpretCast<half>(), rows, halves_[first], pitch);
    }
  }

  __aicore__ inline void store_tile(int64_t first, int32_t pitch, const LocalTensor<float>& raw,
                                    const Rows& rows) const {
    if (type_ == Element::kFloat32) {
      store_rows(singles_[first], pitch, raw, rows);
    } else {
      store_rows(halves_[first], pitch, raw.ReinterpretCast<half>(), rows);
    }
  }

  // Stores `count` values, from the one numbered `from` in `raw`.
  __aicore__ inline void store_row(int64_t first, const LocalTensor<float>& raw, int32_t from,
                                   int32_t count) const {
    if (type_ == Element::kFloat32) {
      store(singles_[first], raw[from], count);
    } else {
      store(halves_[first], raw.ReinterpretCast<half>()[from], count);
    }
  }

  __aicore__ inline void widen(const LocalTensor<float>& target, const LocalTensor<float>& raw,
                               int32_t count) const {
    if (type_ == Element::kFloat32) {
      Muls(target, raw, 1.0f, count);
    } else if (type_ == Element::kFloat16) {
      Cast(target, raw.ReinterpretCast<half>(), RoundMode::CAST_NONE, count);
    } else {
      Cast(target, raw.ReinterpretCast<bfloat16_t>(), RoundMode::CAST_NONE, count);
    }
  }

  __aicore__ inline void narrow(const LocalTensor<float>& raw, const LocalTensor<float>& source,
                                int32_t count) const {
    if (type_ == Element::kFloat32) {
      Muls(raw, source, 1.0f, count);
    } else if (type_ == Element::kFloat16) {
      Cast(raw.ReinterpretCast<half>(), source, RoundMode::CAST_RINT, count);
    } else {
      Cast(raw.ReinterpretCast<bfloat16_t>(), source, RoundMode::CAST_RINT, count);
    }
  }

 private:
  Element type_;
  GlobalTensor<float> singles_;
  GlobalTensor<half> halves_;
  GlobalTensor<bfloat16_t> brain_halves_;
};

// int32, or int64 as two words, the low one first.
class IdArray {
 public:
  __aicore__ inline IdArray(GM_ADDR address, int32_t id_words)
      : words_(global_tensor<int32_t>(address)), id_words_(id_words) {}

  // An id beyond 32 bits becomes the largest of its sign.
  __aicore__ inline int32_t value(int32_t slot) const {
    constexpr int32_t kLargest = 0x7fffffff;
    const int32_t low = words_.GetValue(row_start(slot, id_words_));
    if (id_words_ == 1) return low;
    const int32_t high = words_.GetValue(row_start(slot, id_words_) + 1);
    if (high == (low < 0 ? -1 : 0)) return low;
    return high < 0 ? -kLargest : kLargest;
  }

 private:
  GlobalTensor<int32_t> words_;
  int32_t id_words_;
};

}  // namespace moe_ascend
