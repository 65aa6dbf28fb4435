#pragma once

#include <cstdint>

// AMX's instructions, in plain loops after Intel's manual. What would fault on a processor aborts.
namespace tile_model {

void load_configuration(const void* source);
void store_configuration(void* out);
void zero(int tile);
void load(int tile, const void* source, int64_t stride);
void store(int tile, void* out, int64_t stride);
void multiply_bytes(int sums, int left, bool is_left_signed, int right, bool is_right_signed);
void multiply_bfloat16(int sums, int left, int right);

}  // namespace tile_model
