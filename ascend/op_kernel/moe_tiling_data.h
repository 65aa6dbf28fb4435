// What the host tells each kernel. op_host includes this file too, so it is C++11.
#pragma once

#include <cstdint>

#include "kernel_tiling/kernel_tiling.h"

namespace moe_ascend {

// Result tiles that a Cube core may be ahead of its two vector cores.
constexpr int32_t kRingSlots = 4;

// Sorted records that routing keeps from every run, and so the largest top_k.
constexpr int32_t kMaxTopK = 16;

// Bounds on the width of an FFN block. 256 columns of 128 rows fill L0C; under 64, a row of the
// down matrix is too short a transfer.
constexpr int32_t kMaxBlockColumns = 256;
constexpr int32_t kMinBlockColumns = 64;

// Sizes of the buffers that group tokens by expert.
constexpr int32_t kGroupSlots = 256;
constexpr int32_t kGroupCopyElements = 8192;
constexpr int32_t kGroupCountElements = 4096;

}  // namespace moe_ascend

struct MoeRoutingTilingData {
  TCubeTiling cube;
  int32_t tokens;
  int32_t hidden;
  int32_t experts;
  int32_t top_k;
  int32_t tile_rows;  // tokens in one matmul
  int32_t step_rows;  // tokens in UB at a time
  int32_t pitch;      // experts, rounded up to whole vector repeats
  int32_t sigmoid;
  int32_t renormalize;
  int32_t transpose_gate;
  float scale;
  float epsilon;
};

struct MoeExpertFfnTilingData {
  TCubeTiling gate_up;
  TCubeTiling down;
  // Byte offsets into the workspace, which starts with the rings. A "row" is a place in the order
  // sorted by expert; a "slot" is a place in expert_ids.
  uint64_t counts_at;       // int32 [group_cores, count_pitch]: slots by core and expert
  uint64_t offsets_at;      // int32 [count_pitch]: each expert's first row
  uint64_t row_slots_at;    // int32 [rows]
  uint64_t sorted_x_at;     // T [rows, hidden]
  uint64_t activations_at;  // T [rows, width]
  uint64_t tile_scales_at;  // float [rows, scale_pitch], float16 only
  uint64_t row_scales_at;   // float [rows], float16 only
  int32_t slots;
  int32_t top_k;
  int32_t hidden;
  int32_t width;
  int32_t experts;
  int32_t weight_input;
  int32_t group_cores;
  int32_t slots_per_core;
  int32_t count_pitch;
  int32_t scale_pitch;
  int32_t tile_rows;
  int32_t step_rows;
  int32_t task_per_expert;  // the baseline schedule, kept to measure against
  int32_t reserved;         // fills the last 8-byte word, which the device copies whole
};

struct MoeCombineTilingData {
  int32_t tokens;
  int32_t top_k;
  int32_t hidden;
  int32_t tile_columns;
};
