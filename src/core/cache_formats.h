#pragma once

#include <array>

#include "moemesh/dtype.h"

namespace moemesh {

/// What a cache of keys and values may hold.
inline constexpr std::array kCacheFormats = {
    DType::Float32, DType::Float16, DType::BFloat16, DType::Q8_0,   DType::Q5_0,
    DType::Q5_1,    DType::Q4_0,    DType::Q4_1,     DType::IQ4_NL, DType::F8_E4M3};

}  // namespace moemesh
