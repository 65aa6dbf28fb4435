// What attention's two routes share: its operands, and what becomes of a row's sums.
#pragma once

#include <numbers>

#include "cpu/gemm/selection.h"
#include "cpu/sequence/indices.h"

namespace moemesh::cpu {

/// Scores count in powers of two.
inline constexpr float kScoreUnit = std::numbers::log2e_v<float>;

/// The keys or the values.
class Cache {
 public:
  explicit Cache(const Tensor& tensor);

  /// Of a head, padded.
  [[nodiscard]] int size() const { return static_cast<int>(padded(size_)); }
  /// Its place in kCacheFormats.
  [[nodiscard]] size_t format() const { return format_; }
  /// Whether kernels can read whole units of it.
  [[nodiscard]] bool has_whole_units() const { return is_dense_ && size_ == size(); }
  [[nodiscard]] int64_t head_bytes() const { return head_bytes_; }

  [[nodiscard]] const std::byte* cell(int64_t number) const {
    return data_.get() + number * cell_stride_;
  }
  [[nodiscard]] CellList list(const std::byte* const* cells, int count, int64_t head) const {
    return {cells, head * head_stride_, count, size()};
  }
  void decode(CellList list, float* out, int64_t out_stride) const;

  /// Walks through these heads of the cells from `first` on.
  [[nodiscard]] PrefetchCursor cursor_at(int64_t first, Range heads) const;

 private:
  Address<> data_;
  int64_t size_;
  int64_t cell_stride_;
  int64_t head_stride_;
  int64_t block_stride_;
  int64_t head_bytes_;
  size_t format_;
  bool is_dense_;
};

/// A group is the heads that share their keys and their mask.
struct Attention {
  FloatRows q, mask, sinks, slopes, y;
  Indices cells;
  Cache k, v;
  int64_t tokens, heads, groups, heads_per_key;
  int64_t columns;  ///< of the mask
  int64_t rows_of_cache;
  bool has_head_masks;
  bool is_causal;
  float scale;  ///< times kScoreUnit, as is the next
  float softcap;

  [[nodiscard]] int64_t group_size() const { return heads / groups; }
  [[nodiscard]] int64_t key_head(int64_t group) const {
    return group * group_size() / heads_per_key;
  }
  [[nodiscard]] float slope(int64_t head) const {
    return kScoreUnit * (slopes.present() ? slopes.at(0, head) : 1);
  }

  /// The scaled query, padded.
  void read_query(int64_t token, int64_t head, float* values) const;
  /// The mask, with whatever else hides a column. It fills padded(range.size()) floats.
  void read_mask(int64_t token, int64_t group, Range range, float* values) const;
  /// The cache's row for a column that is not hidden.
  [[nodiscard]] int64_t cell_of(int64_t column) const {
    return cells.present() ? cells.checked("cells", 0, column, rows_of_cache) : column;
  }
};

/// Some tokens' columns, cut into parts that tasks take apart. The cuts depend only on shapes, so
/// the threads change no bit.
class Parts {
 public:
  Parts(Plan& plan, const Attention& attention, Range tokens, int64_t wanted);

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] Range operator[](int64_t part) const;

  /// Takes a row's weighted values, which it may overwrite, its top score, and its weights' sum.
  void deliver(int64_t part, int64_t token, int64_t head, float* values, float top,
               float sum) const;
  /// Adds the stage that joins the parts, if there are several.
  void plan_join(Plan& plan) const;

 private:
  [[nodiscard]] float* place_of(int64_t part, int64_t row) const;
  void finish(int64_t row, float* values, float top, float sum) const;

  const Attention& attention_;
  Range tokens_;
  int64_t size_;
  Address<float> sums_;
};

/// A few heads of one token at a time, in float32. Nothing but its own row enters a result.
void plan_by_token(Plan& plan, const Attention& attention);

/// Tiles of tokens and heads, which share each block's conversion.
void plan_by_tile(Plan& plan, const Attention& attention, Range tokens);

}  // namespace moemesh::cpu
