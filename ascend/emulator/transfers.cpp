// DMA between GM and UB, and the scalar unit's reads and writes.
#include "emulator/core.h"

namespace ascend_sim {
namespace {

// Returns the bytes that one block of the transfer takes in UB.
uint64_t check_transfer(const Core& core, const Local& local, const Transfer& transfer, Site site) {
  require_aligned(core, local, kBlock, site);
  core.require_range("blockCount", transfer.blocks, 1, 4095, site);
  core.require_range("blockLen", transfer.block_bytes, 1, 2097151, site);
  core.require(transfer.block_bytes % size_of(local.type) == 0, Rule::kAlignment, site,
               "blockLen is not a whole number of elements");
  return (transfer.block_bytes + kBlock - 1) / kBlock * kBlock;
}

}  // namespace

void copy_in(const Local& target, Global source, const Transfer& transfer, Site site) {
  Core& core = vector_core(site);
  const uint64_t padded = check_transfer(core, target, transfer, site);
  const Instruction copy = core.issue(Pipe::kLoad, site);
  const uint64_t bytes = transfer.block_bytes;
  Local to = target;
  for (uint32_t i = 0; i < transfer.blocks; ++i) {
    const uint8_t* from = touch(core, copy, Access::kRead, source, bytes);
    const uint64_t address = touch(core, copy, Access::kWrite, to, padded);
    std::memset(&core.ub.data[address], 0xff, padded);
    std::memcpy(&core.ub.data[address], from, bytes);
    std::memset(&core.ub.undefined[address], 1, padded);
    std::memset(&core.ub.undefined[address], 0, bytes);
    source.offset += bytes + transfer.global_gap;
    to.offset += padded + transfer.local_gap * kBlock;
  }
}

void copy_out(Global target, const Local& source, const Transfer& transfer, Site site) {
  Core& core = vector_core(site);
  const uint64_t padded = check_transfer(core, source, transfer, site);
  const Instruction copy = core.issue(Pipe::kStore, site);
  const uint64_t bytes = transfer.block_bytes;
  Local from = source;
  for (uint32_t i = 0; i < transfer.blocks; ++i) {
    const uint64_t address = touch(core, copy, Access::kRead, from, bytes);
    require_defined(core, address, bytes, site);
    std::memcpy(touch(core, copy, Access::kWrite, target, bytes), &core.ub.data[address], bytes);
    target.offset += bytes + transfer.global_gap;
    from.offset += padded + transfer.local_gap * kBlock;
  }
}

void read_scalar(void* value, const Local& source, Site site) {
  Core& core = vector_core(site);
  const size_t bytes = size_of(source.type);
  const uint64_t address =
      touch(core, core.issue(Pipe::kScalar, site), Access::kRead, source, bytes);
  require_defined(core, address, bytes, site);
  std::memcpy(value, &core.ub.data[address], bytes);
}

void write_scalar(const Local& target, const void* value, Site site) {
  Core& core = vector_core(site);
  const size_t bytes = size_of(target.type);
  const uint64_t address =
      touch(core, core.issue(Pipe::kScalar, site), Access::kWrite, target, bytes);
  std::memcpy(&core.ub.data[address], value, bytes);
  std::memset(&core.ub.undefined[address], 0, bytes);
}

void read_scalar(void* value, Global source, size_t bytes, Site site) {
  Core& core = this_core();
  std::memcpy(value, touch(core, core.issue(Pipe::kScalar, site), Access::kRead, source, bytes),
              bytes);
}

void invalidate_scalar_cache(Site site) {
  Core& core = this_core();
  if (keeps_sync(core, site)) core.known_at_invalidation = core.known[index_of(Pipe::kScalar)];
}

}  // namespace ascend_sim
