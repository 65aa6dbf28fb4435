#pragma once

#include <cstdint>

// The codebooks of GGUF's IQ formats. An entry picks one of the format's levels for each of 4 or 8
// values. Value i has the nibble at bit 0, 8, 4 or 12 for i % 4, and of 8 values the first four
// have the low two bits of theirs.
namespace moemesh::cpu {

template <int Entries>
struct alignas(64) Codebook {
  static constexpr int kEntries = Entries;
  uint16_t halves[Entries];
  uint32_t words[Entries];  ///< the same, with the nibble of value i at the bottom of byte i % 4
};

extern const Codebook<512> kIq3SCodebook;
extern const Codebook<256> kIq3XxsCodebook;
extern const Codebook<1024> kIq2SCodebook;
extern const Codebook<512> kIq2XsCodebook;
extern const Codebook<256> kIq2XxsCodebook;
extern const Codebook<2048> kIq1Codebook;

}  // namespace moemesh::cpu
