#pragma once

#include <array>
#include <cstring>

#include "cpu/gemm/product.h"

namespace moemesh::cpu {

/// Has this thread's matrix unit ready for some tiles, if they run on one.
class MatrixUnitLease {
 public:
  explicit MatrixUnitLease(const MatrixUnit* unit) : unit_(unit) {
    if (unit_ != nullptr) unit_->begin(saved_.data());
  }
  MatrixUnitLease(const MatrixUnitLease&) = delete;
  MatrixUnitLease& operator=(const MatrixUnitLease&) = delete;
  ~MatrixUnitLease() {
    if (unit_ != nullptr) unit_->end(saved_.data());
  }

 private:
  const MatrixUnit* unit_;
  std::array<std::byte, kMatrixStateBytes> saved_{};
};

inline bool suits_matrix_unit(const Product& product) {
  const MatrixTiles& tiles = product.kernel.matrix;
  return tiles.run != nullptr && std::ssize(product.tokens) >= tiles.least_tokens;
}

/// Cuts a product's tokens into tiles, and runs them. Routed tokens lie anywhere, so a matrix unit
/// reads a copy of one band of their columns, which all the weights' rows then share.
class TokenTiles {
 public:
  /// `tiles` are the kernel's, or null for those of its matrix unit.
  TokenTiles(const Product& product, const TileSet* tiles)
      : product_(product),
        tiles_(tiles),
        lease_(tiles == nullptr ? product.kernel.matrix.unit : nullptr) {}

  void reserve(Scratch::Frame& frame, int64_t most_columns) {
    if (tiles_ != nullptr || product_.tokens.size() == 1) return;
    stride_ = spread_row_bytes(prepared_bytes(product_.kernel.input, most_columns));
    copy_ = frame.take(round_up(std::ssize(product_.tokens), kMatrixTokens) * stride_);
  }

  void enter(Range band) {
    if (copy_ == nullptr) return;
    copied_from_ = prepared_bytes(product_.kernel.input, band.begin);
    const int64_t bytes = prepared_bytes(product_.kernel.input, band.size());
    std::byte* row = copy_;
    for (const std::byte* token : product_.tokens) {
      std::memcpy(row, token + copied_from_, bytes);
      row += stride_;
    }
  }

  /// The tokens of the tile that starts at `first`.
  [[nodiscard]] Range from(int64_t first) const {
    const int64_t left = std::ssize(product_.tokens) - first;
    return {first, first + (tiles_ != nullptr ? next_tile_tokens(*tiles_, left)
                                              : std::min<int64_t>(left, kMatrixTokens))};
  }

  /// Sets the tile's `tokens`.
  void run(Tile& tile, Range tokens) const {
    tile.tokens = &product_.tokens[tokens.begin];
    if (tiles_ != nullptr) return tiles_->by_tokens[tokens.size() - 1](tile);
    Tile moved = tile;
    const std::byte* const row = copy_ != nullptr ? copy_ + tokens.begin * stride_ : *tile.tokens;
    moved.tokens = &row;
    moved.token_offset -= copied_from_;
    product_.kernel.matrix.run(moved, static_cast<int>(tokens.size()), stride_);
  }

 private:
  const Product& product_;
  const TileSet* tiles_;
  MatrixUnitLease lease_;
  std::byte* copy_ = nullptr;
  int64_t stride_ = 0;  // so that one token stands for all rows
  int64_t copied_from_ = 0;
};

}  // namespace moemesh::cpu
