// moemesh.Tensor and asarray.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "arguments.h"
#include "convert.h"
#include "dist.h"
#include "indexing.h"
#include "moemesh/dist_tensor.h"

namespace moemesh::python {
namespace {

nb::tuple shape_of(const Tensor& tensor) {
  nb::list sizes;
  for (const int64_t size : tensor.shape()) sizes.append(size);
  return nb::tuple(sizes);
}

const char* layout_name(const Tensor& tensor) {
  if (!tensor.storage().is_packed()) return "strided";
  return tensor.layout() == Layout::Fast ? "fast" : "compact";
}

template <Side Which>
nb::object side_of(const Tensor& tensor) {
  return wrap(tensor.side(Which));
}

nb::object scale_block_of(const Tensor& tensor) {
  if (!tensor.storage().scale_dtype) return nb::none();
  return nb::make_tuple(tensor.scale_block().rows, tensor.scale_block().cols);
}

const Tensor& require_values(const Tensor& tensor) {
  if (tensor.is_distributed()) {
    throw NotAnArray("a DistTensor is not an array; use its local() or full()");
  }
  if (tensor.is_placeholder())
    throw NotAnArray("a placeholder of a recorded program has no values");
  return tensor;
}

nb::object numpy_of(const Tensor& tensor) {
  return from_tensor(require_values(tensor), ArrayKind::NumPy);
}

/// The stored bytes, a row of them for each row of values.
nb::object raw_bytes(const Tensor& tensor) {
  if (tensor.storage().is_packed() || tensor.ndim() == 0) {
    throw InvalidArgument("raw: expected a Tensor that has rows and is not packed");
  }
  const Tensor dense = without_gil([&] { return tensor.to(Device{}).contiguous(); });
  Dims shape = dense.storage().cells(dense.shape());
  shape.back() *= dense.storage().cell_bytes();
  return numpy_of(Tensor::view(dense.bytes(), shape, DType::UInt8, {}, dense.owner()));
}

Tensor copy_values(const Tensor& tensor) {
  return without_gil([&] { return tensor.clone(); });
}

std::string represent(nb::handle self) {
  const auto& tensor = nb::cast<const Tensor&>(self);
  return std::string("Tensor(shape=") + nb::repr(shape_of(tensor)).c_str() + ", dtype='" +
         std::string(dtype_name(tensor.dtype())) + "', device='" + device_name(tensor.device()) +
         (tensor.storage().is_packed() ? "', packed=True)" : "')");
}

nb::object move_to_device(nb::handle array, nb::handle device) {
  const Arguments read("asarray");
  const Tensor tensor = read.tensor("array", array);
  const Device place =
      read_on_mesh("asarray", {array}, [&] { return read.device("device", device); });
  return wrap(without_gil([&] {
    return tensor.is_distributed() ? asarray(DistTensor(tensor), place) : asarray(tensor, place);
  }));
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor", nb::is_weak_referenceable(),
                     "An array, or packed or quantised weights, on a device.")
      .def_prop_ro("shape", shape_of)
      .def_prop_ro("ndim", &Tensor::ndim)
      .def_prop_ro("nbytes", &Tensor::nbytes)
      .def_prop_ro("dtype", [](const Tensor& self) { return dtype_name(self.dtype()); })
      .def_prop_ro("device", [](const Tensor& self) { return device_name(self.device()); })
      .def_prop_ro("packed", [](const Tensor& self) { return self.storage().is_packed(); })
      .def_prop_ro("layout", layout_name)
      .def_prop_ro("scales", side_of<Side::Scales>)
      .def_prop_ro("zero_points", side_of<Side::ZeroPoints>)
      .def_prop_ro("global_scale", side_of<Side::RowFactors>)
      .def_prop_ro("groups", side_of<Side::ColumnGroups>)
      .def_prop_ro("block", scale_block_of, "The rows and columns that one of `scales` covers.")
      .def("granule", &Tensor::granule, nb::arg("dim"), "A dim is cut only at multiples of this.")
      .def("numpy", numpy_of, "The values on the host; a view if they are there already.")
      .def("raw", raw_bytes, "The stored bytes as uint8, as from_blocks takes them.")
      .def(
          "astype",
          [](const Tensor& self, nb::handle dtype) {
            const DType wanted = Arguments("astype").dtype("dtype", dtype);
            if (const std::string name(small_float_name(self));
                !name.empty() && wanted != self.dtype()) {
              throw InvalidArgument("astype: this tensor holds the bytes of " + name +
                                    "; use from_blocks and dequantize for their values");
            }
            return without_gil([&] { return self.to(wanted); });
          },
          nb::arg("dtype"), "The values in another plain dtype, such as \"bfloat16\".")
      .def("__getitem__", index_array<Tensor>, nb::arg("key").none())
      .def("__copy__", [](nb::handle self) { return nb::borrow(self); })
      .def("__deepcopy__",
           [](const Tensor& self, nb::handle /*memo*/) { return copy_values(self); })
      .def("__len__", [](const Tensor& self) { return self.size(0); })
      .def("__bool__", [](const Tensor& self) { return nb::bool_(numpy_of(self)); })
      .def("__repr__", represent)
      .def(
          "__array__",
          [](const Tensor& self, nb::handle dtype, nb::handle copy) {
            return export_numpy(require_values(self), dtype, copy);
          },
          nb::arg("dtype") = nb::none(), nb::arg("copy") = nb::none())
      .def(
          "__dlpack__",
          [](const Tensor& self, nb::handle stream, nb::handle max_version, nb::handle dl_device,
             nb::handle copy) {
            return export_dlpack(require_values(self), stream, max_version, dl_device, copy);
          },
          nb::kw_only(), nb::arg("stream") = nb::none(), nb::arg("max_version") = nb::none(),
          nb::arg("dl_device") = nb::none(), nb::arg("copy") = nb::none())
      .def("__dlpack_device__",
           [](const Tensor& /*self*/) { return nb::make_tuple(nb::device::cpu::value, 0); });

  module.def("asarray", move_to_device, nb::arg("array").none(), nb::arg("device").none() = "cpu",
             "A Tensor with the array's values on a device; on the CPU, a view.");
}

}  // namespace moemesh::python
