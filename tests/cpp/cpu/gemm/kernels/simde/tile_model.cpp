#include "tile_model.h"

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace tile_model {
namespace {

struct Unit {
  uint8_t configuration[64];
  uint8_t data[8][16][64];

  [[nodiscard]] int bytes(int tile) const {
    return configuration[16 + 2 * tile] | configuration[17 + 2 * tile] << 8;
  }
  [[nodiscard]] int rows(int tile) const { return configuration[48 + tile]; }
};
thread_local Unit unit;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", rule);
  std::abort();
}

void require_shape(int tile) {
  require(unit.rows(tile) > 0 && unit.bytes(tile) % 4 == 0, "a tile is configured, in words");
}

void require_product(int sums, int left, int right) {
  require_shape(sums);
  require_shape(left);
  require_shape(right);
  require(sums != left && sums != right && left != right, "three different tiles");
  require(unit.rows(sums) == unit.rows(left) && unit.bytes(sums) == unit.bytes(right) &&
              unit.bytes(left) == 4 * unit.rows(right),
          "the shapes of a product");
}

float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
}

float bfloat16_at(const uint8_t* bytes) {
  return flushed(std::bit_cast<float>(uint32_t{bytes[0]} << 16 | uint32_t{bytes[1]} << 24));
}

}  // namespace

void load_configuration(const void* source) {
  unit = {};
  if (*static_cast<const uint8_t*>(source) == 0) return;
  std::memcpy(unit.configuration, source, sizeof unit.configuration);
  require(unit.configuration[0] == 1, "the palette is 0 or 1");
  for (int byte = 1; byte < 16; ++byte) require(unit.configuration[byte] == 0, "reserved bytes");
  for (int tile = 0; tile < 16; ++tile) {
    require(unit.rows(tile) <= (tile < 8 ? 16 : 0) && unit.bytes(tile) <= 64, "a tile's size");
    require((unit.rows(tile) == 0) == (unit.bytes(tile) == 0), "a tile is whole or absent");
  }
}

void store_configuration(void* out) {
  std::memcpy(out, unit.configuration, sizeof unit.configuration);
}

void zero(int tile) {
  require_shape(tile);
  std::memset(unit.data[tile], 0, sizeof unit.data[tile]);
}

void load(int tile, const void* source, int64_t stride) {
  zero(tile);
  for (int row = 0; row < unit.rows(tile); ++row) {
    std::memcpy(unit.data[tile][row], static_cast<const char*>(source) + row * stride,
                unit.bytes(tile));
  }
}

void store(int tile, void* out, int64_t stride) {
  require_shape(tile);
  for (int row = 0; row < unit.rows(tile); ++row) {
    std::memcpy(static_cast<char*>(out) + row * stride, unit.data[tile][row], unit.bytes(tile));
  }
}

void multiply_bytes(int sums, int left, bool is_left_signed, int right, bool is_right_signed) {
  require_product(sums, left, right);
  const auto value = [](int byte, bool is_signed) { return is_signed ? (byte ^ 128) - 128 : byte; };
  const Unit& tiles = unit;
  for (int row = 0; row < tiles.rows(sums); ++row) {
    uint32_t totals[16];
    std::memcpy(totals, tiles.data[sums][row], sizeof totals);
    for (int k = 0; k < tiles.bytes(left); ++k) {
      const int factor = value(tiles.data[left][row][k], is_left_signed);
      for (int column = 0; column < 16; ++column) {
        totals[column] +=
            factor * value(tiles.data[right][k / 4][4 * column + k % 4], is_right_signed);
      }
    }
    std::memcpy(unit.data[sums][row], totals, tiles.bytes(sums));
  }
}

void multiply_bfloat16(int sums, int left, int right) {
  require_product(sums, left, right);
  for (int row = 0; row < unit.rows(sums); ++row) {
    for (int byte = 0; byte < unit.bytes(sums); byte += 4) {
      float halves[2] = {};
      for (int k = 0; k < unit.bytes(left) / 2; ++k) {
        halves[k % 2] = flushed(std::fma(bfloat16_at(&unit.data[left][row][2 * k]),
                                         bfloat16_at(&unit.data[right][k / 2][byte + k % 2 * 2]),
                                         halves[k % 2]));
      }
      float total = 0;
      std::memcpy(&total, &unit.data[sums][row][byte], sizeof total);
      total = flushed(flushed(total) + flushed(halves[0] + halves[1]));
      std::memcpy(&unit.data[sums][row][byte], &total, sizeof total);
    }
  }
}

}  // namespace tile_model
