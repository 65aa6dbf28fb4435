#include "dist/values.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/context.h"
#include "core/views.h"
#include "dist/key.h"

namespace moemesh::dist {
namespace {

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

uint64_t mix_stretch(uint64_t hash, const Tensor& stretch) {
  const auto add = [&](const Tensor& view) {
    if (view.numel() == 0 || view.bytes() == nullptr) return;
    // Panels never count as contiguous.
    const bool is_dense =
        view.storage().is_packed() &&
        spanned_bytes(view) == std::pair{int64_t{0}, view.storage().value_bytes(view.shape())};
    const Tensor dense = is_dense ? view : view.contiguous();
    hash = mix_bytes(hash, dense.bytes(), dense.storage().value_bytes(dense.shape()));
  };
  const Tensor on_host = joined(stretch.to(Device{}));
  add(on_host);
  for_each_side(on_host, add);
  return hash;
}

/// Goes in stretches that follow from the shape and the storage alone, so that what must be copied
/// or paged in stays small.
uint64_t mix_values(uint64_t hash, const Tensor& array,
                    const std::function<void(const Tensor&)>& on_read) {
  constexpr int64_t kStretchBytes = 4 << 20;
  const int uncut_dims = array.storage().is_plain() ? 1 : 2;
  if (array.nbytes() <= kStretchBytes || array.ndim() <= uncut_dims) {
    hash = mix_stretch(hash, array);
    if (on_read) on_read(array);
    return hash;
  }
  const int64_t count = array.size(0);
  const int64_t step = kStretchBytes / std::max<int64_t>(array.nbytes() / count, 1);
  for (int64_t begin = 0; begin < count; begin += std::max<int64_t>(step, 1)) {
    check_interrupt();
    const Tensor part =
        step <= 1 ? array.select(0, begin) : array.slice(0, begin, std::min(begin + step, count));
    hash = mix_values(hash, part, on_read);
  }
  return hash;
}

}  // namespace

uint64_t fingerprint_values(const Tensor& array,
                            const std::function<void(const Tensor&)>& on_read) {
  return array.numel() == 0 ? 0 : mix_values(0, array, on_read);
}

}  // namespace moemesh::dist
