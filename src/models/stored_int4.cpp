#include "models/stored_int4.h"

#include <algorithm>
#include <span>

#include "core/formats.h"
#include "io/messages.h"
#include "models/quantization_config.h"
#include "moemesh/weights.h"

namespace moemesh::io {
namespace {

constexpr int kPerWord = 8;
constexpr int8_t kSymmetricZero = 8;

/// The nibble of a word that holds each of its values.
using NibbleOrder = std::array<int, kPerWord>;
constexpr NibbleOrder kAscending = {0, 1, 2, 3, 4, 5, 6, 7};
constexpr NibbleOrder kAwqOrder = {0, 4, 1, 5, 2, 6, 3, 7};

Tensor view_piece(const ModelFiles& model, const TensorInfo& info, DType dtype,
                  const Shape& shape) {
  Tensor piece = model.view(info);
  if (piece.dtype() != dtype || piece.shape() != shape) {
    fail("its codes and scales need {} to be {} {}; got {}", quote(info.name), dtype_name(dtype),
         shape_text(shape), describe(piece));
  }
  return piece;
}

Tensor float_scales(const ModelFiles& model, const WeightPieces& pieces, int dims) {
  Tensor scales = model.view(*pieces.scales);
  if (!is_float(scales.dtype()) || scales.ndim() != dims || scales.numel() == 0) {
    fail("int4 scales must be floats of {} dims; {} is {}", dims, quote(pieces.scales->name),
         describe(scales));
  }
  return scales;
}

/// Words [..., rows / 8, groups] as [..., rows, groups]. `raise` is added to whole words, since a
/// writer that subtracted it from them has borrowed across nibbles.
Tensor unpack_rows(const Tensor& words, int64_t rows, const NibbleOrder& order,
                   uint32_t raise = 0) {
  Dims shape = words.shape();
  const int64_t groups = shape.back();
  shape.end()[-2] *= kPerWord;
  const Tensor values = Tensor::empty(shape, DType::Int8);
  const Tensor aligned = words.clone();
  const uint32_t* from = aligned.data<uint32_t>();
  auto* to = values.data<int8_t>();
  for (int64_t first = 0; first < words.numel(); first += groups) {
    for (const int nibble : order) {
      for (int64_t group = 0; group < groups; ++group) {
        *to++ = static_cast<int8_t>((from[first + group] + raise) >> (4 * nibble) & 15);
      }
    }
  }
  return values.slice(-2, 0, rows);
}

Tensor packed_zero_points(const ModelFiles& model, const WeightPieces& pieces,
                          const Tensor& scales) {
  if (pieces.zero_points == nullptr) {
    return Tensor::view(&kSymmetricZero, {}, DType::Int8).broadcast_to(scales.shape());
  }
  Shape shape = scales.shape();
  if (pieces.zero_points->dtype == DType::Int8) {
    // Older releases leave them unpacked, and signed.
    Tensor values = view_piece(model, *pieces.zero_points, DType::Int8, shape).clone();
    for (int8_t& value : std::span(values.data<int8_t>(), values.numel())) value += kSymmetricZero;
    return values;
  }
  shape.end()[-2] = ceil_div(scales.size(-2), kPerWord);
  return unpack_rows(view_piece(model, *pieces.zero_points, DType::Int32, shape), scales.size(-2),
                     kAscending);
}

/// The config's group, if it gives this many scales. Otherwise from_blocks() infers one.
std::optional<ScaleBlock> group_block(const ModelFiles& model, int64_t columns, int64_t groups) {
  for (const int64_t size : configured_groups(model)) {
    if (ceil_div(columns, size) == groups) return ScaleBlock{1, size};
  }
  return std::nullopt;
}

/// The size of the groups, if they follow each other along the columns.
std::optional<ScaleBlock> consecutive_block(const Tensor& groups) {
  const std::span<const int32_t> numbers(groups.data<int32_t>(), groups.numel());
  const int64_t size = std::ranges::count(numbers, 0);
  if (size == 0) return std::nullopt;
  for (int64_t column = 0; column < std::ssize(numbers); ++column) {
    if (numbers[column] != column / size) return std::nullopt;
  }
  return ScaleBlock{1, size};
}

void check_true_shape(const Tensor& true_shape, const Tensor& codes) {
  const Tensor sizes = true_shape.to(DType::Int64).clone();
  const int64_t* end = sizes.data<int64_t>() + sizes.numel();
  if (sizes.numel() < 2 || end[-1] != codes.size(-1) * kPerWord || end[-2] != codes.size(-2)) {
    fail("its weight_shape does not fit {} as 4-bit codes", describe(codes));
  }
}

}  // namespace

Tensor view_packed_int4(const ModelFiles& model, const WeightPieces& pieces) {
  const Tensor codes = model.view(*pieces.codes);
  require_int4_scheme(model, pieces.zero_points != nullptr);
  if (codes.ndim() < 2) fail("packed weights must be a matrix; got {}", describe(codes));
  if (pieces.true_shape != nullptr) check_true_shape(model.view(*pieces.true_shape), codes);
  Shape shape = codes.shape();
  shape.back() *= kPerWord;
  FromBlocksOptions options{.scales = float_scales(model, pieces, codes.ndim())};
  if (options.scales.size(-2) == codes.size(-2)) {
    options.block = group_block(model, shape.back(), options.scales.size(-1));
  }
  if (pieces.zero_points == nullptr && pieces.groups == nullptr) {
    return from_blocks(codes, DType::INT4_CT, shape, options);
  }
  options.zero_points = packed_zero_points(model, pieces, options.scales);
  if (pieces.groups == nullptr) return from_blocks(codes, DType::INT4_ZP, shape, options);
  options.groups = model.view(*pieces.groups);
  return from_blocks(codes, DType::INT4_REORDERED, shape, options);
}

Tensor view_qweight(const ModelFiles& model, const WeightPieces& pieces) {
  const Tensor codes = model.view(*pieces.codes);
  if (codes.dtype() != DType::Int32 || codes.ndim() != 2) {
    fail("GPTQ's and AWQ's codes must be a matrix of int32; got {}", describe(codes));
  }
  if (pieces.zero_points == nullptr) fail("its qzeros are missing");
  FromBlocksOptions options{.scales = float_scales(model, pieces, 2).swap_dims(0, 1)};
  const int64_t rows = options.scales.size(0);
  const int64_t groups = options.scales.size(1);
  const bool is_gptq = codes.size(1) == rows;
  const bool is_lowered = is_gptq && gptq_lowers_zero_points(model);
  if (!is_gptq) require_awq_gemm(model);
  const Shape words = {groups, ceil_div(rows, kPerWord)};
  if (pieces.zero_points->shape != words || pieces.zero_points->dtype != DType::Int32 ||
      (!is_gptq && codes.size(1) * kPerWord != rows)) {
    fail("{} with scales {} and qzeros {} is no 4-bit GPTQ or AWQ", describe(codes),
         shape_text(pieces.scales->shape), describe(model.view(*pieces.zero_points)));
  }
  options.zero_points = unpack_rows(model.view(*pieces.zero_points).swap_dims(0, 1), rows,
                                    is_gptq ? kAscending : kAwqOrder, is_lowered ? 0x11111111 : 0);

  const Shape shape = {rows, codes.size(0) * (is_gptq ? kPerWord : 1)};
  DType format = is_gptq ? DType::INT4_ZP : DType::INT4_AWQ;
  options.block = group_block(model, shape[1], groups);
  if (pieces.groups != nullptr) {
    const Tensor numbers = view_piece(model, *pieces.groups, DType::Int32, {shape[1]}).clone();
    options.block = consecutive_block(numbers);
    // An expert that calibration never reached keeps its order, but must be like the others.
    if (!options.block || (groups > 1 && gptq_reorders(model))) {
      options.groups = numbers;
      if (is_gptq) format = DType::INT4_REORDERED;
    }
  } else if (groups > 1 && gptq_reorders(model)) {
    fail("the quantization_config says desc_act, but its g_idx is missing");
  }
  return from_blocks(codes.swap_dims(0, 1), format, shape, options);
}

}  // namespace moemesh::io
