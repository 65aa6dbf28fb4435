#include "packed.h"

#include <algorithm>
#include <stdexcept>

namespace moemesh::llama {

int64_t Packed::bytes_for(const Tensor& tensor, int64_t layout) {
  moemesh_pack_options options = moemesh_pack_options_default();
  options.layout = layout;
  int64_t bytes = 0;
  check(moemesh_weights_packed_bytes(borrow(tensor).get(), &options, &bytes));
  return bytes;
}

Packed::Packed(const Tensor& tensor, int64_t layout, moemesh_context* context) {
  moemesh_pack_options options = moemesh_pack_options_default();
  options.layout = layout;
  options.memory_bytes = bytes_for(tensor, layout);
  options.memory = memory_.emplace(options.memory_bytes).data();
  extra_bytes_ = options.memory_bytes - bytes_for(tensor, MOEMESH_LAYOUT_COMPACT);
  moemesh_weights* packed = nullptr;
  check(moemesh_weights_pack(context, borrow(tensor).get(), &options, &packed));
  weights_[0].reset(packed);
}

Packed::Packed(const Tensor& tensor, moemesh_memory_options options, bool releases)
    : original_(static_cast<const char*>(tensor.data), ggml::nbytes(&tensor)), releases_(releases) {
  if (options.layout == MOEMESH_LAYOUT_FAST)
    extra_bytes_ = bytes_for(tensor, options.layout) - bytes_for(tensor, MOEMESH_LAYOUT_COMPACT);
  options.user = this;
  options.on_move = [](void* user, int32_t is_away) {
    const Packed& self = *static_cast<Packed*>(user);
    if (is_away != 0 && self.releases_) release_pages(self.original_.data(), self.original_.size());
  };
  weights_[0] = spread_memory(matrices_of(tensor), options);
}

Packed::Packed(const Tensor& tensor, OwnedWeights first, OwnedWeights second)
    : weights_{std::move(first), std::move(second)}, half_bytes_(tensor.nb[2] / 2) {}

template <class Visit>
void Packed::for_each_part(size_t offset, size_t count, Visit visit) const {
  constexpr size_t kStepBytes = size_t{4} << 20;
  for (size_t done = 0, step = 0; done < count; done += step) {
    const size_t place = offset + done;
    step = std::min(count - done, kStepBytes);
    if (!has_halves()) {
      visit(weights(), place, done, step);
      continue;
    }
    const size_t half = place / half_bytes_;
    step = std::min(step, half_bytes_ - place % half_bytes_);
    visit(weights(static_cast<int>(half % 2)), half / 2 * half_bytes_ + place % half_bytes_, done,
          step);
  }
}

void Packed::write(size_t offset, const void* bytes, size_t count) noexcept {
  if (is_damaged_) return;
  is_damaged_ = !succeeds("cannot hand weights to the ranks", [&] {
    const bool is_mapped = mapping_of(bytes, count) == Mapping::File;
    if (is_mapped) request_pages(bytes, count);
    for_each_part(offset, count,
                  [&](moemesh_weights* part, size_t place, size_t done, size_t step) {
                    check(moemesh_weights_write(nullptr, part, static_cast<int64_t>(place),
                                                static_cast<const char*>(bytes) + done,
                                                static_cast<int64_t>(step)));
                    if (is_mapped) release_pages(bytes, done + step);
                  });
  });
}

void Packed::read(size_t offset, void* bytes, size_t count) const {
  for_each_part(offset, count, [&](moemesh_weights* part, size_t place, size_t done, size_t step) {
    check(moemesh_weights_read(nullptr, part, static_cast<int64_t>(place),
                               static_cast<char*>(bytes) + done, static_cast<int64_t>(step)));
  });
}

moemesh_weights* Packed::weights(int half) const {
  if (is_damaged_) throw std::runtime_error("some weights did not reach the ranks");
  return weights_.at(half).get();
}

Weights::Weights(const Tensor& tensor, const Packed* packed, int64_t first_row, int64_t rows)
    : owned_(packed == nullptr ? borrow(tensor) : nullptr),
      weights_(packed == nullptr ? owned_.get() : packed->weights()) {
  if (packed != nullptr && packed->has_halves()) {
    weights_ = packed->weights(first_row == 0 ? 0 : 1);
  } else if (rows != tensor.ne[1]) {
    moemesh_weights* half = nullptr;
    check(moemesh_weights_slice(weights_, /*dim=*/1, first_row, first_row + rows, &half));
    owned_.reset(half);
    weights_ = half;
  }
}

}  // namespace moemesh::llama
