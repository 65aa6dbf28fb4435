// The emulator's stand-in for the vendor's header of this name: the fields that the tiling sets.
#pragma once

#include <cstdint>

struct TCubeTiling {
  int32_t usedCoreNum, M, N, Ka, Kb;
  int32_t singleCoreM, singleCoreN, singleCoreK;
  int32_t baseM, baseN, baseK;
  int32_t depthA1, depthB1, stepM, stepN, stepKa, stepKb;
  int32_t dbL0A, dbL0B, dbL0C;
};
