#include "dist/values.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/formats.h"
#include "core/half.h"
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
template <class Visit>
void for_each_sample(const Tensor& view, int64_t samples, Visit visit) {
  const Dims cells = view.storage().cells(view.shape());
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
    for (int64_t step = 0; step < run; ++step) visit(cell + step * strides.back());
  }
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
      const int64_t bytes = std::min(view.storage().cell_bytes(), 8 * kSampleBytes);
      for_each_sample(view, samples, [&](auto* cell) { hash = mix_bytes(hash, cell, bytes); });
    } else {
      // Panels never count as contiguous.
      const bool is_dense =
          view.storage().is_packed() &&
          spanned_bytes(view) == std::pair{int64_t{0}, view.storage().value_bytes(view.shape())};
      const Tensor dense = is_dense ? view : view.contiguous();
      hash = mix_bytes(hash, dense.bytes(), dense.storage().value_bytes(dense.shape()));
    }
  };
  add(array);
  for_each_side(array, add);
  return hash;
}

template <class Value>
Value value_at(const std::byte* cell) {
  Value value;
  std::memcpy(&value, cell, sizeof value);
  return value;
}

double float_at(const std::byte* cell, DType dtype) {
  if (dtype == DType::Float32) return value_at<float>(cell);
  const auto bits = value_at<uint16_t>(cell);
  return dtype == DType::Float16 ? float16_to_float(bits) : bfloat16_to_float(bits);
}

Sketch sketch_of(const Tensor& array) {
  Sketch sketch{.arrays = 1};
  std::array<double, sketch.sums.size() - 1> sums{};
  double squares = 0;
  uint64_t random = 1;
  const auto add = [&, dtype = array.dtype()](const std::byte* cell) {
    const double value = float_at(cell, dtype);
    random = random * 0x9e3779b97f4a7c15 + 1;
    if (!std::isfinite(value)) return;
    sums[(random >> 32) * sums.size() >> 32] += (random >> 31 & 1) != 0 ? value : -value;
    squares += value * value;
  };
  for (const Tensor& part : array.is_list() ? std::span(array.parts()) : std::span(&array, 1)) {
    if (part.is_list() || part.bytes() == nullptr) continue;
    const int64_t samples = array.is_list() ? ceil_div(kSamples, array.size(0)) : kSamples;
    for_each_sample(part.ndim() == 0 ? part.unsqueeze(0) : part, samples, add);
  }
  if (squares == 0) return sketch;
  const double length = std::sqrt(squares);
  std::ranges::transform(sums, sketch.sums.begin(), [&](double sum) { return sum / length; });
  sketch.sums.back() = static_cast<float>(std::log(length));
  return sketch;
}

}  // namespace

uint64_t fingerprint_values(const Tensor& array, int64_t in_full_up_to) {
  if (!array.defined() || array.numel() == 0 || array.device() != Device{}) return 0;
  return mix_values(0, array, array.nbytes() <= in_full_up_to ? 0 : kSamples);
}

Lineage lineage_of(std::string_view op, const Tensor& array, int64_t in_full_up_to) {
  if (!is_float(array.dtype()) || array.storage().is_packed()) {
    return {op, fingerprint_values(array, in_full_up_to)};
  }
  return {op, 0, array.numel() > 0 && array.device() == Device{} ? sketch_of(array) : Sketch{}};
}

}  // namespace moemesh::dist
