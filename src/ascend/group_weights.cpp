#include "ascend/group_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "ascend/operands.h"
#include "core/check.h"
#include "core/device_weights.h"
#include "core/half.h"
#include "core/memory.h"
#include "core/views.h"
#include "op_host/moe_limits.h"

namespace moemesh::ascend {
namespace {

constexpr int64_t kGgufBlock = 32;

bool has_group_form(const Tensor& weight) {
  const Storage& storage = weight.storage();
  if (storage.dtype == DType::Q4_0 || storage.dtype == DType::Q8_0) return true;
  if (!storage.scale_dtype || !can_leave_cpu(storage.dtype) || !is_float(*storage.scale_dtype)) {
    return false;
  }
  if (storage.dtype != DType::INT4_REORDERED) return true;
  return storage.scale_groups > 0 && weight.size(-1) % storage.scale_groups == 0 &&
         moe_ascend::is_group_size(group_size(weight));
}

Storage group_storage(const Tensor& weight) {
  const DType given = weight.dtype();
  if (given == DType::INT4_REORDERED) {
    return {given, Layout::Strided, DType::Float16, {}, weight.storage().scale_groups};
  }
  const DType dtype = given == DType::Q4_0       ? DType::INT4_CT
                      : given == DType::Q8_0     ? DType::INT8_SCALED
                      : given == DType::INT4_AWQ ? DType::INT4_ZP
                                                 : given;
  return {dtype, Layout::Strided, DType::Float16, {1, group_size(weight)}};
}

/// A block of q4_0 has its first 16 codes in the low nibbles.
void split_gguf_blocks(const Tensor& target, const Tensor& blocks) {
  const Tensor rows = blocks.contiguous();
  const int64_t code_bytes = rows.storage().cell_bytes() - 2;
  const auto* block = rows.data<uint8_t>();
  auto* codes = target.data<uint8_t>();
  auto* scale = target.scales().data<uint16_t>();
  for (int64_t left = rows.numel() / kGgufBlock; left > 0; --left) {
    std::memcpy(scale++, block, 2);
    block += 2;
    if (rows.dtype() == DType::Q8_0) {
      std::memcpy(codes, block, code_bytes);
    } else {
      for (int64_t pair = 0; pair < 8; ++pair) {
        const int even = block[2 * pair], odd = block[2 * pair + 1];
        codes[pair] = static_cast<uint8_t>((even & 15) | (odd & 15) << 4);
        codes[8 + pair] = static_cast<uint8_t>(even >> 4 | (odd & 0xf0));
      }
    }
    block += code_bytes;
    codes += code_bytes;
  }
}

/// A word of AWQ has one column of eight rows: the even ones, then the odd ones.
void transpose_awq_words(const Tensor& target, const Tensor& awq) {
  const Tensor dense_words = without_scales(awq).clone();
  const int64_t pairs = awq.size(1) / 2;
  auto* codes = target.data<uint8_t>();
  for (int64_t row = 0; row < awq.size(0); ++row) {
    const uint32_t* words = dense_words.data<uint32_t>() + row / 8 * 2 * pairs;
    const int64_t shift = row % 2 * 16 + row % 8 / 2 * 4;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      *codes++ = static_cast<uint8_t>((words[2 * pair] >> shift & 15) |
                                      (words[2 * pair + 1] >> shift & 15) << 4);
    }
  }
}

/// Each of the target's groups takes the scale or zero point of the source's that it lies in.
template <class Item>
void regroup(const Tensor& target, const Tensor& source, Side side) {
  const Tensor& items = target.side(side);
  const Tensor given = source.side(side).to(items.dtype()).clone();
  const ScaleBlock block = source.scale_block();
  const int64_t size = target.scale_block().cols;
  auto* item = items.data<Item>();
  for (int64_t row = 0; row < items.size(0); ++row) {
    const Item* of_row = given.data<Item>() + row / block.rows * given.size(1);
    for (int64_t group = 0; group < items.size(1); ++group) {
      *item++ = of_row[group * size / block.cols];
    }
  }
}

void convert_matrix(const Tensor& target, const Tensor& source) {
  if (!source.storage().scale_dtype) return split_gguf_blocks(target, source);
  if (source.dtype() == DType::INT4_AWQ) {
    transpose_awq_words(target, source);
  } else {
    without_scales(target).copy_from(without_scales(source));
  }
  regroup<uint16_t>(target, source, Side::Scales);
  if (source.side(Side::ZeroPoints).defined()) regroup<int8_t>(target, source, Side::ZeroPoints);
  if (const Tensor& groups = source.side(Side::ColumnGroups); groups.defined()) {
    target.side(Side::ColumnGroups).copy_from(groups);
  }
}

/// The operator rounds each weight to float16. Few scales are large enough to need a closer look.
void require_fitting_weights(const Tensor& matrix) {
  constexpr float kSafeScale = 511;
  const auto* scales = matrix.scales().data<uint16_t>();
  if (std::any_of(scales, scales + matrix.scales().numel(),
                  [](uint16_t scale) { return std::fabs(float16_to_float(scale)) > kSafeScale; })) {
    require_finite_float16(dequantize(matrix).to(DType::Float16));
  }
}

/// The whole stack is judged as one, since the error of a nearly dead expert counts for little.
bool has_fitting_scales(const Tensor& stack) {
  if (stack.storage().scale_dtype.value_or(DType::Float16) == DType::Float16) return true;
  constexpr double kPrecision = 0x1p-11;
  double squares = 0;
  double error_squares = 0;
  for (int64_t expert = 0; expert < stack.size(0) && stack.numel() > 0; ++expert) {
    const Tensor scales = stack.select(0, expert).scales().to(Device{}).to(DType::Float32).clone();
    for (const float scale : std::span(scales.data<float>(), scales.numel())) {
      const double error = scale - float16_to_float(float_to_float16(scale));
      squares += static_cast<double>(scale) * scale;
      error_squares += error * error;
    }
  }
  return error_squares <= kPrecision * kPrecision * squares;
}

}  // namespace

bool have_groups(const ExpertWeights& experts) {
  const auto is_int8_in_whole_rows = [](const Tensor& stack) {
    return stack.dtype() == DType::INT8_SCALED && stack.scale_block().cols >= stack.size(-1);
  };
  const bool is_w8a8 = is_int8_in_whole_rows(experts.up) && is_int8_in_whole_rows(experts.down);
  return !is_w8a8 && has_group_form(experts.up) && has_group_form(experts.down) &&
         (!experts.gate.defined() || has_group_form(experts.gate));
}

bool scales_fit_float16(const ExpertWeights& experts) {
  return has_fitting_scales(experts.gate) && has_fitting_scales(experts.up) &&
         has_fitting_scales(experts.down);
}

int64_t group_size(const Tensor& weight) {
  const Storage& storage = weight.storage();
  if (!storage.scale_dtype) return kGgufBlock;
  if (storage.dtype == DType::INT4_REORDERED) return weight.size(-1) / storage.scale_groups;
  // A scale that covers no multiple of 32 columns covers a whole row.
  const int64_t common = std::gcd(storage.scale_block.cols, moe_ascend::kMaxGroupSize);
  return moe_ascend::is_group_size(common) ? common : moe_ascend::kMaxGroupSize;
}

bool is_in_group_form(const Tensor& stack) {
  if (stack.is_list() || stack.storage() != group_storage(stack)) return false;
  const auto has_dense_matrices = [](const Tensor& part) {
    return has_plain_strides(part) && part.select(0, 0).is_contiguous();
  };
  const Tensor& scales = stack.scales();
  const Tensor& zero_points = stack.side(Side::ZeroPoints);
  const Tensor& order = stack.side(Side::ColumnGroups);
  return has_dense_matrices(stack) && has_dense_matrices(scales) &&
         (!zero_points.defined() ||
          (has_dense_matrices(zero_points) &&
           (stack.size(0) == 1 || 2 * zero_points.stride(0) == scales.stride(0)))) &&
         (!order.defined() || (has_plain_strides(order) && order.is_contiguous()));
}

Tensor in_group_form(const Tensor& stack, Device device, const kernel::OnRead& on_read) {
  const Storage storage = group_storage(stack);
  Tensor::Sides sides;
  for (const Side side : kSides) {
    if (const auto dtype = storage.side_dtype(side)) {
      sides.at(static_cast<size_t>(side)) =
          Tensor::empty(storage.side_shape(side, stack.shape()), *dtype, device);
    }
  }
  Tensor copy = Tensor::empty(stack.shape(), storage.dtype, device)
                    .with_sides(std::move(sides), storage.scale_block);
  const Tensor staged = Tensor::empty({stack.size(1), stack.size(2)}, storage);
  for (int64_t expert = 0; expert < stack.size(0) && stack.numel() > 0; ++expert) {
    convert_matrix(staged, unpack(stack.select(0, expert).to(Device{})));
    require_fitting_weights(staged);
    const Tensor held =
        storage.dtype == DType::INT4_REORDERED ? with_sorted_columns(staged) : staged;
    const Tensor target = copy.select(0, expert);
    overwrite(without_scales(target), without_scales(held));
    for (const Side side : kSides) {
      if (held.side(side).defined()) overwrite(target.side(side), held.side(side));
    }
    on_read(stack.select(0, expert));
  }
  return copy;
}

}  // namespace moemesh::ascend
