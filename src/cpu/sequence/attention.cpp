#include "cpu/sequence/attention.h"

#include <algorithm>
#include <cmath>

#include "core/registry.h"

namespace moemesh::cpu {

Cache::Cache(const Tensor& tensor)
    : data_(Indirect::address_of(tensor)),
      size_(tensor.size(2)),
      cell_stride_(tensor.stride(0)),
      head_stride_(tensor.stride(1)),
      block_stride_(tensor.stride(2)),
      format_(std::ranges::find(kCacheFormats, tensor.dtype()) - kCacheFormats.begin()) {
  const Format& format = format_of(tensor.dtype());
  head_bytes_ = size_ / format.block_values * format.block_bytes;
  is_dense_ = block_stride_ == format.block_bytes || size_ <= format.block_values;
}

void Cache::decode(CellList list, float* out, int64_t out_stride) const {
  const DType dtype = kCacheFormats.at(format_);
  const DecodeCells decode = sequence_kernels().decode[format_];
  list.size = static_cast<int>(is_dense_ ? size_ / kDepthUnit * kDepthUnit : 0);
  decode(list, out, out_stride);
  for (int cell = 0; list.size < size() && cell < list.count; ++cell, out += out_stride) {
    std::fill(out + list.size, out + size(), 0.0F);
    if (list.cells[cell] == nullptr) continue;
    const int block = format_of(dtype).block_values;
    for (int64_t first = list.size; first < size_; first += block) {
      const int64_t offset = list.offset + first / block * block_stride_;
      if (block == 1) out[first] = read_scalar(list.cells[cell] + offset, dtype);
      if (block != 1) decode({list.cells + cell, offset, 1, block}, out + first, 0);
    }
  }
}

PrefetchCursor Cache::cursor_at(int64_t first, Range heads) const {
  const uintptr_t begin =
      reinterpret_cast<uintptr_t>(data_.get()) + first * cell_stride_ + heads.begin * head_stride_;
  const int64_t bytes = head_stride_ == head_bytes_ ? heads.size() * head_bytes_ : head_bytes_;
  return {begin, begin + bytes, bytes, cell_stride_};
}

void Attention::read_query(int64_t token, int64_t head, float* values) const {
  q.read(token * heads + head, 0, q.cols(), values);
  row_kernels().scale(scale, k.size(), values);
}

void Attention::read_mask(int64_t token, int64_t group, Range range, float* values) const {
  if (mask.present()) {
    mask.read((has_head_masks ? group * tokens : 0) + token, range.begin, range.size(), values);
  } else {
    std::fill_n(values, range.size(), 0.0F);
  }
  const int64_t end =
      is_causal ? std::clamp(columns - tokens + token + 1, range.begin, range.end) : range.end;
  std::fill(values + end - range.begin, values + padded(range.size()), kHidden);
  for (int64_t column = range.begin; cells.present() && column < end; ++column) {
    if (cells.at(0, column) < 0) values[column - range.begin] = kHidden;
  }
}

Parts::Parts(Plan& plan, const Attention& attention, Range tokens, int64_t wanted)
    : attention_(attention), tokens_(tokens) {
  // Short parts cost more to join, so they are cut only where the groups alone make few tasks.
  constexpr int64_t kUsualColumns = 512;
  constexpr int64_t kLeastTasks = 8;
  const int64_t needed = std::min(attention.columns / kBlockCells, kLeastTasks / attention.groups);
  size_ =
      std::max<int64_t>(std::min(std::max(attention.columns / kUsualColumns, needed), wanted), 1);
  const int64_t rows = size_ == 1 ? 0 : size_ * tokens.size() * attention.heads;
  sums_ = plan.take<float>(rows * (attention.v.size() + kMostLanes));
}

Range Parts::operator[](int64_t part) const {
  const int64_t blocks = ceil_div(attention_.columns, int64_t{kBlockCells});
  return {part * blocks / size_ * kBlockCells,
          std::min((part + 1) * blocks / size_ * kBlockCells, attention_.columns)};
}

float* Parts::place_of(int64_t part, int64_t row) const {
  const int64_t place = (row - tokens_.begin * attention_.heads) * size_ + part;
  return sums_.get() + place * (attention_.v.size() + kMostLanes);
}

void Parts::deliver(int64_t part, int64_t token, int64_t head, float* values, float top,
                    float sum) const {
  const int64_t row = token * attention_.heads + head;
  if (size_ == 1) return finish(row, values, top, sum);
  float* place = place_of(part, row);
  place[0] = top;
  place[1] = sum;
  if (sum != 0) std::copy_n(values, attention_.v.size(), place + kMostLanes);
}

void Parts::finish(int64_t row, float* values, float top, float sum) const {
  if (sum == 0) return attention_.y.write_zeros(row);
  if (attention_.sinks.present()) {
    sum += std::exp2(kScoreUnit * attention_.sinks.at(0, row % attention_.heads) - top);
  }
  row_kernels().scale(1 / sum, attention_.v.size(), values);
  attention_.y.write(row, 0, attention_.y.cols(), values);
}

void Parts::plan_join(Plan& plan) const {
  if (size_ == 1) return;
  const int size = attention_.v.size();
  plan.chunks(tokens_.size() * attention_.heads, size_ * size,
              [*this, size](Range rows, Scratch& scratch) {
                Scratch::Frame frame(scratch);
                auto* values = frame.take<float>(size);
                for (int64_t index = rows.begin; index < rows.end; ++index) {
                  const int64_t row = tokens_.begin * attention_.heads + index;
                  float top = kNoScore;
                  for (int64_t part = 0; part < size_; ++part)
                    top = std::max(top, place_of(part, row)[0]);
                  float sum = 0;
                  std::fill_n(values, size, 0.0F);
                  for (int64_t part = 0; part < size_; ++part) {
                    const float* place = place_of(part, row);
                    if (place[1] == 0) continue;
                    const float gain = std::exp2(place[0] - top);
                    sum += gain * place[1];
                    row_kernels().add_scaled(place + kMostLanes, gain, size, values);
                  }
                  finish(row, values, top, sum);
                }
              });
}

namespace {

void plan_attention(Plan& plan, const Tensor& q, const Tensor& k, const Tensor& v,
                    const Tensor& mask, const Tensor& sinks, std::optional<float> scale,
                    float softcap, bool causal, const Tensor& cells, const Tensor& slopes,
                    const Tensor& y) {
  // What is kept for each token and block then grows only with the cache.
  constexpr int64_t kRoundTokens = 512;
  if (y.numel() == 0) return;
  const bool has_head_masks = mask.defined() && mask.ndim() == 3;
  const Attention& attention =
      plan.keep<Attention>(Attention{.q = FloatRows(q),
                                     .mask = FloatRows(mask),
                                     .sinks = FloatRows(sinks),
                                     .slopes = FloatRows(slopes),
                                     .y = FloatRows(y),
                                     .cells = Indices(cells),
                                     .k = Cache(k),
                                     .v = Cache(v),
                                     .tokens = q.size(0),
                                     .heads = q.size(1),
                                     .groups = has_head_masks ? q.size(1) : k.size(1),
                                     .heads_per_key = q.size(1) / k.size(1),
                                     .columns = (cells.defined() ? cells : k).size(0),
                                     .rows_of_cache = k.size(0),
                                     .has_head_masks = has_head_masks,
                                     .is_causal = causal,
                                     .scale = kScoreUnit * scale.value_or(1 / std::sqrt(q.size(2))),
                                     .softcap = kScoreUnit * softcap});
  constexpr int64_t kLeastTileRows = 24;
  if (plan.arithmetic().batch_invariant || has_head_masks || attention.tokens == 1 ||
      attention.tokens * attention.group_size() < kLeastTileRows) {
    return plan_by_token(plan, attention);
  }
  for (int64_t first = 0; first < attention.tokens; first += kRoundTokens) {
    const Plan::Frame frame(plan);
    plan_by_tile(plan, attention, {first, std::min(first + kRoundTokens, attention.tokens)});
  }
}

const RegisterKernel<kernel::Attention> kAttentionKernel({.plan = plan_attention});

}  // namespace
}  // namespace moemesh::cpu
