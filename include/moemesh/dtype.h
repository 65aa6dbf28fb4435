#pragma once

#include <cstdint>
#include <string_view>

#include "moemesh/export.h"

namespace moemesh {

/// Element types and weight formats. New ones go at the end, so that the numbers stay.
enum class DType : uint8_t {
  Float32,
  Float16,
  BFloat16,
  Float64,
  Int32,
  Int64,
  Int8,
  UInt8,
  Q8_0,
  Q4_0,
  Q5_0,
  Q5_1,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ4_NL,
  IQ4_XS,
  MXFP4,
  FP8_E4M3,
  MXFP4_HF,
  INT4_CT,
  Q4_1,
  Q3_K,
  Q2_K,
  IQ3_S,
  IQ3_XXS,
  IQ2_S,
  IQ2_XS,
  IQ2_XXS,
  IQ1_S,
  IQ1_M,
  NVFP4,
  F8_E4M3,
  NVFP4_HF,
  INT4_ZP,
  INT4_AWQ,
  INT4_REORDERED,
  INT8_SCALED,  ///< What from_blocks makes of Int8 and scales. Its name is "int8" too.
};

/// "float32", "q4_k", ...
MOEMESH_API std::string_view dtype_name(DType dtype);

/// Takes dtype_name's names, and "f32", "f16", "fp16" and "bf16", in any letter case.
MOEMESH_API DType parse_dtype(std::string_view name);

}  // namespace moemesh
