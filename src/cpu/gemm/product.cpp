#include "cpu/gemm/product.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/topology.h"
#include "cpu/gemm/float_rows.h"
#include "cpu/gemm/isa.h"
#include "cpu/gemm/selection.h"
#include "cpu/gemm/token_tiles.h"
#include "cpu/gemm/turned_product.h"

namespace moemesh::cpu {
namespace {

// A piece stays in the first-level cache while every tile of tokens passes over it.
constexpr int64_t kPieceBytes = 32 << 10;
// With few tokens, the repacked or widened copy of a piece shares that cache with its source.
constexpr int64_t kCopiedPieceBytes = 20 << 10;
constexpr int64_t kFewTokens = 12;
// A piece that is read once only sets how far ahead the prefetch runs. Half as far keeps
// several streams, or one token's weights, in the first-level cache.
constexpr int64_t kStreamedPieceBytes = 12 << 10;
// A shorter stream ends before the hardware has learnt it.
constexpr int64_t kLeastStreamBytes = 48 << 10;
// Column-major weights are prefetched a band of columns at a time.
constexpr int64_t kColumnBandBytes = 256 << 10;
// Past this many tokens, one stream keeps up with the arithmetic on any processor.
constexpr int64_t kMostSideBySideTokens = 48;
// The time of a stage, in tokens, which is its share of the prefetching.
constexpr int64_t kRepackCost = 2;
constexpr int64_t kDecodeCost = 2;
// Past this many tokens the tiles prefetch alone, since widening is busy reading the last piece.
constexpr int64_t kMostTokensForWideningToPrefetch = 4;

/// The activations of one band of columns should stay in the second-level cache.
int64_t activation_budget() {
  static const int64_t budget = std::clamp<int64_t>(topology().l2_bytes, 512 << 10, 2 << 20) / 3;
  return budget;
}

enum class Route : uint8_t { Direct, Widened, Rowwise };

/// Loops over bands of columns, then strips of rows, then pieces, then tiles of tokens. A strip is
/// a panel, or the few rows of a rowwise tile. For few tokens, the rows are cut into kStreams
/// stretches that take turns, piece by piece, and are prefetched side by side.
class ProductRun {
 public:
  ProductRun(Scratch& scratch, const Product& product, Route route)
      : frame_(scratch),
        product_(product),
        weights_(product.weights),
        route_(route),
        tokens_(std::ssize(product.tokens)),
        depth_(padded(weights_.cols)),
        strip_rows_(route == Route::Rowwise ? product.kernel.rowwise.rows : kPanelRows),
        repacks_(!weights_.packed && route != Route::Rowwise),
        tiles_(route == Route::Direct    ? product.kernel.direct
               : route == Route::Widened ? product.kernel.widened
                                         : product.kernel.rowwise.tiles),
        token_tiles_(product,
                     route != Route::Rowwise && suits_matrix_unit(product) ? nullptr : &tiles_),
        decode_cost_(route == Route::Widened && tokens_ > kMostTokensForWideningToPrefetch
                         ? 0
                         : kDecodeCost),
        cost_(tokens_ + (repacks_ ? kRepackCost : 0) + decode_cost_),
        tile_cost_(route == Route::Widened ? 1
                                           : 1 + float{kDecodeCost} / static_cast<float>(tokens_)) {
    const int64_t block = panel_block_values(weights_.format);
    const int64_t block_bytes =
        route == Route::Widened
            ? block / kDepthUnit * product.kernel.widened_unit_bytes
            : panel_block_row_bytes(weights_.format, weights_.layout) * kPanelRows;
    band_depth_ = piece_depth_ = depth_;
    if (depth_ > block) cut_depth(block, block_bytes);
    if (route == Route::Widened) widened_ = frame_.take(piece_depth_ / block * block_bytes);
    token_tiles_.reserve(frame_, band_depth_);
  }

  void run() {
    Range rows = product_.rows;
    if (suits_streams()) {
      const int64_t each = rows.size() / strip_rows_ / kStreams * strip_rows_;
      run_streams({rows.begin, rows.begin + each}, kStreams);
      rows.begin += kStreams * each;
    }
    if (rows.size() > 0) run_streams(rows, 1);
  }

 private:
  [[nodiscard]] bool is_bound_by_decoding() const {
    const Format& format = format_of(weights_.format);
    const bool is_under_4_bits = 2 * format.block_bytes < format.block_values;
    return is_quantized(weights_.format) &&
           (!weights_.packed || (is_under_4_bits && weights_.layout != Layout::Fast));
  }

  /// Streams take longer to start, which pays only where memory is what the tiles wait for.
  [[nodiscard]] bool suits_streams() const {
    const int64_t rows = product_.rows.size();
    const int most_tokens = is_bound_by_decoding() ? 0 : 1;
    return !repacks_ && route_ != Route::Widened && rows >= kStreams * strip_rows_ &&
           tokens_ <= (reads_pages_side_by_side_faster() ? tiles_.most_tokens : most_tokens) &&
           weights_.bytes_across(rows) >= kStreams * kLeastStreamBytes;
  }

  [[nodiscard]] int64_t piece_bytes() const {
    const bool is_one_stream = tokens_ == 1 && !repacks_ && !reads_pages_side_by_side_faster();
    if (suits_streams() || is_one_stream) return kStreamedPieceBytes / 2;
    if (tokens_ <= tiles_.most_tokens && !repacks_) return kStreamedPieceBytes;
    return tokens_ <= kFewTokens && !weights_.is_column_major() ? kCopiedPieceBytes : kPieceBytes;
  }

  void cut_depth(int64_t block, int64_t block_bytes) {
    const ActivationForm& form = product_.kernel.input;
    int64_t band = activation_budget() / (tokens_ * form.unit_bytes) * form.unit_values;
    if (weights_.is_column_major()) {
      band = std::min(band, kColumnBandBytes * kPanelRows * block /
                                (product_.rows.size() * panel_bytes(weights_.format, block)));
    }
    band_depth_ = even_part(depth_, band, block);
    piece_depth_ = route_ == Route::Rowwise
                       ? band_depth_
                       : even_part(band_depth_, piece_bytes() / block_bytes * block, block);
  }

  [[nodiscard]] Range band_at(int64_t first) const {
    return {first, std::min(first + band_depth_, depth_)};
  }
  [[nodiscard]] Range piece_at(int64_t first, Range band) const {
    return {first, std::min(first + piece_depth_, band.end)};
  }
  [[nodiscard]] Range strip_at(int64_t row) const { return {row, row + strip_rows_}; }

  /// `rows` are those of the first stream. As many rows follow for each of the others.
  void run_streams(Range rows, int streams) {
    rows_ = rows;
    streams_ = streams;
    // A single cell is read before any prefetch of it could arrive.
    if (product_.rows.size() > kPanelRows || depth_ > kDepthUnit) fetch_first_stretch();
    for (int64_t first = 0; first < depth_; first += band_depth_) {
      const Range band = band_at(first);
      token_tiles_.enter(band);
      if (weights_.is_column_major()) {
        aim(rows, band_at(band.end), band.size() * (rows.size() / kPanelRows));
      }
      for (int64_t row = rows.begin; row < rows.end; row += strip_rows_) run_strips(row, band);
    }
  }

  /// Points the cursor at a region and at its like in the other streams. Returns one's bytes.
  int64_t locate(Range rows, Range depth) {
    const PrefetchShare region = weights_.locate(rows, depth, cursor_);
    if (streams_ > 1) {
      cursor_.stream_stride = weights_.bytes_across(rows_.size());
      return region.bytes;
    }
    const bool is_one_run = region.bytes == cursor_.run_bytes;
    const bool is_faster = tokens_ <= kMostSideBySideTokens && reads_pages_side_by_side_faster();
    return (repacks_ || !is_one_run || is_faster ? side_by_side(region) : region).bytes;
  }

  /// Nothing has prefetched the start, and a kernel's own loads would fetch it at half the speed.
  void fetch_first_stretch() {
    const Range rows = weights_.is_column_major() ? rows_ : strip_at(rows_.begin);
    const int64_t bytes = locate(rows, weights_.packed ? piece_at(0, band_at(0)) : band_at(0));
    for (int64_t run = 0; run * cursor_.run_bytes < bytes; ++run) {
      const int64_t run_bytes = std::min(cursor_.run_bytes, bytes - run * cursor_.run_bytes);
      for (int64_t byte = 0; byte < run_bytes; byte += 64) {
        for (int stream = 0; stream < (cursor_.stream_stride != 0 ? kStreams : 1); ++stream) {
          const uintptr_t line =
              cursor_.next + run * cursor_.run_stride + byte + stream * cursor_.stream_stride;
          __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);  // NOLINT(*-int-to-ptr)
        }
      }
    }
  }

  /// Spreads the prefetch of a region over the next `columns` columns of work in each stream.
  void aim(Range rows, Range depth, int64_t columns) {
    bytes_per_work_ =
        static_cast<float>(locate(rows, depth)) / static_cast<float>(streams_ * columns * cost_);
  }
  PrefetchShare share(int64_t columns, float cost) {
    return {&cursor_, static_cast<int64_t>(bytes_per_work_ * static_cast<float>(columns) * cost)};
  }

  /// The strip at `row`, and its like in the other streams.
  void run_strips(int64_t row, Range band) {
    const bool last = row + strip_rows_ == rows_.end;
    const Range next_strip = strip_at(last ? rows_.begin : row + strip_rows_);
    const Range next_band = last ? band_at(band.end) : band;
    for (int stream = 0; next_band.size() > 0 && stream < streams_; ++stream) {
      weights_.prefetch_scales(next_strip.begin + stream * rows_.size(), next_band);
    }
    if (!weights_.packed && !weights_.is_column_major()) aim(next_strip, next_band, band.size());
    for (int64_t first = band.begin; first < band.end; first += piece_depth_) {
      const Range depth = piece_at(first, band);
      if (weights_.packed && depth.end < band.end) {
        aim(strip_at(row), piece_at(depth.end, band), depth.size());
      } else if (weights_.packed) {
        aim(next_strip, piece_at(next_band.begin, next_band), depth.size());
      }
      for (int stream = 0; stream < streams_; ++stream) {
        run_piece(row + stream * rows_.size(), depth);
      }
    }
  }

  void run_piece(int64_t row, Range depth) {
    Scratch::Frame frame(frame_.scratch());
    float* out = product_.out.data + (row - product_.rows.begin);
    Tile tile{.weights = route_ == Route::Rowwise
                             ? weights_.stored_rows(row, depth)
                             : weights_.piece(frame, row, depth, share(depth.size(), kRepackCost)),
              .tokens = nullptr,
              .token_offset = prepared_bytes(product_.kernel.input, depth.begin),
              .out = out,
              .out_stride = product_.out.stride,
              .accumulate = depth.begin > 0,
              .prefetch = {}};
    if (route_ == Route::Widened) {
      product_.kernel.widen(tile.weights, widened_,
                            share(depth.size(), static_cast<float>(decode_cost_)));
      tile.weights.blocks = widened_;
    }
    for (Range some = token_tiles_.from(0); some.size() > 0; some = token_tiles_.from(some.end)) {
      tile.out = out + some.begin * tile.out_stride;
      tile.prefetch = share(depth.size(), tile_cost_ * static_cast<float>(some.size()));
      if (depth.begin == 0 && row + strip_rows_ < product_.rows.end) {
        prefetch_next_sums(tile, some.size());
      }
      token_tiles_.run(tile, some);
    }
  }

  /// The sums are often far from the cache, and a tile's stores would wait for them.
  void prefetch_next_sums(const Tile& tile, int64_t count) const {
    for (int64_t token = 0; token < count; ++token) {
      const float* next = tile.out + token * tile.out_stride + strip_rows_;
      __builtin_prefetch(next, 1);
      __builtin_prefetch(next + strip_rows_ / 2, 1);
    }
  }

  Scratch::Frame frame_;
  const Product& product_;
  const Matrix& weights_;
  Route route_;
  int64_t tokens_;
  int64_t depth_;
  int64_t strip_rows_;
  bool repacks_;
  const TileSet& tiles_;
  TokenTiles token_tiles_;
  int64_t decode_cost_;
  int64_t cost_;
  float tile_cost_;  // for each token; tiles that decode share that cost
  int64_t band_depth_ = 0;
  int64_t piece_depth_ = 0;
  std::byte* widened_ = nullptr;
  PrefetchCursor cursor_;
  Range rows_;  // of the first stream
  int streams_ = 1;
  float bytes_per_work_ = 0;
};

/// The one choice that lets the rest of a batch change a token's bits.
bool suits_rowwise(const Product& product) {
  const Matrix& weights = product.weights;
  const RowwiseTileSet& rowwise = product.kernel.rowwise;
  return std::ssize(product.tokens) <= rowwise.most_batch_tokens && rowwise.rows > 0 &&
         !weights.packed && weights.is_row_major() && weights.cols % kDepthUnit == 0 &&
         (rowwise.keeps_bits || !product.batch_invariant);
}

void run_routes(Scratch& scratch, const Product& product) {
  if (product.weights.turned) return run_turned(scratch, product);
  const bool widens = product.kernel.widen != nullptr &&
                      (std::ssize(product.tokens) > product.kernel.most_direct_tokens ||
                       suits_matrix_unit(product));
  const Route by_panels = widens ? Route::Widened : Route::Direct;
  if (!suits_rowwise(product)) {
    return ProductRun(scratch, product, by_panels).run();
  }
  Product whole_panels = product;
  whole_panels.rows.end =
      std::min(product.rows.end, product.weights.rows / kPanelRows * kPanelRows);
  if (whole_panels.rows.size() > 0) ProductRun(scratch, whole_panels, Route::Rowwise).run();
  Product rest = product;
  rest.rows.begin = whole_panels.rows.end;
  rest.out = rest.out.from_column(whole_panels.rows.size());
  if (rest.rows.size() > 0) ProductRun(scratch, rest, by_panels).run();
}

/// Kernels sum codes before they scale them, and keep offsets apart, so their terms can overflow
/// where no true product does. Such sums are taken again from activations that are far smaller.
void mend_overflow(Scratch& scratch, const Product& product, size_t token) {
  const ActivationForm& form = product.kernel.input;
  const int64_t depth = padded(product.weights.cols);
  Scratch::Frame frame(scratch);
  std::byte* shrunk = frame.take(prepared_bytes(form, depth));
  std::copy_n(product.tokens[token], prepared_bytes(form, depth), shrunk);
  if (!form.shrink(shrunk, depth)) return;
  const std::byte* const tokens[] = {shrunk};
  const Sums small{frame.take<float>(product.rows.size()), 0};
  run_routes(scratch, {product.weights, product.kernel, product.rows, tokens, small, nullptr,
                       product.batch_invariant});
  const double factor = (product.factors != nullptr ? product.factors[token] : 1.0) / kShrinkFactor;
  float* sums = product.out.row(static_cast<int64_t>(token));
  for (int64_t row = 0; row < product.rows.size(); ++row) {
    if (!std::isfinite(sums[row])) sums[row] = static_cast<float>(small.data[row] * factor);
  }
}

}  // namespace

void multiply(Scratch& scratch, const Product& product) {
  const int64_t rows = product.rows.size();
  const bool is_empty_sum = product.weights.cols == 0;
  if (!is_empty_sum) run_routes(scratch, product);
  for (size_t token = 0; token < product.tokens.size(); ++token) {
    float* sums = product.out.row(static_cast<int64_t>(token));
    if (is_empty_sum) {
      std::fill_n(sums, rows, 0.0F);
    } else if (!row_kernels().scale(product.factors != nullptr ? product.factors[token] : 1, rows,
                                    sums)) {
      mend_overflow(scratch, product, token);
    }
  }
}

}  // namespace moemesh::cpu
