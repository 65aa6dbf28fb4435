// Tensors as Python's arrays.
#include <algorithm>
#include <string>

#include "convert.h"
#include "dist.h"
#include "dlpack_types.h"
#include "moemesh/error.h"

namespace moemesh::python {
namespace {

const DlpackType& exported_type(const Tensor& tensor) {
  const auto* type = std::ranges::find(kDlpackTypes, tensor.dtype(), &DlpackType::dtype);
  if (type == kDlpackTypes.end() || tensor.layout() != Layout::Strided) {
    throw InvalidArgument("a packed or quantised Tensor is not an array; use dequantize()");
  }
  return *type;
}

/// The tensor on the host, with strides that DLPack can express and torch can take.
Tensor exportable(const Tensor& tensor, int64_t item_bytes) {
  const auto fits = [&](int64_t stride) { return stride >= 0 && stride % item_bytes == 0; };
  if (tensor.device() == Device{} && !tensor.is_list() && !tensor.is_distributed() &&
      std::ranges::all_of(tensor.strides(), fits)) {
    return tensor;
  }
  return without_gil([&] { return tensor.to(Device{}).contiguous(); });
}

template <class Framework>
nb::object export_as(const Tensor& source, const DlpackType& type) {
  const int64_t item_bytes = type.bits / 8;
  auto held = std::make_unique<Tensor>(exportable(source, item_bytes));
  const nb::capsule owner(held.get(),
                          [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  const Tensor& tensor = *held.release();
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  Shape strides = tensor.strides();
  for (int64_t& stride : strides) stride /= item_bytes;
  const auto make = [&]<class... ReadOnly>(ReadOnly...) -> nb::object {
    return nb::ndarray<Framework, ReadOnly...>(
               tensor.bytes(), shape.size(), shape.data(), owner, strides.data(),
               {static_cast<uint8_t>(type.code), type.bits, 1}, nb::device::cpu::value)
        .cast();
  };
  // torch has no read-only tensors.
  const bool read_only = !std::is_same_v<Framework, nb::pytorch> && is_read_only(tensor);
  return read_only ? make(nb::ro{}) : make();
}

nb::object to_numpy(const Tensor& tensor) {
  const DlpackType& type = exported_type(tensor);
  if (type.dtype != DType::BFloat16) return export_as<nb::numpy>(tensor, type);
  const nb::object ml_dtypes = nb::steal(PyImport_ImportModule("ml_dtypes"));
  if (!ml_dtypes.is_valid()) {
    if (!PyErr_ExceptionMatches(PyExc_ImportError)) throw nb::python_error();
    PyErr_Clear();
    return to_numpy(tensor.to(Device{}).to(DType::Float32));
  }
  const DlpackType bits{type.dtype, nb::dlpack::dtype_code::UInt, type.bits};
  return export_as<nb::numpy>(tensor, bits).attr("view")(ml_dtypes.attr("bfloat16"));
}

}  // namespace

nb::object wrap(const Tensor& tensor) {
  if (!tensor.defined()) return nb::none();
  if (tensor.is_distributed()) return from_tensor(tensor, ArrayKind::Tensor);
  return nb::cast(tensor, nb::rv_policy::copy);
}

nb::object from_tensor(const Tensor& tensor, ArrayKind kind) {
  if (tensor.is_distributed()) return nb::cast(DistArray(tensor, kind));
  if (kind == ArrayKind::Tensor || !tensor.defined()) return wrap(tensor);
  if (kind == ArrayKind::Torch) return export_as<nb::pytorch>(tensor, exported_type(tensor));
  return to_numpy(tensor);
}

nb::object dlpack_exporter(const Tensor& tensor) {
  return export_as<nb::array_api>(tensor, exported_type(tensor));
}

}  // namespace moemesh::python
