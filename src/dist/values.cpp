#include "dist/values.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/formats.h"
#include "core/views.h"
#include "dist/key.h"

namespace moemesh::dist {
namespace {

constexpr int64_t kSamples = 64;
constexpr int64_t kSampleBytes = 16;

uint64_t mix_bytes(uint64_t hash, const std::byte* data, int64_t count) {
  // Several chains at once hide the latency of each.
  std::array<uint64_t, 8> lanes{};
  constexpr auto kStep = static_cast<int64_t>(sizeof lanes);
  const bool is_long = count >= kStep;
  for (; count >= kStep; count -= kStep) {
#pragma GCC unroll 8
    for (uint64_t& lane : lanes) {
      uint64_t word = 0;
      std::memcpy(&word, data, sizeof word);
      lane = mix(lane + 1, word);
      data += sizeof word;
    }
  }
  for (size_t lane = 0; is_long && lane < lanes.size(); ++lane) hash = mix(hash + 1, lanes[lane]);
  for (int64_t done = 0; done < count; done += 8) {
    uint64_t word = 0;
    std::memcpy(&word, data + done, std::min<int64_t>(count - done, 8));
    hash = mix(hash + 1, word);
  }
  return hash;
}

/// Spread evenly along the first dim, which counts tokens or experts, and at random along the rest.
uint64_t mix_samples(uint64_t hash, const Tensor& view, int64_t samples) {
  const Dims cells = view.storage().cells(view.dims());
  const Dims& strides = view.byte_strides();
  const int64_t cell_bytes = view.storage().cell_bytes();
  const std::byte* first = view.bytes();
  const int64_t run = std::clamp<int64_t>(kSampleBytes / cell_bytes, 1, cells.back());
  uint64_t random = 1;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const std::byte* cell = first;
    for (size_t dim = 0; dim < cells.size(); ++dim) {
      const int64_t places = dim + 1 == cells.size() ? cells[dim] - run + 1 : cells[dim];
      random = mix(random, 1);
      const auto scattered = static_cast<int64_t>((random >> 40) * places >> 24);
      cell += strides[dim] * (dim == 0 ? places * (2 * sample + 1) / (2 * samples) : scattered);
    }
    for (int64_t step = 0; step < run; ++step) {
      hash = mix_bytes(hash, cell + step * strides.back(), std::min(cell_bytes, 8 * kSampleBytes));
    }
  }
  return hash;
}

uint64_t mix_values(uint64_t hash, const Tensor& array, int64_t samples) {
  if (array.is_list()) {
    if (samples == 0) return mix_values(hash, array.clone(), 0);
    const int64_t each = std::max<int64_t>(samples / array.size(0), 1);
    for (const Tensor& part : array.parts()) hash = mix_values(hash, part, each);
    return hash;
  }
  const auto add = [&](const Tensor& view) {
    if (view.numel() == 0 || view.bytes() == nullptr) return;
    if (samples > 0 && view.ndim() > 0) {
      hash = mix_samples(hash, view, samples);
    } else {
      // Panels never count as contiguous.
      const bool is_dense =
          view.storage().is_packed() &&
          spanned_bytes(view) == std::pair{int64_t{0}, view.storage().value_bytes(view.dims())};
      const Tensor dense = is_dense ? view : view.contiguous();
      hash = mix_bytes(hash, dense.bytes(), dense.storage().value_bytes(dense.dims()));
    }
  };
  add(array);
  for_each_side(array, add);
  return hash;
}

}  // namespace

uint64_t fingerprint_values(const Tensor& array, int64_t in_full_up_to) {
  if (!array.defined() || array.numel() == 0 || array.device() != Device{}) return 0;
  return mix_values(0, array, array.nbytes() <= in_full_up_to ? 0 : kSamples);
}

uint64_t fingerprint_if_exact(const Tensor& array, int64_t in_full_up_to) {
  const bool may_be_rounded = is_float(array.dtype()) && !array.storage().is_packed();
  return may_be_rounded ? 0 : fingerprint_values(array, in_full_up_to);
}

}  // namespace moemesh::dist
