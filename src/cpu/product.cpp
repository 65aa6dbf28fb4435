#include "cpu/product.h"

#include <unistd.h>

#include <algorithm>

#include "core/check.h"
#include "cpu/float_rows.h"
#include "cpu/scratch.h"

namespace moemesh::cpu {
namespace {

// A piece stays in the first-level cache while every tile of tokens passes over it.
constexpr int64_t kPieceBytes = 20 << 10;
// Column-major weights are prefetched a band of columns at a time.
constexpr int64_t kColumnBandBytes = 128 << 10;
// The time of a stage, in tokens, which is its share of the prefetching.
constexpr int64_t kRepackCost = 3;
constexpr int64_t kWidenCost = 1;
constexpr int64_t kActShare = 3;

/// The activations of one band of columns should stay in the second-level cache.
int64_t activation_budget() {
  static const int64_t budget = [] {
    int64_t cache = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp<int64_t>(cache, 512 << 10, 2 << 20) / kActShare;
  }();
  return budget;
}

/// The size of the fewest equal parts of `total` that are multiples of `unit` and about `most`.
int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  return round_up(ceil_div(total, ceil_div(total, std::max(most / unit, int64_t{1}) * unit)), unit);
}

/// Loops over bands of columns, then panels, then pieces, then tiles of tokens.
class ProductRun {
 public:
  explicit ProductRun(const Product& product)
      : product_(product),
        weights_(product.weights),
        tokens_(static_cast<int64_t>(product.tokens.size())),
        depth_(padded(weights_.cols)),
        widens_(product.kernel.widen != nullptr && tokens_ > product.kernel.direct.most_tokens),
        tiles_(widens_ ? product.kernel.widened : product.kernel.direct),
        tile_count_(ceil_div(tokens_, tiles_.most_tokens)),
        cost_(tokens_ + (weights_.packed ? 0 : kRepackCost) + (widens_ ? kWidenCost : 0)) {
    const int64_t block = panel_block_values(weights_.format);
    const int64_t block_bytes = widens_ ? block / kDepthUnit * product.kernel.widened_unit_bytes
                                        : panel_bytes(weights_.format, block);
    int64_t band =
        activation_budget() / (tokens_ * product.kernel.prepared_unit_bytes) * kDepthUnit;
    if (weights_.is_column_major()) {
      band = std::min(band, kColumnBandBytes / (product.rows.size() * weights_.row_stride));
    }
    band_depth_ = even_part(depth_, band, block);
    piece_depth_ = even_part(band_depth_, kPieceBytes / block_bytes * block, block);
    if (widens_) {
      thread_local Scratch scratch;
      widened_ = scratch.reserve(piece_depth_ / block * block_bytes);
    }
  }

  void run() {
    const Range rows = product_.rows;
    fetch_first_panel();
    for (int64_t first = 0; first < depth_; first += band_depth_) {
      const Range band = band_at(first);
      if (weights_.is_column_major()) {
        aim(rows, band_at(band.end), band.size() * (rows.size() / kPanelRows));
      }
      for (int64_t row = rows.begin; row < rows.end; row += kPanelRows) run_panel(row, band);
    }
  }

 private:
  [[nodiscard]] Range band_at(int64_t first) const {
    return {first, std::min(first + band_depth_, depth_)};
  }
  [[nodiscard]] Range piece_at(int64_t first, Range band) const {
    return {first, std::min(first + piece_depth_, band.end)};
  }

  /// Repacking reads 32 rows side by side, which is slow unless they were streamed in first.
  void fetch_first_panel() {
    if (weights_.packed || !weights_.is_row_major()) return;
    const int64_t row = product_.rows.begin;
    const int64_t bytes = weights_.locate({row, row + kPanelRows}, band_at(0), cursor_).bytes;
    for (int64_t run = 0; run * cursor_.run_bytes < bytes; ++run) {
      for (int64_t byte = 0; byte < cursor_.run_bytes; byte += 64) {
        const uintptr_t line = cursor_.next + run * cursor_.run_stride + byte;
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);  // NOLINT(*-int-to-ptr)
      }
    }
  }

  /// Spreads the prefetch of a region over the next `columns` columns of work.
  void aim(Range rows, Range depth, int64_t columns) {
    const int64_t bytes = weights_.locate(rows, depth, cursor_).bytes;
    bytes_per_work_ = static_cast<float>(bytes) / static_cast<float>(columns * cost_);
  }
  PrefetchShare share(int64_t columns, int64_t cost) {
    return {&cursor_, static_cast<int64_t>(bytes_per_work_ * static_cast<float>(columns * cost))};
  }

  void run_panel(int64_t row, Range band) {
    const bool last_panel = row + kPanelRows == product_.rows.end;
    const int64_t next_row = last_panel ? product_.rows.begin : row + kPanelRows;
    const Range next_rows{next_row, next_row + kPanelRows};
    const Range next_band = last_panel ? band_at(band.end) : band;
    if (next_band.size() > 0) weights_.prefetch_scales(next_row, next_band);
    if (!weights_.packed && !weights_.is_column_major()) aim(next_rows, next_band, band.size());
    for (int64_t first = band.begin; first < band.end; first += piece_depth_) {
      const Range depth = piece_at(first, band);
      if (weights_.packed && depth.end < band.end) {
        aim({row, row + kPanelRows}, piece_at(depth.end, band), depth.size());
      } else if (weights_.packed) {
        aim(next_rows, piece_at(next_band.begin, next_band), depth.size());
      }
      run_piece(row, depth);
    }
  }

  void run_piece(int64_t row, Range depth) {
    Tile tile{.weights = weights_.piece(row, depth, share(depth.size(), kRepackCost)),
              .tokens = product_.tokens.data(),
              .token_offset = prepared_bytes(product_.kernel, depth.begin),
              .out = product_.out + (row - product_.rows.begin),
              .out_stride = product_.out_stride,
              .accumulate = depth.begin > 0,
              .prefetch = {}};
    if (widens_) {
      product_.kernel.widen(tile.weights, widened_, share(depth.size(), kWidenCost));
      tile.weights.blocks = widened_;
    }
    // Tiles of nearly equal size leave no thin one at the end.
    const int64_t least = tokens_ / tile_count_;
    const int64_t larger_tiles = tokens_ % tile_count_;
    for (int64_t index = 0; index < tile_count_; ++index) {
      const int64_t count = least + (index < larger_tiles ? 1 : 0);
      tile.prefetch = share(depth.size(), count);
      tiles_.by_tokens[count - 1](tile);
      tile.tokens += count;
      if (index + 1 < tile_count_) tile.out += count * tile.out_stride;
    }
  }

  const Product& product_;
  const Matrix& weights_;
  int64_t tokens_;
  int64_t depth_;
  bool widens_;
  const TileSet& tiles_;
  int64_t tile_count_;
  int64_t cost_;
  int64_t band_depth_ = 0;
  int64_t piece_depth_ = 0;
  std::byte* widened_ = nullptr;
  PrefetchCursor cursor_;
  float bytes_per_work_ = 0;
};

}  // namespace

void multiply(const Product& product) {
  if (product.weights.cols > 0) return ProductRun(product).run();
  for (size_t token = 0; token < product.tokens.size(); ++token) {
    std::fill_n(product.out + token * product.out_stride, product.rows.size(), 0.0F);
  }
}

}  // namespace moemesh::cpu
