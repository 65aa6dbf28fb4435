#include "workers/scratch.h"

#include <algorithm>
#include <bit>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "core/check.h"
#include "core/memory.h"

namespace moemesh::workers {
namespace {

// Untouched pages cost nothing, and generous blocks serve other routing or a few more tokens too.
constexpr int64_t kLeastBlockBytes = 64 << 10;
// How many buffers a task holds at once depends on its number of tokens, and so on the routing.
constexpr size_t kLeastBlocks = 16;
constexpr int64_t kBlockStepBytes = 1 << 20;

int64_t generous(int64_t bytes) {
  if (bytes > kBlockStepBytes) return round_up(bytes, kBlockStepBytes);
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kLeastBlockBytes)));
}

}  // namespace

Tensor Scratch::Frame::tensor(const Dims& shape, DType dtype) {
  const Storage storage{dtype};
  storage.check(shape);
  return Tensor::view(take(storage.value_bytes(shape)), shape, dtype);
}

std::byte* Scratch::take(int64_t bytes) {
  while (blocks_.size() < kLeastBlocks) grow(blocks_.size(), kLeastBlockBytes);
  if (in_use_ == blocks_.size() || bytes > blocks_[in_use_].bytes) grow(in_use_, generous(bytes));
  const Block& block = blocks_[in_use_++];
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(block.memory.get(), bytes);
  if (block.bytes <= kBlockStepBytes) {
    ASAN_POISON_MEMORY_REGION(block.memory.get() + bytes, block.bytes - bytes);
  }
#endif
  return block.memory.get();
}

void Scratch::grow(size_t index, int64_t bytes) {
  if (index >= blocks_.size()) blocks_.resize(index + 1);
  // The old block goes first, so that the two are never held together.
  total_bytes_ -= std::max<int64_t>(std::exchange(blocks_[index], {}).bytes, 0);
  blocks_[index] = {allocate_host(bytes, "scratch memory"), bytes};
  total_bytes_ += bytes;
  grown_ = true;
}

void Scratch::grow_like(const Scratch& other) {
  for (size_t index = 0; index < other.blocks_.size(); ++index) {
    const int64_t bytes = other.blocks_[index].bytes;
    if (bytes > (index < blocks_.size() ? blocks_[index].bytes : -1)) grow(index, bytes);
  }
}

bool Scratch::has_grown() { return grown_ && std::exchange(grown_, false); }

void Scratch::trim() {
  if (total_bytes_ > kMostKeptBytes) *this = {};
}

}  // namespace moemesh::workers
