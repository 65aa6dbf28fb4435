#include "weights.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "os_memory.h"
#include "ranks.h"

namespace moemesh::llama {
namespace {

std::atomic<int64_t> bytes_packed{0};

moemesh_pack_options pack_options(int64_t layout) {
  moemesh_pack_options options = moemesh_pack_options_default();
  options.layout = layout;
  return options;
}

}  // namespace

Packing packing() {
  static const Packing chosen = [] {
    const char* value = std::getenv("MOEMESH_PACK");
    const std::string name = value == nullptr ? "auto" : value;
    if (name == "auto") return Packing::Auto;
    if (name == "off") return Packing::Off;
    if (name == "compact") return Packing::Compact;
    if (name == "fast") return Packing::Fast;
    throw std::runtime_error("MOEMESH_PACK must be auto, off, compact or fast; got '" + name + "'");
  }();
  return chosen;
}

bool can_be_weights(const ggml_tensor& tensor) {
  return tensor.op == GGML_OP_NONE && tensor.view_src == nullptr && tensor.ne[3] == 1 &&
         format_of(tensor.type) && ggml_is_contiguous(&tensor) && !ggml_is_empty(&tensor);
}

OwnedWeights borrow(const ggml_tensor& tensor) {
  moemesh_array array{};
  array.data = tensor.data;
  array.dtype = format_of(tensor.type).value();
  for (int dim = tensor.ne[2] > 1 ? 2 : 1; dim >= 0; --dim)
    array.shape[array.ndim++] = tensor.ne[dim];
  moemesh_weights* weights = nullptr;
  check(moemesh_weights_borrow(&array, nullptr, &weights));
  return OwnedWeights(weights);
}

int64_t Packed::layout_for(const ggml_tensor& tensor, int64_t model_bytes, int64_t held_bytes) {
  int64_t layout = packing() == Packing::Fast ? MOEMESH_LAYOUT_FAST : MOEMESH_LAYOUT_COMPACT;
  if (packing() != Packing::Auto) return layout;
  check(moemesh_weights_affordable_layout(borrow(tensor).get(), model_bytes, held_bytes, &layout));
  return layout;
}

int64_t Packed::bytes_for(const ggml_tensor& tensor, int64_t layout) {
  const moemesh_pack_options options = pack_options(layout);
  int64_t bytes = 0;
  check(moemesh_weights_packed_bytes(borrow(tensor).get(), &options, &bytes));
  return bytes;
}

Packed::Packed(const ggml_tensor& tensor, int64_t layout)
    : bytes_(bytes_for(tensor, layout)),
      extra_bytes_(bytes_ - bytes_for(tensor, MOEMESH_LAYOUT_COMPACT)),
      original_bytes_(ggml_nbytes(&tensor)) {
  const moemesh_pack_options options = pack_options(layout);
  const OwnedWeights original = borrow(tensor);
  moemesh_weights* packed = nullptr;
  check(tensor.data == nullptr ? moemesh_weights_reserve(original.get(), &options, &packed)
                               : moemesh_weights_pack(nullptr, original.get(), &options, &packed));
  weights_[0].reset(packed);
  bytes_packed += bytes_;
}

Packed::Packed(const ggml_tensor& tensor, OwnedWeights first, OwnedWeights second,
               const void* network)
    : weights_{std::move(first), std::move(second)},
      original_bytes_(ggml_nbytes(&tensor)),
      half_bytes_(tensor.nb[2] / 2),
      network_(network),
      is_spread_(true) {}

Packed::~Packed() { bytes_packed -= bytes_; }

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

void Packed::write(size_t offset, const void* bytes, size_t count) {
  if (is_damaged_) return;
  const auto write = [&] {
    const bool is_mapped = has_ranks() && is_mapped_file(bytes, count);
    for_each_part(offset, count,
                  [&](moemesh_weights* part, size_t place, size_t done, size_t step) {
                    check(moemesh_weights_write(nullptr, part, place,
                                                static_cast<const char*>(bytes) + done, step));
                    if (is_mapped) release_pages(bytes, done + step);
                  });
  };
  if (!succeeds("cannot pack weights", write)) is_damaged_ = true;
}

void Packed::read(size_t offset, void* bytes, size_t count) {
  const auto read = [&] {
    for_each_part(
        offset, count, [&](moemesh_weights* part, size_t place, size_t done, size_t step) {
          check(moemesh_weights_read(nullptr, part, place, static_cast<char*>(bytes) + done, step));
        });
  };
  if (!succeeds("cannot unpack weights", read)) is_damaged_ = true;
}

void Packed::fill(uint8_t byte) {
  std::array<uint8_t, size_t{64} << 10> bytes;
  bytes.fill(byte);
  for (size_t offset = 0; offset < original_bytes_; offset += bytes.size()) {
    write(offset, bytes.data(), std::min(bytes.size(), original_bytes_ - offset));
  }
}

moemesh_weights* Packed::weights(int half) const {
  if (is_damaged_) throw std::runtime_error("an earlier copy of these weights failed");
  return weights_.at(half).get();
}

int64_t Packed::total_bytes() { return bytes_packed; }

Weights::Weights(const ggml_tensor& tensor, const Packed* packed, int64_t first_row, int64_t rows)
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
