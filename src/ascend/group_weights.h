// Weights with a scale for each group, as MoemeshQuantFfn reads them: rows of 4- or 8-bit codes,
// beside float16 scales for groups of 32, 64 or 128. In the library's terms that is int4_ct,
// int4_zp, int4_reordered or int8.
#pragma once

#include "core/weight_kernels.h"

namespace moemesh::ascend {

/// Whether these experts go to that operator. This reads no data, and is the same for any shard.
bool have_groups(const ExpertWeights& experts);

/// Whether rounding their scales to float16 costs no more than its precision. This reads them.
bool scales_fit_float16(const ExpertWeights& experts);

/// The columns that share a scale there.
int64_t group_size(const Tensor& weight);

/// Whether the operator reads such a stack as it lies.
bool is_in_group_form(const Tensor& stack);

/// A copy on `device` that it does read so, made an expert at a time. `on_read` sees each of those.
Tensor in_group_form(const Tensor& stack, Device device, const kernel::OnRead& on_read);

}  // namespace moemesh::ascend
