// What the host tells each kernel. op_host includes this file too, so it is C++11.
#pragma once

#include <cstdint>

#include "kernel_tiling/kernel_tiling.h"
#include "moe_enums.h"

namespace moe_ascend {

// Result tiles that a Cube core may be ahead of its two vector cores.
constexpr int32_t kRingSlots = 4;
// Panels of expanded weights: the vector cores fill one while their Cube core multiplies the other.
constexpr int32_t kPanelSlots = 2;

// Sorted records that routing keeps from every run, and so the largest top_k.
constexpr int32_t kMaxTopK = 32;

// Bounds on the width of an FFN block. 256 columns of 128 rows fill L0C; under 64, a row of a
// matrix that is stored by column is too short a transfer.
constexpr int32_t kMaxBlockColumns = 256;
constexpr int32_t kMinBlockColumns = 64;
// A row of the FFN's ring holds a block of gate and one of up.
constexpr int32_t kSlotColumns = 2 * kMaxBlockColumns;

// The inputs in a tile of quantised weights, which make 512 bytes of 4-bit codes, and the most
// groups among them.
constexpr int32_t kExpandColumns = 1024;
constexpr int32_t kTileGroups = 32;

// Strides count elements, which for quantised weights are bytes.
struct ProjectionTiling {
  int64_t start;
  int64_t expert_stride;
  int64_t scales_stride;
  int64_t bias_stride;
  uint64_t inputs_at;  // in the workspace: T [rows, inputs], in the order of the matrix's columns
  int32_t pitch;
  int32_t block_columns;  // the most
  int32_t group_size;     // this and the next three are for quantised weights
  int32_t bits;
  bool has_zero_points;
  bool has_order;
  Order order;
  bool has_bias;
  bool has_scale;
};

}  // namespace moe_ascend

// The device copies these in words of 8 bytes.

struct alignas(8) MoeRoutingTilingData {
  TCubeTiling cube;
  int32_t tokens;
  int32_t hidden;
  int32_t experts;
  int32_t top_k;
  int32_t groups;
  int32_t top_groups;
  int32_t tile_rows;  // tokens in one matmul
  int32_t step_rows;  // tokens in UB at a time
  int32_t pitch;      // experts, rounded up to whole vector repeats
  float scale;
  float epsilon;
  moe_ascend::Score score;
  moe_ascend::GroupScore group_score;
  moe_ascend::Element weights_type;
  bool renormalize;
  bool transpose_gate;
  bool has_logit_bias;
  bool has_select_bias;
};

struct alignas(8) MoeExpertFfnTilingData {
  TCubeTiling first_cube;  // gate and up
  TCubeTiling second_cube;
  moe_ascend::ProjectionTiling gate;
  moe_ascend::ProjectionTiling up;
  moe_ascend::ProjectionTiling down;
  // Byte offsets into the workspace, which starts with the rings. A "row" is a place in the order
  // sorted by expert; a "slot" is a place in expert_ids. T is the Cube's type.
  uint64_t counts_at;        // int32 [group_cores, count_pitch]: slots by core and expert
  uint64_t offsets_at;       // int32 [count_pitch]: each expert's first row
  uint64_t row_slots_at;     // int32 [rows]
  uint64_t tokens_at;        // T [tokens, hidden], with scales_tokens
  uint64_t token_scales_at;  // float [tokens], with scales_tokens
  uint64_t sorted_x_at;      // T [rows, hidden]
  uint64_t unscaled_at;      // float [rows, width], for float16 and int8
  uint64_t row_scales_at;    // float [rows], for float16 and int8
  uint64_t activations_at;   // T [rows, width]
  uint64_t panels_at;        // T [Cube cores, kPanelSlots, block columns, inputs]
  int32_t panel_bytes;
  int32_t expand_rows;  // in a tile of quantised weights
  int32_t vector_rows;  // that a vector core multiplies at once, or 0 if the Cube multiplies
  int32_t most_bits;
  int32_t slots;
  int32_t top_k;
  int32_t hidden;
  int32_t width;
  int32_t experts;
  int32_t id_words;  // 2 for int64
  int32_t group_cores;
  int32_t slots_per_core;
  int32_t count_pitch;
  int32_t tile_rows;
  int32_t step_rows;
  float alpha;
  float clamp;  // 0 for none
  float up_offset;
  moe_ascend::Activation activation;
  moe_ascend::BadIds bad_ids;
  moe_ascend::Element matrix_type;
  moe_ascend::Element x_type;
  moe_ascend::Element weights_type;
  moe_ascend::Element out_type;
  bool gated;
  bool scales_tokens;  // into the range of T
  bool weight_input;
  bool task_per_expert;  // the baseline schedule, which only the emulator sets, to measure against
};

struct alignas(8) MoeCombineTilingData {
  int32_t tokens;
  int32_t top_k;
  int32_t hidden;
  int32_t tile_columns;
  int32_t id_words;  // 0 without ids
  moe_ascend::BadIds bad_ids;
  moe_ascend::Element terms_type;
  moe_ascend::Element weights_type;
  moe_ascend::Element y_type;
  bool has_weights;
  bool has_addend;
};

struct alignas(8) MoeMatmulTilingData {
  TCubeTiling cube;
  int32_t rows;
  int32_t columns;
  int32_t depth;
  int32_t tile_rows;
  int32_t tile_columns;
  bool transpose_w;
};
