// Stands in for torch_npu, where the format belongs to a tensor's storage and so to all its views.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <map>

enum { ACL_FORMAT_ND = 2, ACL_FORMAT_FRACTAL_NZ = 29 };

namespace npu_stand_in {

// The storages in FRACTAL_NZ, which are never freed, and their sizes.
inline std::map<const c10::StorageImpl*, std::pair<at::Storage, std::vector<int64_t>>> fractals;

TORCH_LIBRARY(npu_stand_in, library) {
  library.def("mark_as_fractals", [](const at::Tensor& stored) {
    fractals[stored.storage().unsafeGetStorageImpl()] = {stored.storage(), stored.sizes().vec()};
  });
}

}  // namespace npu_stand_in

namespace at_npu::native {

inline int64_t get_npu_format(const at::Tensor& tensor) {
  const bool is_marked = npu_stand_in::fractals.count(tensor.storage().unsafeGetStorageImpl()) != 0;
  return is_marked ? ACL_FORMAT_FRACTAL_NZ : ACL_FORMAT_ND;
}

inline std::vector<int64_t> get_npu_storage_sizes(const at::Tensor& tensor) {
  return npu_stand_in::fractals.at(tensor.storage().unsafeGetStorageImpl()).second;
}

}  // namespace at_npu::native
