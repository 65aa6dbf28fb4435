#pragma once

#include <nanobind/ndarray.h>

#include <array>

#include "moemesh/dtype.h"

namespace moemesh::python {

struct DlpackType {
  DType dtype;
  nanobind::dlpack::dtype_code code;
  uint8_t bits;
};

/// The dtypes that arrays may have. A DType's first row is the one that it is exported as.
inline constexpr auto kDlpackTypes = [] {
  using enum nanobind::dlpack::dtype_code;
  return std::to_array<DlpackType>({
      {DType::Float32, Float, 32},
      {DType::Float16, Float, 16},
      {DType::BFloat16, Bfloat, 16},
      {DType::Float64, Float, 64},
      {DType::Int32, Int, 32},
      {DType::Int64, Int, 64},
      {DType::Int8, Int, 8},
      {DType::UInt8, UInt, 8},
      // 8-bit floats come in as bytes, for from_blocks to give them their meaning.
      {DType::UInt8, Float8_E4M3FN, 8},
      {DType::UInt8, Float8_E8M0FNU, 8},
      {DType::UInt8, Float4_E2M1FN, 8},
  });
}();

inline constexpr const char* kVersionedCapsule = "dltensor_versioned";

/// What such a capsule points to. The dlpack.h of Debian 12 is older, and lacks it.
struct VersionedDlpack {
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(VersionedDlpack*);
  uint64_t flags;
  nanobind::dlpack::dltensor tensor;
};
inline constexpr uint64_t kDlpackReadOnly = 1;
inline constexpr uint64_t kDlpackIsCopied = 2;

}  // namespace moemesh::python
