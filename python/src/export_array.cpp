// Tensors as Python's arrays.
#include <algorithm>
#include <string>

#include "arguments.h"
#include "convert.h"
#include "dist.h"
#include "dlpack_types.h"
#include "moemesh/checkpoint.h"
#include "moemesh/error.h"
#include "placeholder.h"

namespace moemesh::python {
namespace {

const DlpackType& exported_type(const Tensor& tensor) {
  const auto* type = std::ranges::find(kDlpackTypes, tensor.dtype(), &DlpackType::dtype);
  if (type == kDlpackTypes.end() || tensor.layout() != Layout::Strided) {
    throw NotAnArray("a packed or quantised Tensor is not an array; use dequantize()");
  }
  return *type;
}

/// Whether it is on the host, with strides that DLPack can express and torch can take. An array
/// could not tell that its file had changed.
bool can_share(const Tensor& tensor) {
  const int64_t item_bytes = tensor.storage().cell_bytes();
  const auto fits = [&](int64_t stride) { return stride >= 0 && stride % item_bytes == 0; };
  return tensor.device() == Device{} && !tensor.is_list() && !tensor.is_distributed() &&
         std::ranges::all_of(tensor.byte_strides(), fits) && !is_exposed(tensor);
}

Tensor copy_on_host(const Tensor& tensor) {
  return without_gil([&] { return tensor.to(Device{}).clone(); });
}

Tensor exportable(const Tensor& tensor) {
  if (can_share(tensor)) return tensor;
  if (is_exposed(tensor)) return copy_on_host(tensor);
  return without_gil([&] { return tensor.to(Device{}).contiguous(); });
}

template <class Framework>
nb::object export_as(const Tensor& source, const DlpackType& type) {
  const int64_t item_bytes = type.bits / 8;
  auto held = std::make_unique<Tensor>(exportable(source));
  const nb::capsule owner(held.get(),
                          [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  const Tensor& tensor = *held.release();
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  Dims strides = tensor.byte_strides();
  for (int64_t& stride : strides) stride /= item_bytes;
  const auto make = [&]<class... ReadOnly>(ReadOnly...) -> nb::object {
    return nb::ndarray<Framework, ReadOnly...>(
               tensor.bytes(), shape.size(), shape.data(), owner, strides.begin(),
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
  const nb::object ml_dtypes = nb::module_::import_("ml_dtypes");
  const DlpackType bits{type.dtype, nb::dlpack::dtype_code::UInt, type.bits};
  return export_as<nb::numpy>(tensor, bits).attr("view")(ml_dtypes.attr("bfloat16"));
}

}  // namespace

nb::object wrap(const Tensor& tensor) {
  if (!tensor.defined()) return nb::none();
  if (tensor.is_distributed() || tensor.is_placeholder())
    return from_tensor(tensor, ArrayKind::Tensor);
  return nb::cast(tensor, nb::rv_policy::copy);
}

nb::object from_tensor(const Tensor& tensor, ArrayKind kind) {
  if (tensor.is_distributed()) return nb::cast(DistArray(tensor, kind));
  if (tensor.is_placeholder()) return nb::cast(Placeholder(tensor, kind));
  if (kind == ArrayKind::Tensor || !tensor.defined()) return wrap(tensor);
  if (kind == ArrayKind::Torch) return export_as<nb::pytorch>(tensor, exported_type(tensor));
  return to_numpy(tensor);
}

nb::object export_dlpack(const Tensor& tensor, nb::handle stream, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy) {
  const auto refuse = [](const char* why) {
    throw nb::buffer_error((std::string("__dlpack__: ") + why).c_str());
  };
  const DlpackType& type = exported_type(tensor);
  if (!stream.is_none()) throw InvalidArgument("__dlpack__: stream must be None on the CPU");
  const std::optional<bool> wanted = Arguments("__dlpack__").optional_boolean("copy", copy);
  const bool copies = wanted.value_or(false) || !can_share(tensor);
  if (copies && wanted == false) refuse("copy is False, but this Tensor cannot be shared as it is");
  const Tensor exported = copies ? copy_on_host(tensor) : tensor;
  nb::object capsule = export_as<nb::array_api>(exported, type)
                           .attr("__dlpack__")(nb::arg("max_version") = max_version,
                                               nb::arg("dl_device") = dl_device);
  if (PyCapsule_IsValid(capsule.ptr(), kVersionedCapsule) != 0) {
    auto* content =
        static_cast<VersionedDlpack*>(PyCapsule_GetPointer(capsule.ptr(), kVersionedCapsule));
    if (copies) content->flags |= kDlpackIsCopied;
  } else if (is_read_only(exported)) {
    refuse(
        "a read-only Tensor needs max_version=(1, 0) or copy=True; older capsules cannot say so");
  }
  return capsule;
}

nb::object export_numpy(const Tensor& tensor, nb::handle dtype, nb::handle copy) {
  const std::optional<bool> wanted = Arguments("__array__").optional_boolean("copy", copy);
  const nb::object values = to_numpy(tensor);
  nb::object result =
      nb::module_::import_("numpy").attr(wanted == true ? "array" : "asarray")(values, dtype);
  const auto is_shared = [&] {
    return can_share(tensor) && view_array(result).bytes() == tensor.bytes();
  };
  if (wanted == false && tensor.numel() > 0 && !is_shared()) {
    throw InvalidArgument("__array__: copy is False, but this Tensor cannot be shared as it is");
  }
  return result;
}

}  // namespace moemesh::python
