#pragma once

#include "arguments.h"

namespace moemesh::python {

/// NumPy's basic indexing of a Tensor or a DistTensor: integers, slices, None and one ellipsis.
template <class Array>
Array index_array(Array tensor, nb::handle key) {
  const nb::tuple keys = nb::isinstance<nb::tuple>(key) ? nb::tuple(key) : nb::make_tuple(key);
  int unnamed_dims = tensor.ndim();
  int ellipses = 0;
  for (const nb::handle item : keys) {
    if (item.is(nb::ellipsis())) {
      ++ellipses;
    } else if (!item.is_none()) {
      --unnamed_dims;
    }
  }
  if (unnamed_dims < 0) throw nb::index_error("too many indices for this Tensor");
  if (ellipses > 1) throw nb::index_error("an index can have only one ellipsis");
  int dim = 0;
  for (const nb::handle item : keys) {
    if (item.is(nb::ellipsis())) {
      dim += unnamed_dims;
    } else if (item.is_none()) {
      tensor = tensor.unsqueeze(dim++);
    } else if (nb::isinstance<nb::slice>(item)) {
      const auto [begin, end, step, count] =
          nb::borrow<nb::slice>(item).compute(static_cast<size_t>(tensor.size(dim)));
      if (step < 0) throw InvalidArgument("Tensor: a slice's step must be positive");
      tensor = count == 0 ? tensor.slice(dim, 0, 0) : tensor.slice(dim, begin, end, step);
      ++dim;
    } else {
      const int64_t size = tensor.size(dim);
      const int64_t index = Arguments("Tensor").integer("index", item);
      if (index < -size || index >= size) throw nb::index_error("Tensor index is out of range");
      tensor = tensor.select(dim, index < 0 ? index + size : index);
    }
  }
  return tensor;
}

}  // namespace moemesh::python
