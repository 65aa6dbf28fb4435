// An AWQ word has eight rows of one column, where a panel's has eight columns of one row.
#pragma once

#include <array>
#include <cstdint>

namespace moemesh::cpu {

/// Row r of an AWQ word is in this nibble.
inline constexpr std::array kAwqNibbleOfRow = {0, 4, 1, 5, 2, 6, 3, 7};

/// Swaps nibble j of word i with nibble i of word j. `Word` may be a vector of words.
template <class Word>
void transpose_nibbles(Word (&words)[8]) {
  const auto swap_runs = [&](int run, uint32_t mask) {
    for (int index = 0; index < 8; ++index) {
      if ((index & run) != 0) continue;
      const Word changed = ((words[index] >> (4 * run)) ^ words[index + run]) & mask;
      words[index] ^= changed << (4 * run);
      words[index + run] ^= changed;
    }
  };
  swap_runs(4, 0x0000ffff);
  swap_runs(2, 0x00ff00ff);
  swap_runs(1, 0x0f0f0f0f);
}

}  // namespace moemesh::cpu
