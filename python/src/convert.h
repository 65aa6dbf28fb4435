#pragma once

#include "bindings.h"
#include "gil.h"
#include "moemesh/pending.h"
#include "moemesh/tensor.h"

// Between Python's arrays and Tensor, without copies. Bindings read arguments with arguments.h.
namespace moemesh::python {

enum class ArrayKind : uint8_t { NumPy, Torch, Tensor };

bool is_torch_tensor(nb::handle array);

/// A list has the kind of its first item, and what is neither torch's nor ours counts as NumPy.
ArrayKind kind_of(nb::handle array);

inline bool is_array_list(nb::handle value) {
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
}

/// Views a Tensor, or anything with the buffer protocol or DLPack; else gives no tensor.
Tensor view_array(nb::handle array);

/// Whether the memory belongs to a read-only array or a mapped file.
bool is_read_only(const Tensor& tensor);

/// The dtype of the array that `tensor` came from, if those are small floats that it views as
/// bytes.
std::string_view small_float_name(const Tensor& tensor);

/// Whether the array that `tensor` came from gave DLPack a copy of its values.
bool is_exporters_copy(const Tensor& tensor);

/// A moemesh.Tensor, or a DistTensor if `tensor` is distributed; None if it is undefined.
nb::object wrap(const Tensor& tensor);

/// `tensor` as an array of `kind`, brought to the host if need be. A DistTensor stays one.
nb::object from_tensor(const Tensor& tensor, ArrayKind kind);
inline nb::object from_tensor(const Tensor& tensor, nb::handle like) {
  return from_tensor(tensor, kind_of(like));
}

/// Tensor.__dlpack__, by the rules of the array API.
nb::object export_dlpack(const Tensor& tensor, nb::handle stream, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy);

/// Tensor.__array__, by NumPy's rules.
nb::object export_numpy(const Tensor& tensor, nb::handle dtype, nb::handle copy);

/// A moemesh.Pending whose result will be `out`, or if that is None of the kind of `like`.
nb::object from_pending(const Pending& pending, nb::handle like, nb::handle out = nb::none());

}  // namespace moemesh::python
