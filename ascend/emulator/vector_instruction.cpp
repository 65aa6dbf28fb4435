#include "emulator/vector_instruction.h"

#include <algorithm>

namespace ascend_sim {
namespace {

constexpr uint64_t kRepeatBytes = 256;

bool coincide(const Operand& a, const Operand& b) {
  return a.at.buffer == b.at.buffer && a.at.offset == b.at.offset &&
         size_of(a.at.type) == size_of(b.at.type) && a.block_stride == b.block_stride &&
         a.repeat_stride == b.repeat_stride;
}

// Calls `use` with a value of the unsigned type as wide as `type`.
template <typename Use>
void with_word(Type type, Use use) {
  if (size_of(type) == 4) {
    use(uint32_t{});
  } else if (size_of(type) == 2) {
    use(uint16_t{});
  } else {
    use(uint8_t{});
  }
}

}  // namespace

void VectorInstruction::require_type(Type type, std::initializer_list<Type> supported) const {
  if (std::count(supported.begin(), supported.end(), type) != 0) return;
  core_.fail(Rule::kDtype, instruction_.site,
             std::string("the instruction does not take ") + name_of(type));
}

// Visits the operand's contiguous stretches in lane order, as (UB address, lanes).
template <typename Visit>
void VectorInstruction::for_each_run(const Operand& operand, Extent extent, Access access,
                                     uint64_t alignment, Visit visit) {
  const Site site = instruction_.site;
  const uint64_t size = size_of(operand.at.type);
  require_aligned(core_, operand.at, alignment, site);
  if (extent.counted) {
    core_.require_range("the count", extent.lanes, 1, INT32_MAX, site);
  } else {
    core_.require_range("the mask", extent.lanes, 1, static_cast<int64_t>(kRepeatBytes / size),
                        site);
    core_.require_range("the repeat count", extent.repeats, 1, 255, site);
    core_.require(access != Access::kWrite || operand.block_stride != 0, Rule::kParameter, site,
                  "the target's block stride is 0");
  }
  const auto lanes = static_cast<uint64_t>(extent.lanes);
  repeats_ = std::max(repeats_, (lanes * size + kRepeatBytes - 1) / kRepeatBytes *
                                    static_cast<uint64_t>(extent.repeats));
  const uint64_t run = operand.block_stride == 1 ? lanes : kBlock / size;
  for (uint64_t repeat = 0; repeat < static_cast<uint64_t>(extent.repeats); ++repeat) {
    Local at = operand.at;
    at.offset += repeat * operand.repeat_stride * kBlock;
    for (uint64_t lane = 0; lane < lanes; lane += run) {
      const uint64_t count = std::min(run, lanes - lane);
      visit(touch(core_, instruction_, access, at, count * size), count);
      at.offset += operand.block_stride * kBlock;
    }
  }
}

Lanes VectorInstruction::read(const Operand& source, Extent extent, const Operand* in_place,
                              uint64_t alignment) {
  const bool is_target = in_place != nullptr && coincide(source, *in_place);
  Lanes lanes;
  lanes.reserve(
      static_cast<size_t>(std::clamp<int64_t>(extent.lanes * extent.repeats, 0, 1 << 17)));
  for_each_run(source, extent, is_target ? Access::kPeek : Access::kRead, alignment,
               [&](uint64_t address, uint64_t count) {
                 lanes.resize(lanes.size() + count);
                 Lane* lane = &lanes[lanes.size() - count];
                 const uint8_t* data = &core_.ub.data[address];
                 const uint8_t* undefined = &core_.ub.undefined[address];
                 with_word(source.at.type, [&](auto word) {
                   for (uint64_t i = 0; i < count; ++i) {
                     std::memcpy(&word, data + i * sizeof word, sizeof word);
                     lane[i].bits = word;
                     std::memcpy(&word, undefined + i * sizeof word, sizeof word);
                     lane[i].undefined = word != 0;
                   }
                 });
               });
  return lanes;
}

Lanes VectorInstruction::read_defined(const Operand& source, Extent extent, uint64_t alignment) {
  Lanes lanes = read(source, extent, nullptr, alignment);
  core_.require(
      std::none_of(lanes.begin(), lanes.end(), [](const Lane& lane) { return lane.undefined; }),
      Rule::kUninitialized, instruction_.site,
      "an operand was never written, or was computed from bytes never written");
  return lanes;
}

void VectorInstruction::write(const Operand& target, Extent extent, const Lanes& lanes,
                              uint64_t alignment) {
  const Lane* lane = lanes.data();
  for_each_run(target, extent, Access::kWrite, alignment, [&](uint64_t address, uint64_t count) {
    uint8_t* data = &core_.ub.data[address];
    uint8_t* undefined = &core_.ub.undefined[address];
    with_word(target.at.type, [&](auto word) {
      for (uint64_t i = 0; i < count; ++i) {
        word = static_cast<decltype(word)>(lane[i].bits);
        std::memcpy(data + i * sizeof word, &word, sizeof word);
        std::memset(undefined + i * sizeof word, lane[i].undefined ? 1 : 0, sizeof word);
      }
    });
    lane += count;
  });
  core_.report.vector_cycles += repeats_ * static_cast<uint64_t>(cycles_);
}

}  // namespace ascend_sim
