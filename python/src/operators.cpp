// The arithmetic, indexing and transposes of DistTensors and placeholders.
#include "arguments.h"
#include "dist.h"
#include "indexing.h"
#include "moemesh/ops.h"
#include "placeholder.h"

namespace moemesh::python {
namespace {

struct Operator {
  std::string stem;  // of its method's name
  const char* name;
  Tensor (*apply)(const Tensor& out, const Tensor& x, const Tensor& y);
};

std::vector<Operator> binary_operators() {
  return {{"add", "add", add_out},
          {"sub", "subtract", subtract_out},
          {"mul", "multiply", multiply_out},
          {"truediv", "divide", divide_out},
          {"matmul", "matmul", [](const Tensor& out, const Tensor& x, const Tensor& y) {
             return matmul_out(out, x, y);
           }}};
}

Tensor constant_tensor(float value, DType dtype) {
  const Tensor scalar = Tensor::empty({}, DType::Float32);
  *scalar.data<float>() = value;
  return scalar.to(dtype);
}

/// `self` is the left operand, unless `is_right`. A number, NumPy's too, never changes the dtype.
nb::object apply_operator(const Operator& op, nb::handle self, nb::handle other, bool is_right,
                          const Tensor& out = {}) {
  const auto& own = nb::cast<const Tensor&>(self);
  const bool is_number = nb::isinstance(other, nb::module_::import_("numbers").attr("Real"));
  const Tensor operand = read_on_mesh(op.name, {self, other}, [&] {
    const Arguments read(op.name);
    const char* argument = is_right ? "x" : "y";
    return is_number ? constant_tensor(read.real(argument, other), DType::Float32)
                     : read.tensor(argument, other);
  });
  // NumPy and torch each have their own rules for the result's dtype.
  if (!is_number && !own.is_distributed() && !operand.is_distributed() &&
      operand.dtype() != own.dtype()) {
    throw InvalidArgument(
        std::string(op.name) +
        ": in a compiled block an operator takes arrays of one dtype; call moemesh." + op.name);
  }
  const auto compute = [&] {
    Tensor result = is_right ? op.apply(out, operand, own) : op.apply(out, own, operand);
    if (!is_number || result.dtype() == own.dtype()) return result;
    // Adding to -0 only rounds.
    return add(constant_tensor(-0.0F, own.dtype()), result);
  };
  return from_tensor(without_gil(compute), self);
}

/// `View` is the C++ class that has the views of an `Array`.
template <class View, class Array>
void bind_common_operators(nb::class_<Array, Tensor>& type) {
  for (const Operator& op : binary_operators()) {
    for (const bool is_right : {false, true}) {
      type.def(((is_right ? "__r" : "__") + op.stem + "__").c_str(),
               [=](nb::handle self, nb::handle other) {
                 return apply_operator(op, self, other, is_right);
               });
    }
  }
  // A NumPy array on the left then leaves the operator to us.
  type.attr("__array_ufunc__") = nb::none();
  const auto with_dims_reversed = [](const Array& self) {
    View result = self;
    for (int dim = 0; dim < self.ndim() / 2; ++dim) result = result.swap_dims(dim, -1 - dim);
    return Array(result, self.kind);
  };
  type.def("__neg__",
           [](nb::handle self) {
             return apply_operator({"mul", "multiply", multiply_out}, self, nb::int_(-1), false);
           })
      .def(
          "__getitem__",
          [](const Array& self, nb::handle key) {
            return Array(index_array<View>(self, key), self.kind);
          },
          nb::arg("key").none())
      .def_prop_ro("T", with_dims_reversed, "A view with the dims in reverse order.")
      .def_prop_ro(
          "mT", [](const Array& self) { return Array(self.swap_dims(-2, -1), self.kind); },
          "A view with the last two dims swapped.");
}

}  // namespace

void bind_operators(nb::class_<DistArray, Tensor>& type) {
  bind_common_operators<DistTensor>(type);
}

void bind_operators(nb::class_<Placeholder, Tensor>& type) {
  bind_common_operators<Tensor>(type);
  // Python would else give these another meaning than the arrays have, without a word.
  for (const Operator& op : binary_operators()) {
    type.def(("__i" + op.stem + "__").c_str(), [=](nb::handle self, nb::handle other) {
      apply_operator(op, self, other, false, nb::cast<const Tensor&>(self));
      return nb::borrow(self);
    });
  }
  for (const char* name : {"__eq__", "__ne__"}) {
    type.def(name, [](nb::handle /*self*/, nb::handle /*other*/) {
      throw InvalidArgument("a placeholder of a recorded program has no values to compare");
    });
  }
}

}  // namespace moemesh::python
