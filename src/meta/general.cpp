// Shape functions of the elementwise, reducing and reshaping ops.
#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/views.h"
#include "meta/infer.h"
#include "meta/require.h"

namespace moemesh::meta {
namespace {

/// The dims of `x` that `axes` names, counted from the front.
Dims distinct_axes(std::string_view name, const Dims& axes, const Tensor& x) {
  Dims named;
  for (const int64_t axis : axes) {
    const int dim = checked_axis(name, axis, x);
    if (std::ranges::count(named, dim) != 0) {
      fail("{} must name each dim at most once; got {}", name, shape_text(axes));
    }
    named.push_back(dim);
  }
  return named;
}

}  // namespace

Specs unary(const Tensor& x) {
  require_float("x", x);
  return {{x.shape(), x.dtype()}};
}

Specs binary(const Tensor& x, const Tensor& y) {
  require_float("x", x);
  require_float("y", y);
  return {{broadcast_shapes("x and y", x.shape(), y.shape()), x.dtype()}};
}

Specs swiglu(const Tensor& gate, const Tensor& up) {
  require_float("gate", gate);
  require_float("up", up);
  return {{broadcast_shapes("gate and up", gate.shape(), up.shape()), gate.dtype()}};
}

Specs softmax(const Tensor& x, int64_t axis) {
  require_float("x", x);
  checked_axis("axis", axis, x);
  return {{x.shape(), x.dtype()}};
}

Specs rms_norm(const Tensor& x, const Tensor& weight, float epsilon) {
  require_float("x", x);
  if (x.ndim() == 0) fail("x must have at least one dim; got {}", describe(x));
  require_optional("weight", weight, "[H]", {x.size(-1)});
  if (!std::isfinite(epsilon) || epsilon < 0) {
    fail("epsilon must be finite and not negative; got {}", epsilon);
  }
  return {{x.shape(), x.dtype()}};
}

Specs topk(const Tensor& x, int64_t k, int64_t axis) {
  require_float("x", x);
  Dims shape = x.shape();
  int64_t& size = shape[checked_axis("axis", axis, x)];
  if (k < 0 || k > size) fail("k must be from 0 to the axis' size {}; got {}", size, k);
  size = k;
  return {{shape, x.dtype()}, {shape, DType::Int64}};
}

Specs sum(const Tensor& x, const std::vector<int64_t>& axis, bool keepdim) {
  require_float("x", x);
  const Dims named = distinct_axes("axis", axis, x);
  Dims shape;
  for (int dim = 0; dim < x.ndim(); ++dim) {
    const bool summed = axis.empty() || std::ranges::count(named, dim) != 0;
    if (!summed || keepdim) shape.push_back(summed ? 1 : x.size(dim));
  }
  return {{shape, x.dtype()}};
}

Specs transpose(const Tensor& x, const std::vector<int64_t>& perm) {
  require_plain("x", x);
  if (perm.size() != x.shape().size()) {
    fail("perm must name all {} dims of {}; got {}", x.ndim(), describe(x), shape_text(perm));
  }
  distinct_axes("perm", perm, x);
  Dims shape;
  for (const int64_t dim : perm) shape.push_back(x.size(static_cast<int>(dim)));
  return {{shape, x.dtype()}};
}

Tensor transpose_view(const Tensor& x, const std::vector<int64_t>& perm, const Tensor& /*out*/) {
  return permuted(x, perm);
}

Tensor reshape_view(const Tensor& x, const std::vector<int64_t>& /*shape*/, const Tensor& out) {
  return x.is_contiguous() ? x.reshaped(out.shape()) : Tensor();
}

Specs reshape(const Tensor& x, const std::vector<int64_t>& shape) {
  require_plain("x", x);
  Dims sizes = shape;
  int64_t* inferred = nullptr;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    int64_t& size = sizes[dim];
    if (size < -1 || (size == -1 && inferred != nullptr)) {
      fail("shape may hold one -1 and no other negative size; got {}", shape_text(shape));
    }
    if (size == -1) {
      inferred = &size;
      size = 1;
    } else if (size == 0 && dim < x.shape().size()) {
      size = x.shape()[dim];
    }
  }
  const int64_t known = checked_numel(sizes);
  if (inferred != nullptr && known == 0) {
    fail("shape {} leaves -1 undetermined for {}", shape_text(shape), describe(x));
  }
  if (inferred != nullptr) *inferred = x.numel() / known;
  if (checked_numel(sizes) != x.numel()) {
    fail("shape must hold the {} values of {}; got {}", x.numel(), describe(x), shape_text(shape));
  }
  return {{sizes, x.dtype()}};
}

}  // namespace moemesh::meta
