#include "arguments.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "convert.h"

namespace moemesh::python {
namespace {

constexpr const char* kArrayKinds =
    "an array with DLPack or the buffer protocol, or a list of them";

Tensor scalar_tensor(float value) {
  Tensor scalar = Tensor::empty({}, DType::Float32);
  *scalar.data<float>() = value;
  return scalar;
}

}  // namespace

std::string Arguments::subject(const char* name) const {
  return std::string(function_) + ": " + name;
}

void Arguments::fail_type(const char* name, const char* expected, nb::handle value) const {
  PyErr_Clear();
  const std::string type = value.is_none() ? "None" : nb::inst_name(value).c_str();
  throw WrongType(subject(name) + " must be " + expected + "; got " + type);
}

template <class Convert>
auto Arguments::naming(const char* name, Convert convert) const {
  try {
    return convert();
  } catch (const WrongType&) {
    throw;
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(subject(name) + ": " + error.what());
  }
}

Tensor Arguments::tensor(const char* name, nb::handle value) const {
  if (PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr())) {
    return scalar_tensor(real(name, value));
  }
  const auto view = [&](nb::handle array) {
    Tensor viewed = view_array(array);
    if (!viewed.defined()) fail_type(name, kArrayKinds, array);
    return viewed;
  };
  return naming(name, [&] {
    if (!is_array_list(value)) return view(value);
    std::vector<Tensor> parts;
    parts.reserve(nb::len(value));
    for (const nb::handle item : value) parts.push_back(view(item));
    return Tensor::from_list(std::move(parts));
  });
}

Tensor Arguments::optional_tensor(const char* name, nb::handle value) const {
  return value.is_none() ? Tensor() : tensor(name, value);
}

Tensor Arguments::writable_tensor(const char* name, nb::handle value) const {
  const auto refuse = [&](const char* why) { throw InvalidArgument(subject(name) + " " + why); };
  Tensor viewed = naming(name, [&] { return view_array(value); });
  if (!viewed.defined()) fail_type(name, "one array with DLPack or the buffer protocol", value);
  if (is_read_only(viewed)) refuse("must be writable; got a read-only array");
  if (is_exporters_copy(viewed)) refuse("must share its memory; its __dlpack__ gave a copy");
  if (kind_of(value) == ArrayKind::Torch && !nb::isinstance<Tensor>(value)) {
    if (nb::cast<bool>(value.attr("requires_grad"))) refuse("must not require a gradient");
    if (nb::cast<bool>(value.attr("is_neg")())) refuse("must not be a lazily negated view");
    // Autograd then notices if it had saved the old values.
    if (!nb::cast<bool>(value.attr("is_inference")())) {
      nb::module_::import_("torch.autograd.graph").attr("increment_version")(value);
    }
  }
  return viewed;
}

std::optional<bool> Arguments::optional_boolean(const char* name, nb::handle value) const {
  return value.is_none() ? std::nullopt : std::optional(boolean(name, value));
}

bool Arguments::boolean(const char* name, nb::handle value) const {
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  // NumPy's booleans and integers pass; a string such as "false" must not count as true.
  const int truth = PyNumber_Check(value.ptr()) ? PyObject_IsTrue(value.ptr()) : -1;
  if (truth < 0) fail_type(name, "a bool", value);
  return truth != 0;
}

int64_t Arguments::integer(const char* name, nb::handle value) const {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (number == -1 && PyErr_Occurred()) fail_type(name, "an integer", value);
  if (overflow != 0) {
    throw InvalidArgument(subject(name) + " must fit 64 bits; got " + nb::repr(value).c_str());
  }
  return number;
}

int Arguments::thread_count(const char* name, nb::handle value) const {
  const int64_t count = integer(name, value);
  if (std::in_range<int>(count)) return static_cast<int>(count);
  throw InvalidArgument(subject(name) + " is out of range; got " + std::to_string(count));
}

std::vector<int64_t> Arguments::integers(const char* name, nb::handle value) const {
  if (value.is_none()) return {};
  const nb::object items = nb::steal(PySequence_Tuple(value.ptr()));
  if (!items.is_valid()) {
    PyErr_Clear();
    return {integer(name, value)};
  }
  std::vector<int64_t> numbers;
  for (const nb::handle item : items) numbers.push_back(integer(name, item));
  return numbers;
}

float Arguments::real(const char* name, nb::handle value) const {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred()) fail_type(name, "a number", value);
  return static_cast<float>(number);
}

std::optional<float> Arguments::optional_real(const char* name, nb::handle value) const {
  return value.is_none() ? std::nullopt : std::optional(real(name, value));
}

std::string Arguments::text(const char* name, nb::handle value) const {
  Py_ssize_t length = 0;
  const char* characters = PyUnicode_AsUTF8AndSize(value.ptr(), &length);
  if (characters == nullptr) fail_type(name, "a string", value);
  return {characters, static_cast<size_t>(length)};
}

DType Arguments::dtype(const char* name, nb::handle value) const {
  return naming(name, [&] { return parse_dtype(text(name, value)); });
}

Device Arguments::device(const char* name, nb::handle value) const {
  return naming(name, [&] { return parse_device(text(name, value)); });
}

size_t Arguments::index_among(std::span<const std::string_view> choices, const char* name,
                              nb::handle value) const {
  const auto found = std::find(choices.begin(), choices.end(), text(name, value));
  if (found != choices.end()) return static_cast<size_t>(found - choices.begin());
  throw InvalidArgument(fmt::format("{} must be one of {}; got {}", subject(name),
                                    fmt::join(choices, ", "), nb::repr(value).c_str()));
}

}  // namespace moemesh::python
