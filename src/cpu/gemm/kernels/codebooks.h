#pragma once

#include <cstdint>

// The codebooks of GGUF's IQ formats. An entry picks one of the format's levels for each of 4 or 8
// values. Value i has the nibble at bit 0, 8, 4 or 12 for i % 4, and of 8 values the first four
// have the low two bits of theirs.
namespace moemesh::cpu {

extern const uint16_t kIq3SCodebook[512];
extern const uint16_t kIq3XxsCodebook[256];
extern const uint16_t kIq2SCodebook[1024];
extern const uint16_t kIq2XsCodebook[512];
extern const uint16_t kIq2XxsCodebook[256];
extern const uint16_t kIq1Codebook[2048];

}  // namespace moemesh::cpu
