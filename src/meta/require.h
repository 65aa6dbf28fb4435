#pragma once

#include <string_view>

#include "meta/spec.h"
#include "moemesh/tensor.h"

// The checks that shape functions share. Each names the argument, what it must be and what came.
namespace moemesh::meta {

void require_float(std::string_view name, const Tensor& tensor);
/// Floats or integers, neither packed nor quantised.
void require_plain(std::string_view name, const Tensor& tensor);
void require_indices(std::string_view name, const Tensor& tensor);
void require_finite(std::string_view name, float value);
/// Any weight format, in any layout.
void require_weight(std::string_view name, const Tensor& tensor);

/// Stands for any size in require_shape.
inline constexpr int64_t kAnySize = -1;

/// `dims` spells the shape in letters, as in "[T, H]".
void require_shape(std::string_view name, const Tensor& tensor, std::string_view dims,
                   std::initializer_list<int64_t> sizes);

/// As require_float and require_shape, unless there is no tensor.
void require_optional(std::string_view name, const Tensor& tensor, std::string_view dims,
                      std::initializer_list<int64_t> sizes);

/// Floats in the shape of `result`, which is the forward op's.
void require_out_grad(const Tensor& out_grad, const Spec& result);

/// Like `input`. Absent where that is absent, quantised or `frozen`.
Spec gradient_of(const Tensor& input, bool frozen = false);

/// `axis` as a dim of `tensor`, counted from the front.
int checked_axis(std::string_view name, int64_t axis, const Tensor& tensor);

/// NumPy's broadcasting. `what` names the two shapes in the error.
Dims broadcast_shapes(std::string_view what, const Dims& first, const Dims& second);

}  // namespace moemesh::meta
