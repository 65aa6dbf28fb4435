// Which quantised weights a device holds, and the one format that it holds differently.
#pragma once

#include "core/formats.h"
#include "moemesh/tensor.h"

namespace moemesh {

/// Of the formats with separate scales, a device holds those with integer codes.
constexpr bool can_leave_cpu(DType dtype) {
  return format_of(dtype).kind != FormatKind::ScalesApart || dtype == DType::INT8_SCALED ||
         dtype == DType::INT4_CT || format_of(dtype).has_zero_points;
}

// A device holds int4_reordered with its columns sorted by group, so that neighbours share a scale.
// Its side ColumnGroups then says where each column came from. These three work on the host.

/// Whether all groups have as many columns, which sorting needs.
bool has_equal_groups(const Tensor& reordered);

/// The bytes that a device holds for these weights, and the weights that such bytes stand for.
Tensor with_sorted_columns(const Tensor& reordered);
Tensor with_original_columns(const Tensor& sorted);

}  // namespace moemesh
