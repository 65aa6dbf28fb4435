#include "cpu/ops/flat.h"

#include "core/formats.h"

namespace moemesh::cpu {

Flat::Flat(const Tensor& tensor, DType seen_as)
    : data_(Indirect::address_of(tensor)), dtype_(tensor.dtype()), seen_as_(seen_as) {
  if (!tensor.defined()) return;
  order_ = ItemOrder(tensor, tensor.ndim());
  is_dense_ = dtype_ == seen_as && tensor.is_contiguous();
}

void Flat::transfer(Range values, std::byte* run, bool is_write) const {
  const CopyRow copy = is_write ? row_copier(dtype_, seen_as_) : row_copier(seen_as_, dtype_);
  const int64_t own_bytes = format_of(dtype_).block_bytes;
  const int64_t run_bytes = format_of(seen_as_).block_bytes;
  const int64_t row_length = order_.sizes.back();
  const int64_t stride = order_.strides.back();
  int64_t left_in_row = row_length - values.begin % row_length;
  for (int64_t index = values.begin; index < values.end; left_in_row = row_length) {
    const int64_t count = std::min(left_in_row, values.end - index);
    std::byte* own = data_.get() + order_.offset_of(index);
    copy(is_write ? RowCopy{own, run, stride, run_bytes, count, own_bytes}
                  : RowCopy{run, own, run_bytes, stride, count, run_bytes});
    index += count;
    run += count * run_bytes;
  }
}

}  // namespace moemesh::cpu
