// Python's arrays as Tensors.
#include <bit>
#include <string>

#include "convert.h"
#include "dist.h"
#include "dlpack_types.h"
#include "moemesh/checkpoint.h"
#include "moemesh/error.h"
#include "placeholder.h"

namespace moemesh::python {
namespace {

using DlpackCode = nb::dlpack::dtype_code;

/// Lets go of what keeps an array's memory alive. Any thread may drop the last Tensor.
struct ReleaseArray {
  void (*release)(void*);
  bool read_only;
  bool is_copy = false;  // of the array that was asked for
  DlpackCode code = DlpackCode::UInt;

  void operator()(void* held) const {
    if (Py_IsInitialized() != 0) with_gil([&] { release(held); });
  }
};

/// torch if the program has imported it; moemesh never does.
nb::handle loaded_torch() { return PyDict_GetItemString(PyImport_GetModuleDict(), "torch"); }

[[noreturn]] void fail_dtype(nb::handle array) {
  const nb::object dtype = nb::getattr(array, "dtype", nb::getattr(array, "format", nb::none()));
  throw InvalidArgument(
      std::string("expected float32, float16, bfloat16, float64, int32, int64, int8 or uint8 in "
                  "native byte order; got ") +
      (dtype.is_none() ? "another dtype" : nb::str(dtype).c_str()));
}

const DlpackType& dlpack_type(DlpackCode code, int64_t bits, nb::handle array) {
  for (const DlpackType& type : kDlpackTypes) {
    if (type.code == code && type.bits == bits) return type;
  }
  fail_dtype(array);
}

/// From a format of the struct module, such as "f" or "<i".
DlpackCode code_of_format(std::string_view format, nb::handle array) {
  static_assert(std::endian::native == std::endian::little);
  if (format.find_first_of("@=<^") == 0) format.remove_prefix(1);
  if (format.size() == 1) {
    if (format.find_first_of("efd") == 0) return DlpackCode::Float;
    if (format.find_first_of("bhilqn") == 0) return DlpackCode::Int;
    if (format.find_first_of("Bc") == 0) return DlpackCode::UInt;
  }
  fail_dtype(array);
}

/// The buffer protocol has no format for the NumPy dtypes of ml_dtypes.
DlpackCode code_of_extension_dtype(nb::handle array) {
  const std::string name = nb::str(nb::getattr(array, "dtype", nb::none())).c_str();
  if (name == "bfloat16") return DlpackCode::Bfloat;
  if (name == "float8_e4m3fn") return DlpackCode::Float8_E4M3FN;
  if (name == "float8_e8m0fnu") return DlpackCode::Float8_E8M0FNU;
  fail_dtype(array);
}

/// Unlike DLPack this counts strides in bytes, so it takes every NumPy view.
Tensor view_buffer(nb::handle array) {
  auto request = std::make_unique<Py_buffer>();
  const bool has_format = PyObject_GetBuffer(array.ptr(), request.get(), PyBUF_RECORDS_RO) == 0;
  if (!has_format) {
    PyErr_Clear();
    if (PyObject_GetBuffer(array.ptr(), request.get(), PyBUF_STRIDED_RO) != 0) {
      PyErr_Clear();
      return {};
    }
  }
  const auto release = [](void* held) {
    const std::unique_ptr<Py_buffer> buffer(static_cast<Py_buffer*>(held));
    PyBuffer_Release(buffer.get());
  };
  const Py_buffer& buffer = *request;
  std::shared_ptr<void> owner(request.release(), ReleaseArray{release, buffer.readonly != 0});
  const DlpackCode code = has_format ? code_of_format(buffer.format ? buffer.format : "B", array)
                                     : code_of_extension_dtype(array);
  std::get_deleter<ReleaseArray>(owner)->code = code;
  const int strided_dims = buffer.strides == nullptr ? 0 : buffer.ndim;
  return Tensor::view(buffer.buf, Dims(buffer.shape, buffer.shape + buffer.ndim),
                      dlpack_type(code, buffer.itemsize * 8, array).dtype,
                      Dims(buffer.strides, buffer.strides + strided_dims), std::move(owner));
}

nb::object export_capsule(nb::handle array, bool is_torch) {
  // Unlike __dlpack__, this takes a Parameter, and costs a fraction as much.
  if (is_torch) return loaded_torch().attr("to_dlpack")(array.attr("resolve_neg")());
  try {
    return array.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 0));
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return array.attr("__dlpack__")();  // An exporter older than DLPack 1.0.
  }
}

Tensor view_dlpack(nb::handle array, bool is_torch) {
  nb::object capsule;
  try {
    capsule = parking_at_exit([&] { return export_capsule(array, is_torch); });
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    throw InvalidArgument(std::string("cannot be read through DLPack: ") +
                          nb::str(error.value()).c_str());
  }
  const auto content = [&](const char* name) {
    return PyCapsule_IsValid(capsule.ptr(), name) ? PyCapsule_GetPointer(capsule.ptr(), name)
                                                  : nullptr;
  };
  const auto* source = static_cast<const nb::dlpack::dltensor*>(content("dltensor"));
  const auto* versioned = static_cast<const VersionedDlpack*>(content(kVersionedCapsule));
  if (versioned != nullptr && versioned->major == 1) source = &versioned->tensor;
  if (source == nullptr) throw InvalidArgument("its __dlpack__ gave no DLPack 1 capsule");

  const int place = source->device.device_type;
  if (place != nb::device::cpu::value && place != nb::device::cuda_host::value &&
      place != nb::device::rocm_host::value) {
    throw InvalidArgument("expected an array in host memory; got DLPack device type " +
                          std::to_string(place));
  }
  const DlpackType& type = dlpack_type(static_cast<DlpackCode>(source->dtype.code),
                                       source->dtype.bits * source->dtype.lanes, array);
  Dims strides(source->strides, source->strides + (source->strides ? source->ndim : 0));
  for (int64_t& stride : strides) stride *= type.bits / 8;
  // The capsule stays unconsumed, so it calls the exporter's deleter when it goes.
  const uint64_t flags = versioned != nullptr ? versioned->flags : 0;
  const auto release = [](void* held) { Py_DECREF(static_cast<PyObject*>(held)); };
  std::shared_ptr<void> owner(capsule.release().ptr(),
                              ReleaseArray{release, (flags & kDlpackReadOnly) != 0,
                                           (flags & kDlpackIsCopied) != 0, type.code});
  const auto* data = static_cast<const std::byte*>(source->data);
  Tensor tensor = Tensor::view(data ? data + source->byte_offset : nullptr,
                               Dims(source->shape, source->shape + source->ndim), type.dtype,
                               strides, std::move(owner));
  if (data == nullptr && tensor.numel() > 0) throw InvalidArgument("the array holds no data");
  return tensor;
}

}  // namespace

bool is_torch_tensor(nb::handle array) {
  static nb::handle tensor_type;  // Kept to the end, once torch is there.
  if (!tensor_type.is_valid()) {
    const nb::handle torch = loaded_torch();
    nb::object type = torch.is_valid() ? nb::getattr(torch, "Tensor", nb::none()) : nb::none();
    if (!type.is_type()) return false;
    tensor_type = type.release();
  }
  return nb::isinstance(array, tensor_type);
}

ArrayKind kind_of(nb::handle array) {
  nb::object first = nb::borrow(array);
  if (is_array_list(array) && nb::len(array) > 0) first = array[0];
  if (!nb::isinstance<Tensor>(first))
    return is_torch_tensor(first) ? ArrayKind::Torch : ArrayKind::NumPy;
  if (nb::isinstance<DistArray>(first)) return nb::cast<const DistArray&>(first).kind;
  if (nb::isinstance<Placeholder>(first)) return nb::cast<const Placeholder&>(first).kind;
  return ArrayKind::Tensor;
}

Tensor view_array(nb::handle array) {
  if (nb::isinstance<Tensor>(array)) return nb::cast<const Tensor&>(array);
  if (PyObject_CheckBuffer(array.ptr())) {
    if (Tensor tensor = view_buffer(array); tensor.defined()) return tensor;
  }
  const bool is_torch = is_torch_tensor(array);
  if (is_torch) note_torch_constant(array);
  return is_torch || nb::hasattr(array, "__dlpack__") ? view_dlpack(array, is_torch) : Tensor();
}

bool is_read_only(const Tensor& tensor) {
  const auto* array = std::get_deleter<ReleaseArray>(tensor.owner());
  return array != nullptr ? array->read_only : is_mapped(tensor);
}

std::string_view small_float_name(const Tensor& tensor) {
  const auto* array = std::get_deleter<ReleaseArray>(tensor.owner());
  if (array == nullptr || tensor.dtype() != DType::UInt8) return {};
  if (array->code == DlpackCode::Float8_E4M3FN) return "float8_e4m3fn";
  if (array->code == DlpackCode::Float8_E8M0FNU) return "float8_e8m0fnu";
  return array->code == DlpackCode::Float4_E2M1FN ? "float4_e2m1fn" : "";
}

bool is_exporters_copy(const Tensor& tensor) {
  const auto* array = std::get_deleter<ReleaseArray>(tensor.owner());
  return array != nullptr && array->is_copy;
}

}  // namespace moemesh::python
