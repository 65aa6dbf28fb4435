#include "cpu/gemm/turned_product.h"

#include "cpu/gemm/float_rows.h"
#include "cpu/gemm/selection.h"
#include "cpu/gemm/token_tiles.h"

namespace moemesh::cpu {
namespace {

// Whole blocks of every format.
constexpr int64_t kPatchColumns = 256;
// A turned panel with rows this long stays in the first-level cache beside the tokens' activations.
constexpr int64_t kTurnedRowBytes = 512;

/// Rows and columns of the weights as they are stored: the product's depth and its outputs.
struct Patch {
  Range rows;
  Range cols;
};

class TurnedRun {
 public:
  TurnedRun(Scratch& scratch, const Product& product)
      : frame_(scratch),
        product_(product),
        stored_(product.weights.transposed()),
        depth_(padded(stored_.rows)),
        value_bytes_(product.kernel.input.unit_bytes / kDepthUnit),
        patch_rows_(even_part(depth_, kTurnedRowBytes / value_bytes_, kPanelRows)),
        decoded_(frame_.take(4 * kPatchColumns * kPanelRows)),
        panels_(frame_.take(kPatchColumns * kTurnedRowBytes)),
        tiles_(product, suits_matrix_unit(product) ? nullptr : &product.kernel.direct) {
    tiles_.reserve(frame_, patch_rows_);
  }

  void run() {
    for (Patch patch = patch_at(0, product_.rows.begin); patch.rows.size() > 0;) {
      const Patch next = patch.cols.end < product_.rows.end
                             ? patch_at(patch.rows.begin, patch.cols.end)
                             : patch_at(patch.rows.end, product_.rows.begin);
      if (patch.cols.begin == product_.rows.begin) tiles_.enter(patch.rows);
      turn(patch);
      run_tiles(patch, next);
      patch = next;
    }
  }

 private:
  [[nodiscard]] Patch patch_at(int64_t row, int64_t col) const {
    return {{row, std::min(row + patch_rows_, depth_)},
            {col, std::min(col + kPatchColumns, product_.rows.end)}};
  }

  /// Where the turned panel of the patch's columns from `col` has the patch's row `row`.
  [[nodiscard]] std::byte* turned_at(int64_t row, int64_t col) const {
    return panels_ + value_bytes_ * (col * patch_rows_ + row * kPanelRows);
  }

  void turn(const Patch& patch) {
    const WidenFunction to_float = kernels_for(stored_.format, stored_.layout).to_float;
    const bool narrows = value_bytes_ == 2;
    const RepackFunction transpose =
        kernels_for(narrows ? DType::BFloat16 : DType::Float32).repack_rows;
    for (int64_t row = 0; row < patch.rows.size(); row += kPanelRows) {
      Scratch::Frame frame(frame_.scratch());
      to_float(stored_.piece(frame, patch.rows.begin + row, patch.cols, {}), decoded_, {});
      if (narrows) {
        // In place, since the writes trail the reads.
        row_kernels().to_bfloat16(reinterpret_cast<const float*>(decoded_),
                                  patch.cols.size() * kPanelRows, decoded_);
      }
      for (int64_t col = 0; col < patch.cols.size(); col += kPanelRows) {
        transpose(decoded_ + value_bytes_ * col * kPanelRows, value_bytes_ * kPanelRows, kPanelRows,
                  turned_at(row, col), {});
      }
    }
  }

  void run_tiles(const Patch& patch, const Patch& next) {
    const int64_t tokens = std::ssize(product_.tokens);
    PrefetchCursor cursor;
    const int64_t share = ceil_div(stored_.locate(next.rows, next.cols, cursor).bytes,
                                   tokens * patch.cols.size() / kPanelRows);
    for (int64_t row = next.rows.begin; row < next.rows.end; row += kPanelRows) {
      stored_.prefetch_scales(row, next.cols);
    }
    for (int64_t col = 0; col < patch.cols.size(); col += kPanelRows) {
      const Sums out = product_.out.from_column(patch.cols.begin - product_.rows.begin + col);
      for (Range some = tiles_.from(0); some.size() > 0; some = tiles_.from(some.end)) {
        Tile tile{
            .weights = {.blocks = turned_at(0, col), .scales = nullptr, .depth = patch.rows.size()},
            .tokens = nullptr,
            .token_offset = prepared_bytes(product_.kernel.input, patch.rows.begin),
            .out = out.row(some.begin),
            .out_stride = out.stride,
            .accumulate = patch.rows.begin > 0,
            .prefetch = {&cursor, share * some.size()}};
        tiles_.run(tile, some);
      }
    }
  }

  Scratch::Frame frame_;
  const Product& product_;
  Matrix stored_;
  int64_t depth_;
  int64_t value_bytes_;  // of the turned weights, as of the activations: float32 or bfloat16
  int64_t patch_rows_;
  std::byte* decoded_;  // [column][kPanelRows] of one stored panel
  std::byte* panels_;
  TokenTiles tiles_;
};

}  // namespace

void run_turned(Scratch& scratch, const Product& product) { TurnedRun(scratch, product).run(); }

}  // namespace moemesh::cpu
