#include "ascend/weight_layout.h"

#include <algorithm>

#include "ascend/group_weights.h"
#include "ascend/operands.h"
#include "core/check.h"
#include "core/device_weights.h"
#include "core/formats.h"
#include "core/memory.h"
#include "core/views.h"
#include "core/weight_kernels.h"
#include "moemesh/runtime.h"
#include "op_host/moe_layout.h"

namespace moemesh::ascend {
namespace {

using moe_ascend::Order;

int64_t element_stride(const Tensor& tensor, int dim) {
  return tensor.size(dim) == 1 ? 0 : tensor.stride(dim) / tensor.storage().cell_bytes();
}

moe_ascend::Matrices matrices_in(const Tensor& stack) {
  return {stack.size(0),
          stack.size(1),
          stack.size(2),
          element_stride(stack, 0),
          element_stride(stack, 1),
          element_stride(stack, 2)};
}

bool is_readable(const Tensor& alone) {
  return has_plain_strides(alone) && order_of(matrices_in(alone)) != Order::kUnreadable;
}

bool are_readable(const Tensor& gate, const Tensor& up) {
  if (!gate.defined()) return is_readable(up);
  if (!has_plain_strides(gate) || !has_plain_strides(up)) return false;
  const Order order = order_of(matrices_in(gate), matrices_in(up));
  if (order != Order::kInterleaved) return order != Order::kUnreadable;
  return up.bytes() == gate.bytes() + gate.storage().cell_bytes();
}

/// The flat run of memory from a view's first element to its last.
Tensor span_of(const Tensor& view) {
  return Tensor::view(view.bytes(), {spanned_bytes(view).second / view.storage().cell_bytes()},
                      view.dtype(), {}, view.owner(), view.device());
}

/// The span of [E, n] as float32, and the distance between its rows.
std::pair<moe_ascend::Array, int64_t> float_rows(Queue& queue, Tensor rows) {
  if (!rows.defined()) return {};
  if (!has_plain_strides(rows) || (rows.size(1) > 1 && element_stride(rows, 1) != 1)) {
    rows = dense(queue, rows, DType::Float32);
  }
  return {array_of(dense(queue, span_of(rows), DType::Float32)), element_stride(rows, 0)};
}

Tensor floats_on_host(const Tensor& weight) {
  const Tensor host = weight.to(Device{});
  return host.storage().is_plain() ? host : dequantize(host);
}

/// A row-major copy on `device`, made an expert at a time. `on_staged` sees each before it goes.
/// int8 keeps its codes, and gets a float32 scale for each row.
template <class OnStaged>
Tensor copy_experts(const Tensor& source, DType dtype, Device device, OnStaged on_staged) {
  const int64_t rows = source.size(1);
  Tensor copy = Tensor::empty(source.shape(), dtype, device);
  const Tensor staged = Tensor::empty({rows, source.size(2)}, dtype);
  const Tensor scales =
      Tensor::empty({source.size(0), rows, std::min<int64_t>(source.size(2), 1)}, DType::Float32);
  for (int64_t expert = 0; expert < source.size(0) && source.numel() > 0; ++expert) {
    const Tensor matrix = source.select(0, expert).to(Device{});
    if (is_float(dtype)) {
      staged.copy_from(floats_on_host(matrix));
    } else {
      staged.copy_from(without_scales(unpack(matrix)));
      scales.select(0, expert).copy_from(matrix.scales().broadcast_to({rows, 1}));
    }
    on_staged(source.select(0, expert), staged);
    overwrite(copy.select(0, expert), staged);
  }
  if (is_float(dtype)) return copy;
  return copy.with_scales(scales.to(device), {1, source.scale_block().cols});
}

bool is_int8_with_whole_rows(const Tensor& weight) {
  const Storage& storage = weight.storage();
  return storage.dtype == DType::INT8_SCALED && storage.scale_block.cols >= weight.size(-1) &&
         is_float(storage.scale_dtype.value_or(DType::UInt8));
}

/// W8A8: every matrix is int8, with a scale for each row or for all of them.
bool stays_int8(const ExpertWeights& experts) {
  const auto fits = [](const Tensor& matrix) {
    const int64_t rows = matrix.scale_block().rows;
    return is_int8_with_whole_rows(matrix) && (rows == 1 || rows >= matrix.size(1));
  };
  return !exact_activations() && fits(experts.up) && fits(experts.down) &&
         (!experts.gate.defined() || fits(experts.gate));
}

/// A shard of an act-order matrix's columns has groups of all sizes.
bool keep_groups(const ExpertWeights& experts) {
  return have_groups(experts) && scales_fit_float16(experts) &&
         std::ranges::all_of(std::array{&experts.gate, &experts.up, &experts.down},
                             [](const Tensor* stack) {
                               return stack->dtype() != DType::INT4_REORDERED ||
                                      stack->device() != Device{} || has_equal_groups(*stack);
                             });
}

/// The Cube multiplies 16-bit floats, and one dtype for the layer spares converting its tokens.
/// W8A8 experts take any, so beside them a matrix decides for itself.
DType dtype_on_device(const Tensor& matrix, const ExpertWeights& routed) {
  const DType stored = (stays_int8(routed) ? matrix : routed.up).dtype();
  return stored == DType::BFloat16 ? DType::BFloat16 : DType::Float16;
}

void place_experts(ExpertWeights& experts, const ExpertWeights& routed, Device device,
                   const kernel::OnRead& on_read) {
  const auto check_and_report = [&](const Tensor& source, const Tensor& staged) {
    if (staged.dtype() == DType::Float16) require_finite_float16(staged);
    on_read(source);
  };
  const DType dtype =
      stays_int8(experts) ? DType::INT8_SCALED : dtype_on_device(experts.up, routed);
  const bool in_groups = keep_groups(experts);
  for (Tensor* matrix : {&experts.gate, &experts.up, &experts.down}) {
    if (!matrix->defined()) continue;
    *matrix = in_groups ? in_group_form(*matrix, device, on_read)
                        : copy_experts(*matrix, dtype, device, check_and_report);
  }
}

void place_matrix(Tensor& matrix, const ExpertWeights& routed, Device device) {
  matrix = floats_on_host(matrix).to(dtype_on_device(matrix, routed)).to(device);
}

}  // namespace

void register_placing(Backend backend) {
  const RegisterKernel<kernel::PlaceExperts> experts({.backend = backend, .run = place_experts});
  const RegisterKernel<kernel::PlaceMatrix> matrix({.backend = backend, .run = place_matrix});
}

bool is_int8_by_row(const Tensor& weight) {
  return is_int8_with_whole_rows(weight) && weight.scale_block().rows == 1;
}

ExpertWeights readable_in_place(Queue& queue, const ExpertWeights& experts) {
  if (have_groups(experts)) {
    const auto in_groups = [&queue](const Tensor& stack) {
      if (!stack.defined() || is_in_group_form(stack)) return stack;
      return queue.keep(in_group_form(stack, stack.device(), [](const Tensor&) {}));
    };
    return {in_groups(experts.gate), in_groups(experts.up), in_groups(experts.down)};
  }
  const auto as_readable = [&queue](const Tensor& stack, bool in_place) {
    if (in_place || !stack.defined()) return stack;
    return queue.keep(
        copy_experts(stack, stack.dtype(), stack.device(), [](const Tensor&, const Tensor&) {}));
  };
  const bool both = are_readable(experts.gate, experts.up);
  return {as_readable(experts.gate, both), as_readable(experts.up, both),
          as_readable(experts.down, is_readable(experts.down))};
}

moe_ascend::ProjectionArrays<> projection(Queue& queue, const Tensor& matrices, const Tensor& bias,
                                          const Tensor& scale) {
  if (!matrices.defined()) return {};
  const Tensor& sides = matrices.scales();
  const auto [row_scales, row_scales_stride] =
      float_rows(queue, sides.defined() ? sides.select(2, 0) : sides);
  const auto [biases, bias_stride] = float_rows(queue, bias);
  const moe_ascend::Matrices m = matrices_in(matrices);
  return {array_of(span_of(matrices)),
          row_scales,
          biases,
          array_of(dense(queue, scale, DType::Float32)),
          {m.expert_stride, m.out_stride, m.in_stride, row_scales_stride, bias_stride}};
}

moe_ascend::ProjectionArrays<> projection_in_groups(Queue& queue, const Tensor& matrices,
                                                    const Tensor& bias, const Tensor& scale) {
  if (!matrices.defined()) return {};
  const Tensor& zero_points = matrices.side(Side::ZeroPoints);
  const Tensor& order = matrices.side(Side::ColumnGroups);
  const auto [biases, bias_stride] = float_rows(queue, bias);
  const int64_t bits = matrices.dtype() == DType::INT8_SCALED ? 8 : 4;
  return {{matrices.bytes(), moe_ascend::Type::kUint8, {spanned_bytes(matrices).second}},
          array_of(span_of(matrices.scales())),
          biases,
          array_of(dense(queue, scale, DType::Float32)),
          {matrices.size(0) == 1 ? 0 : matrices.stride(0), matrices.size(2) * bits / 8, 1,
           element_stride(matrices.scales(), 0), bias_stride},
          array_of(zero_points.defined() ? span_of(zero_points) : zero_points),
          array_of(order.defined() ? order.select(1, 0) : order),
          bits,
          group_size(matrices)};
}

}  // namespace moemesh::ascend
