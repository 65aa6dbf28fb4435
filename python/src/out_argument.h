#pragma once

#include <string>

#include "arguments.h"
#include "convert.h"

namespace moemesh::python {

/// An op's `out`: None, an array, or for several results a tuple with an array or None for each.
class OutArgument {
 public:
  OutArgument(const Arguments& read, nb::handle out, size_t results) {
    const bool is_tuple = nb::isinstance<nb::tuple>(out);
    if (!out.is_none() && (is_tuple ? nb::len(out) : 1) != results) {
      const std::string expected = "a tuple of " + std::to_string(results) + " arrays";
      read.fail_type("out", results == 1 ? "one array" : expected.c_str(), out);
    }
    for (size_t index = 0; index < results; ++index) {
      arrays_.push_back(is_tuple ? PyTuple_GetItem(out.ptr(), static_cast<Py_ssize_t>(index))
                                 : out);
      views_.push_back(arrays_.back().is_none() ? Tensor()
                                                : read.writable_tensor("out", arrays_.back()));
    }
  }

  const Tensor& operator[](size_t index) const { return views_[index]; }

  /// The caller's own array if there is one, else `tensor` as an array of the kind of `like`.
  [[nodiscard]] nb::object result(size_t index, const Tensor& tensor, nb::handle like) const {
    return arrays_[index].is_none() ? from_tensor(tensor, like) : nb::borrow(arrays_[index]);
  }
  [[nodiscard]] nb::object pending(size_t index, const Pending& call, nb::handle like) const {
    return from_pending(call, like, arrays_[index]);
  }

 private:
  SmallVector<nb::handle, 2> arrays_;
  SmallVector<Tensor, 2> views_;
};

}  // namespace moemesh::python
