// DistTensor's arithmetic, indexing and transposes.
#include "arguments.h"
#include "dist.h"
#include "indexing.h"
#include "moemesh/ops.h"

namespace moemesh::python {
namespace {

using BinaryOp = Tensor (*)(const Tensor&, const Tensor&);

Tensor constant_tensor(float value, DType dtype) {
  const Tensor scalar = Tensor::empty({}, DType::Float32);
  *scalar.data<float>() = value;
  return scalar.to(dtype);
}

/// `self` is the left operand, unless `is_right`. A number, NumPy's too, never changes the dtype.
DistArray apply_operator(const char* name, BinaryOp op, nb::handle self, nb::handle other,
                         bool is_right) {
  const auto& own = nb::cast<const DistArray&>(self);
  const bool is_number = nb::isinstance(other, nb::module_::import_("numbers").attr("Real"));
  const Tensor operand = read_on_mesh(name, {self, other}, [&] {
    const Arguments read(name);
    const char* argument = is_right ? "x" : "y";
    return is_number ? constant_tensor(read.real(argument, other), DType::Float32)
                     : read.tensor(argument, other);
  });
  const auto compute = [&] {
    Tensor result = is_right ? op(operand, own) : op(own, operand);
    if (!is_number || result.dtype() == own.dtype()) return result;
    // Adding to -0 only rounds.
    return add(constant_tensor(-0.0F, own.dtype()), result);
  };
  return {without_gil(compute), own.kind};
}

void bind_operator(nb::class_<DistArray, Tensor>& type, const char* left, const char* right,
                   const char* name, BinaryOp op) {
  for (const bool is_right : {false, true}) {
    type.def(is_right ? right : left, [=](nb::handle self, nb::handle other) {
      return apply_operator(name, op, self, other, is_right);
    });
  }
}

DistArray with_dims_reversed(const DistArray& self) {
  DistTensor result = self;
  for (int dim = 0; dim < self.ndim() / 2; ++dim) result = result.swap_dims(dim, -1 - dim);
  return {result, self.kind};
}

}  // namespace

void bind_operators(nb::class_<DistArray, Tensor>& type) {
  bind_operator(type, "__add__", "__radd__", "add", add);
  bind_operator(type, "__sub__", "__rsub__", "subtract", subtract);
  bind_operator(type, "__mul__", "__rmul__", "multiply", multiply);
  bind_operator(type, "__truediv__", "__rtruediv__", "divide", divide);
  bind_operator(type, "__matmul__", "__rmatmul__", "matmul",
                [](const Tensor& x, const Tensor& y) { return matmul(x, y); });
  // A NumPy array on the left then leaves the operator to us.
  type.attr("__array_ufunc__") = nb::none();
  type.def("__neg__",
           [](nb::handle self) {
             return apply_operator("multiply", multiply, self, nb::int_(-1), false);
           })
      .def(
          "__getitem__",
          [](const DistArray& self, nb::handle key) {
            return DistArray(index_array<DistTensor>(self, key), self.kind);
          },
          nb::arg("key").none())
      .def_prop_ro("T", with_dims_reversed, "A view with the dims in reverse order.")
      .def_prop_ro(
          "mT", [](const DistArray& self) { return DistArray(self.swap_dims(-2, -1), self.kind); },
          "A view with the last two dims swapped.");
}

}  // namespace moemesh::python
