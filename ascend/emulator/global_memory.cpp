// GM: which instruction last wrote each byte, and which have read it since.
#include <algorithm>

#include "emulator/core.h"

namespace ascend_sim {
namespace {

using Segments = std::map<uint64_t, Segment>;

// Returns the first segment that starts at or after `offset`, cutting one that spans it.
Segments::iterator cut_at(Segments& segments, uint64_t offset) {
  const auto next = segments.lower_bound(offset);
  if (next == segments.begin()) return next;
  Segment& before = std::prev(next)->second;
  if (before.end <= offset) return next;
  const auto tail = segments.emplace_hint(next, offset, before);
  before.end = offset;
  return tail;
}

void require_ordered(const Core& core, const Instruction& by, const Instruction& earlier,
                     const char* earlier_kind, const Region& region, uint64_t offset) {
  if (core.is_after(by.pipe, earlier.agent, earlier.time)) return;
  const Core& other = *core.chip->cores[earlier.agent / kPipes];
  core.fail(&other == &core ? Rule::kPipeHazard : Rule::kCoreRace, by.site,
            "this access to byte " + std::to_string(offset) + " of " + region.name +
                " is not ordered after the " + earlier_kind + " by " + other.name() + " (" +
                name_of(earlier.pipe) + ") at " + text_of(earlier.site));
}

void note_read(const Core& core, const Instruction& by, Region& region, uint64_t begin,
               uint64_t end) {
  cut_at(region.written, end);
  auto it = cut_at(region.written, begin);
  for (uint64_t offset = begin; offset < end; offset = it->second.end, ++it) {
    if (it == region.written.end() || it->first != offset) {
      core.fail(Rule::kUninitialized, by.site,
                "byte " + std::to_string(offset) + " of " + region.name + " has not been written");
    }
    Segment& segment = it->second;
    require_ordered(core, by, segment.write, "write", region, offset);
    // The line may have been cached at any time before, by a read of its neighbours for one.
    if (by.pipe == Pipe::kScalar &&
        core.known_at_invalidation[segment.write.agent] < segment.write.time) {
      core.fail(
          Rule::kStaleCache, by.site,
          "the scalar cache was not invalidated after the write at " + text_of(segment.write.site));
    }
    const auto same =
        std::find_if(segment.reads.begin(), segment.reads.end(),
                     [&by](const Instruction& read) { return read.agent == by.agent; });
    if (same == segment.reads.end()) {
      segment.reads.push_back(by);
    } else {
      *same = by;
    }
  }
}

void note_write(const Core& core, const Instruction& by, Region& region, uint64_t begin,
                uint64_t end) {
  cut_at(region.written, end);
  auto it = cut_at(region.written, begin);
  while (it != region.written.end() && it->first < end) {
    require_ordered(core, by, it->second.write, "write", region, it->first);
    for (const Instruction& read : it->second.reads) {
      require_ordered(core, by, read, "read", region, it->first);
    }
    it = region.written.erase(it);
  }
  region.written.emplace_hint(it, begin, Segment{end, by, {}});
}

}  // namespace

Global locate(const void* address) {
  const std::vector<Region>& regions = this_core().chip->regions;
  // Inputs may be views of one array, so take the one that reaches furthest from the address.
  Global found;
  uint64_t furthest = 0;
  for (size_t i = 0; i < regions.size(); ++i) {
    const uint64_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(regions[i].data);
    if (offset >= regions[i].bytes || regions[i].bytes - offset <= furthest) continue;
    found = {static_cast<int>(i), offset};
    furthest = regions[i].bytes - offset;
  }
  return found;
}

uint8_t* touch(Core& core, const Instruction& by, Access access, Global at, uint64_t bytes) {
  core.require(at.region >= 0, Rule::kBounds, by.site, "the address is in no tensor of the launch");
  Region& region = core.chip->regions[static_cast<size_t>(at.region)];
  if (at.offset > region.bytes || bytes > region.bytes - at.offset) {
    core.fail(Rule::kBounds, by.site,
              std::to_string(bytes) + " bytes at offset " + std::to_string(at.offset) +
                  " pass the end of " + region.name + ", of " + std::to_string(region.bytes));
  }
  core.moved_bytes[static_cast<size_t>(at.region)] += bytes;
  if (region.kind == Region::Kind::kInput) {
    if (access == Access::kWrite) core.fail(Rule::kBounds, by.site, region.name + " is an input");
  } else {
    const std::lock_guard<std::mutex> lock(core.chip->mutex);
    (access == Access::kWrite ? note_write : note_read)(core, by, region, at.offset,
                                                        at.offset + bytes);
  }
  return region.data + at.offset;
}

void check_regions_apart(const Chip& chip) {
  const auto start_of = [](const Region& region) {
    return reinterpret_cast<uintptr_t>(region.data);
  };
  for (const Region& written : chip.regions) {
    if (written.kind == Region::Kind::kInput) continue;
    for (const Region& other : chip.regions) {
      const uintptr_t end =
          std::min(start_of(written) + written.bytes, start_of(other) + other.bytes);
      if (&other == &written || std::max(start_of(written), start_of(other)) >= end) continue;
      throw Fault(Rule::kOverlap, "overlap: " + written.name + " shares memory with " + other.name);
    }
  }
}

void check_outputs_written(const Chip& chip) {
  for (const Region& region : chip.regions) {
    if (region.kind != Region::Kind::kOutput) continue;
    uint64_t covered = 0;
    for (const auto& [begin, segment] : region.written) {
      if (begin == covered) covered = segment.end;
    }
    if (covered == region.bytes) continue;
    throw Fault(Rule::kUninitialized, "uninitialised: no core wrote byte " +
                                          std::to_string(covered) + " of " + region.name);
  }
}

}  // namespace ascend_sim
