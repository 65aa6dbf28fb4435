// Vector instructions that move elements without computing on them.
#include <algorithm>
#include <cmath>

#include "emulator/vector_instruction.h"

namespace ascend_sim {
namespace {

constexpr int kSortCycles = 16;  // two records in a cycle

struct SortRecord {
  float key;
  uint32_t id;
};

SortRecord make_record(const Core& core, Lane key, Lane id, Site site) {
  const SortRecord record{moe_ascend::float_from(key.bits), id.bits};
  core.require(!std::isnan(record.key), Rule::kParameter, site,
               "a sort key is NaN, whose place in the order is not documented");
  return record;
}

bool comes_first(const SortRecord& a, const SortRecord& b) { return a.key > b.key; }

void write_records(VectorInstruction& instruction, const Local& target,
                   const std::vector<SortRecord>& records, uint64_t alignment) {
  Lanes lanes;
  for (const SortRecord& record : records) {
    lanes.push_back({moe_ascend::bits_of(record.key), false});
    lanes.push_back({record.id, false});
  }
  instruction.write({target}, dense(static_cast<int64_t>(lanes.size())), lanes, alignment);
}

}  // namespace

void broadcast(const Operand& target, const Local& source, int64_t repeats, Site site) {
  VectorInstruction instruction(site);
  instruction.require_type(source.type,
                           {Type::kFloat16, Type::kFloat32, Type::kInt32, Type::kUint32});
  const size_t in_block = kBlock / size_of(source.type);
  Lanes lanes;
  for (const Lane& lane : instruction.read({source}, dense(8 * repeats))) {
    lanes.insert(lanes.end(), in_block, lane);
  }
  instruction.write(target, {false, static_cast<int64_t>(8 * in_block), repeats}, lanes);
}

uint64_t gather_alternate(const Local& target, const Operand& source, int pattern, Extent extent,
                          Site site) {
  VectorInstruction instruction(site, 2);
  instruction.require_type(target.type, {Type::kFloat32, Type::kInt32, Type::kUint32});
  instruction.core().require_range("the emulated pattern", pattern, 1, 2, site);
  const Lanes lanes = instruction.read(source, extent);
  Lanes kept;
  for (size_t i = 0; i < lanes.size(); ++i) {
    const bool is_even = i % static_cast<size_t>(extent.lanes) % 2 == 0;
    if (is_even == (pattern == 1)) kept.push_back(lanes[i]);
  }
  instruction.write({target}, dense(static_cast<int64_t>(kept.size())), kept);
  return kept.size();
}

void gather(const Local& target, const Local& source, const Local& offsets, uint32_t base,
            int64_t count, Site site) {
  VectorInstruction instruction(site, 13);  // five elements in a cycle
  instruction.require_type(
      source.type, {Type::kFloat16, Type::kBfloat16, Type::kFloat32, Type::kInt32, Type::kUint32});
  require_aligned(instruction.core(), source, kBlock, site);
  Lanes lanes = instruction.read_defined({offsets}, dense(count));
  for (Lane& lane : lanes) {
    Local element = source;
    element.offset += uint64_t{base} + lane.bits;
    lane = instruction.read({element}, dense(1), nullptr, size_of(source.type)).front();
  }
  instruction.write({target}, dense(count), lanes);
}

void sort32(const Local& target, const Local& keys, const Local& ids, int64_t repeats, Site site) {
  VectorInstruction instruction(site, kSortCycles);
  instruction.require_type(keys.type, {Type::kFloat32});
  instruction.core().require_range("the repeat count", repeats, 1, 255, site);
  const Lanes key_lanes = instruction.read_defined({keys}, dense(32 * repeats), 128);
  const Lanes id_lanes = instruction.read_defined({ids}, dense(32 * repeats), 128);
  std::vector<SortRecord> records;
  for (size_t i = 0; i < key_lanes.size(); ++i) {
    records.push_back(make_record(instruction.core(), key_lanes[i], id_lanes[i], site));
  }
  for (auto run = records.begin(); run != records.end(); run += 32) {
    std::stable_sort(run, run + 32, comes_first);
  }
  write_records(instruction, target, records, 256);
}

void merge_sorted(const Local& target, const Local (&lists)[4], const uint16_t (&lengths)[4],
                  int valid, Site site) {
  VectorInstruction instruction(site, kSortCycles);
  const Core& core = instruction.core();
  instruction.require_type(target.type, {Type::kFloat32});
  core.require(valid == 3 || valid == 7 || valid == 15, Rule::kParameter, site,
               "validBit must be 3, 7 or 15");
  std::vector<SortRecord> records;
  for (int list = 0; valid >> list != 0; ++list) {
    core.require_range("a list's length", lengths[list], 1, 4095, site);
    const Lanes lanes =
        instruction.read_defined({lists[list]}, dense(int64_t{2} * lengths[list]), 8);
    for (size_t i = 0; i < lanes.size(); i += 2) {
      records.push_back(make_record(core, lanes[i], lanes[i + 1], site));
    }
    core.require(std::is_sorted(records.end() - lengths[list], records.end(), comes_first),
                 Rule::kParameter, site, "a list to merge is not sorted");
  }
  std::stable_sort(records.begin(), records.end(), comes_first);
  write_records(instruction, target, records, kBlock);
}

}  // namespace ascend_sim
