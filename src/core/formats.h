#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "moemesh/dtype.h"
#include "moemesh/layout.h"

namespace moemesh {

enum class FormatKind : uint8_t {
  Float,        // what activations and unquantised weights may be
  OtherPlain,   // one value an element, but not for arithmetic
  Blocks,       // each block holds its own scales
  ScalesApart,  // codes, with a second tensor of scales
};

struct Format {
  DType dtype;
  std::string_view name;
  FormatKind kind;
  int block_values;
  int block_bytes;
  int gguf_id;                        // -1 where GGUF has no such type
  std::string_view safetensors_name;  // empty where safetensors has none

  int fast_bytes = 0;     // of a block in the fast layout; 0 where the compact one is as fast
  DType kernels = dtype;  // the format whose panels and kernels it has
  int block_rows = 1;
  int scale_values = 32;  // the fewest that one separate scale may cover
  bool has_zero_points = false;
  bool has_row_factors = false;
  bool has_column_groups = false;

  template <class Value>
  [[nodiscard]] constexpr Format with(Value Format::*member, Value value) const {
    Format changed = *this;
    changed.*member = value;
    return changed;
  }
};

/// The one table of dtypes and weight formats, in the order of DType.
inline constexpr std::array kFormats = {
    Format{DType::Float32, "float32", FormatKind::Float, 1, 4, 0, "F32"},
    Format{DType::Float16, "float16", FormatKind::Float, 1, 2, 1, "F16"},
    Format{DType::BFloat16, "bfloat16", FormatKind::Float, 1, 2, 30, "BF16"},
    Format{DType::Float64, "float64", FormatKind::OtherPlain, 1, 8, 28, "F64"},
    Format{DType::Int32, "int32", FormatKind::OtherPlain, 1, 4, 26, "I32"},
    Format{DType::Int64, "int64", FormatKind::OtherPlain, 1, 8, 27, "I64"},
    Format{DType::Int8, "int8", FormatKind::OtherPlain, 1, 1, 24, "I8"},
    Format{DType::UInt8, "uint8", FormatKind::OtherPlain, 1, 1, -1, "U8"},
    Format{DType::Q8_0, "q8_0", FormatKind::Blocks, 32, 34, 8, ""},
    Format{DType::Q4_0, "q4_0", FormatKind::Blocks, 32, 18, 2, ""},
    Format{DType::Q5_0, "q5_0", FormatKind::Blocks, 32, 22, 6, ""},
    Format{DType::Q5_1, "q5_1", FormatKind::Blocks, 32, 24, 7, ""},
    Format{DType::Q4_K, "q4_k", FormatKind::Blocks, 256, 144, 12, ""},
    Format{DType::Q5_K, "q5_k", FormatKind::Blocks, 256, 176, 13, ""},
    Format{DType::Q6_K, "q6_k", FormatKind::Blocks, 256, 210, 14, ""},
    Format{DType::IQ4_NL, "iq4_nl", FormatKind::Blocks, 32, 18, 20, ""},
    Format{DType::IQ4_XS, "iq4_xs", FormatKind::Blocks, 256, 136, 23, ""},
    Format{DType::MXFP4, "mxfp4", FormatKind::Blocks, 32, 17, 39, ""},
    Format{DType::FP8_E4M3, "fp8_e4m3", FormatKind::ScalesApart, 1, 1, -1, "F8_E4M3"},
    Format{DType::MXFP4_HF, "mxfp4_hf", FormatKind::ScalesApart, 32, 16, -1, ""},
    Format{DType::INT4_CT, "int4_ct", FormatKind::ScalesApart, 32, 16, -1, ""},
    Format{DType::Q4_1, "q4_1", FormatKind::Blocks, 32, 20, 3, ""},
    Format{DType::Q3_K, "q3_k", FormatKind::Blocks, 256, 110, 11, ""},
    Format{DType::Q2_K, "q2_k", FormatKind::Blocks, 256, 84, 10, ""},
    Format{DType::IQ3_S, "iq3_s", FormatKind::Blocks, 256, 110, 21, "", 134},
    Format{DType::IQ3_XXS, "iq3_xxs", FormatKind::Blocks, 256, 98, 18, "", 134},
    Format{DType::IQ2_S, "iq2_s", FormatKind::Blocks, 256, 82, 22, "", 106},
    Format{DType::IQ2_XS, "iq2_xs", FormatKind::Blocks, 256, 74, 17, "", 106},
    Format{DType::IQ2_XXS, "iq2_xxs", FormatKind::Blocks, 256, 66, 16, "", 102},
    Format{DType::IQ1_S, "iq1_s", FormatKind::Blocks, 256, 50, 19, "", 78},
    Format{DType::IQ1_M, "iq1_m", FormatKind::Blocks, 256, 56, 29, "", 78},
    Format{DType::NVFP4, "nvfp4", FormatKind::Blocks, 64, 36, 40, ""},
    Format{DType::F8_E4M3, "f8_e4m3", FormatKind::Blocks, 1, 1, 43, ""}.with(&Format::kernels,
                                                                             DType::FP8_E4M3),
    Format{DType::NVFP4_HF, "nvfp4_hf", FormatKind::ScalesApart, 16, 8, -1, ""}
        .with(&Format::scale_values, 16)
        .with(&Format::has_row_factors, true),
    Format{DType::INT4_ZP, "int4_zp", FormatKind::ScalesApart, 8, 4, -1, ""}.with(
        &Format::has_zero_points, true),
    Format{DType::INT4_AWQ, "int4_awq", FormatKind::ScalesApart, 1, 4, -1, ""}
        .with(&Format::has_zero_points, true)
        .with(&Format::block_rows, 8)
        .with(&Format::kernels, DType::INT4_ZP),
    Format{DType::INT4_REORDERED, "int4_reordered", FormatKind::ScalesApart, 8, 4, -1, ""}
        .with(&Format::scale_values, 1)
        .with(&Format::has_zero_points, true)
        .with(&Format::has_column_groups, true),
    Format{DType::INT8_SCALED, "int8", FormatKind::ScalesApart, 1, 1, -1, ""},
};

constexpr const Format& format_of(DType dtype) { return kFormats.at(static_cast<size_t>(dtype)); }
constexpr bool is_float(DType dtype) { return format_of(dtype).kind == FormatKind::Float; }
constexpr bool is_plain(DType dtype) {
  return is_float(dtype) || format_of(dtype).kind == FormatKind::OtherPlain;
}
constexpr bool is_quantized(DType dtype) { return !is_plain(dtype); }
constexpr bool is_weight_format(DType dtype) { return is_float(dtype) || is_quantized(dtype); }

/// Packed weights lie in panels of this many rows; see docs/architecture.md.
inline constexpr int kPanelRows = 32;

/// The weight format that a caller means by `dtype`.
constexpr DType as_weight_format(DType dtype) {
  return dtype == DType::Int8 ? DType::INT8_SCALED : dtype;
}

/// The columns in one block of a panel: the format's own block, but at least 32.
constexpr int panel_block_values(DType dtype) {
  return format_of(dtype).block_values < 32 ? 32 : format_of(dtype).block_values;
}

/// The bytes that one row has in such a block.
constexpr int panel_block_row_bytes(DType dtype, Layout layout = Layout::Packed) {
  const Format& format = format_of(format_of(dtype).kernels);
  if (layout == Layout::Fast) return format.fast_bytes;
  return format.block_values < 32 ? 32 / format.block_values * format.block_bytes
                                  : format.block_bytes;
}

}  // namespace moemesh
