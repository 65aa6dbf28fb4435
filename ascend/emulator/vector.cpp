// The vector unit's arithmetic.
#include <algorithm>
#include <cmath>

#include "emulator/vector_instruction.h"

namespace ascend_sim {
namespace {

using moe_ascend::bits_of;
using moe_ascend::decode;
using moe_ascend::decode_float16;
using moe_ascend::encode;
using moe_ascend::float_from;

void require_support(const VectorInstruction& instruction, Op op, Type type) {
  if (op == Op::kShiftLeft || op == Op::kShiftRight) {
    instruction.require_type(type, {Type::kUint32});
  } else if (op == Op::kAnd || op == Op::kOr || (op == Op::kSub && type == Type::kInt16)) {
    instruction.require_type(type, {Type::kInt16});
  } else if (op == Op::kDiv || op == Op::kExp || op == Op::kSqrt || op == Op::kAbs) {
    instruction.require_type(type, {Type::kFloat16, Type::kFloat32});
  } else {
    instruction.require_type(type, {Type::kFloat16, Type::kFloat32, Type::kInt32});
  }
}

// Max and Min pass NaN on, which is the harder case for a kernel that must get rid of it.
float apply_to_floats(Op op, float a, float b) {
  switch (op) {
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
      return a * b;
    case Op::kDiv:
      return a / b;
    case Op::kMax:
      return std::isnan(b) ? b : std::max(a, b);
    case Op::kMin:
      return std::isnan(b) ? b : std::min(a, b);
    case Op::kExp:
      return std::exp(a);
    case Op::kSqrt:
      return std::sqrt(a);
    default:
      return std::fabs(a);
  }
}

uint32_t apply_to_integers(Op op, uint32_t a, uint32_t b) {
  const bool less = static_cast<int32_t>(a) < static_cast<int32_t>(b);
  switch (op) {
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
      return a * b;
    case Op::kMax:
      return less ? b : a;
    case Op::kMin:
      return less ? a : b;
    case Op::kAnd:
      return a & b;
    case Op::kOr:
      return a | b;
    case Op::kShiftLeft:
      return b < 32 ? a << b : 0;
    default:
      return b < 32 ? a >> b : 0;
  }
}

Lane apply(Op op, Type type, Lane a, Lane b) {
  const bool integer = type == Type::kInt32 || type == Type::kUint32 || type == Type::kInt16;
  return {integer ? apply_to_integers(op, a.bits, b.bits)
                  : encode(type, apply_to_floats(op, decode(type, a.bits), decode(type, b.bits))),
          a.undefined || b.undefined};
}

// Of the 910B's casts, those that the kernels use.
void require_cast(const Core& core, Type to, Type from, bool rounds, Site site) {
  const auto is_half = [](Type type) { return type == Type::kFloat16 || type == Type::kBfloat16; };
  const bool widens =
      (to == Type::kFloat32 && is_half(from)) || (to == Type::kFloat16 && from == Type::kInt8);
  core.require(widens || (is_half(to) && from == Type::kFloat32) ||
                   (to == Type::kFloat32 && from == Type::kInt32) ||
                   (to == Type::kInt8 && from == Type::kFloat16),
               Rule::kDtype, site,
               "a cast goes between a 16-bit float and float32, from int32 to float32, from "
               "float16 to int8, or from int8 to float16");
  core.require(widens ? !rounds : rounds || to != Type::kBfloat16, Rule::kDtype, site,
               "widening takes CAST_NONE, and narrowing to bfloat16 takes CAST_RINT");
}

float saturated(float value, float lowest, float largest) {
  return std::isnan(value) ? 0 : std::clamp(value, lowest, largest);
}

float value_of(Type type, uint32_t bits) {
  if (type == Type::kInt32) return static_cast<float>(static_cast<int32_t>(bits));
  return type == Type::kInt8 ? static_cast<int8_t>(bits) : decode(type, bits);
}

// Leaves one result for each `width` lanes. Neighbours are combined first.
Lanes reduced(Op op, Type type, Lanes lanes, size_t width) {
  Lanes results;
  for (size_t first = 0; first < lanes.size(); first += width) {
    Lane* row = &lanes[first];
    for (size_t gap = 1; gap < width; gap *= 2) {
      for (size_t i = 0; i + gap < width; i += 2 * gap) {
        row[i] = apply(op, type, row[i], row[i + gap]);
      }
    }
    results.push_back(row[0]);
  }
  return results;
}

int cycles_of(Op op) { return op == Op::kDiv || op == Op::kExp || op == Op::kSqrt ? 2 : 1; }

void require_whole_repeats(const Core& core, Type type, int64_t count, Site site) {
  core.require(static_cast<size_t>(count) * size_of(type) % 256 == 0, Rule::kAlignment, site,
               "the count must span a multiple of 256 bytes");
}

}  // namespace

void unary(Op op, const Operand& target, const Operand& a, Extent extent, Site site) {
  with_scalar(op, target, a, 0, extent, site);
}

void with_scalar(Op op, const Operand& target, const Operand& a, uint32_t scalar, Extent extent,
                 Site site) {
  VectorInstruction instruction(site, cycles_of(op));
  require_support(instruction, op, a.at.type);
  Lanes lanes = instruction.read(a, extent, &target);
  for (Lane& lane : lanes) lane = apply(op, a.at.type, lane, {scalar, false});
  instruction.write(target, extent, lanes);
}

void binary(Op op, const Operand& target, const Operand& a, const Operand& b, Extent extent,
            Site site) {
  VectorInstruction instruction(site, cycles_of(op));
  require_support(instruction, op, a.at.type);
  Lanes lanes = instruction.read(a, extent, &target);
  const Lanes others = instruction.read(b, extent, &target);
  for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = apply(op, a.at.type, lanes[i], others[i]);
  instruction.write(target, extent, lanes);
}

void axpy(const Local& target, const Local& source, uint32_t scalar, int64_t count, Site site) {
  VectorInstruction instruction(site);
  const Type type = source.type;
  instruction.require_type(type, {Type::kFloat16, Type::kFloat32});
  const Operand sums{target};
  Lanes lanes = instruction.read(sums, dense(count), &sums);
  const Lanes terms = instruction.read({source}, dense(count));
  for (size_t i = 0; i < lanes.size(); ++i) {
    lanes[i] = apply(Op::kAdd, type, lanes[i], apply(Op::kMul, type, terms[i], {scalar, false}));
  }
  instruction.write(sums, dense(count), lanes);
}

// The product is not rounded to float16: see the example in the vendor's page on MulAddDst.
void multiply_add(const Operand& sums, const Operand& a, const Operand& b, Extent extent,
                  Site site) {
  VectorInstruction instruction(site, 2);
  Lanes lanes = instruction.read(sums, extent, &sums);
  const Lanes left = instruction.read(a, extent);
  const Lanes right = instruction.read(b, extent);
  for (size_t i = 0; i < lanes.size(); ++i) {
    const float product = decode_float16(left[i].bits) * decode_float16(right[i].bits);
    lanes[i] = {bits_of(float_from(lanes[i].bits) + product),
                lanes[i].undefined || left[i].undefined || right[i].undefined};
  }
  instruction.write(sums, extent, lanes);
}

void duplicate(const Local& target, uint32_t bits, int64_t count, Site site) {
  VectorInstruction instruction(site);
  instruction.require_type(target.type, {Type::kInt16, Type::kFloat16, Type::kBfloat16,
                                         Type::kFloat32, Type::kInt32, Type::kUint32});
  instruction.core().require_range("the count", count, 1, 1 << 20, site);
  instruction.write({target}, dense(count), Lanes(static_cast<size_t>(count), {bits, false}));
}

void create_index(const Local& target, int32_t first, int64_t count, Site site) {
  // The vendor's version seeds the first block from the scalar unit, and orders that itself.
  Core& core = vector_core(site);
  core.require_range("the count", count, 1, 1 << 20, site);
  write_scalar(target, &first, site);
  core.learn(Pipe::kVector, core.drained(Pipe::kScalar));

  VectorInstruction instruction(site);
  Lanes lanes(static_cast<size_t>(count));
  auto value = static_cast<uint32_t>(first);
  for (Lane& lane : lanes) lane = {value++, false};
  instruction.write({target}, dense(count), lanes);
}

void cast(const Local& target, const Local& source, bool rounds, int64_t count, Site site) {
  constexpr float kLargestHalf = 65504.0f;
  VectorInstruction instruction(site);
  const Core& core = instruction.core();
  require_cast(core, target.type, source.type, rounds, site);
  const Operand result{target};
  Lanes lanes = instruction.read({source}, dense(count), &result);
  for (Lane& lane : lanes) {
    float value = value_of(source.type, lane.bits);
    if (target.type == Type::kInt8) {
      lane.bits = static_cast<uint32_t>(std::lrint(saturated(value, INT8_MIN, INT8_MAX)));
      continue;
    }
    if (target.type == Type::kFloat16 && !core.ieee_overflow) {
      value = saturated(value, -kLargestHalf, kLargestHalf);
    }
    lane.bits = encode(target.type, value);
  }
  instruction.write(result, dense(count), lanes);
}

void cast_nibbles(const Local& target, const Local& source, bool rounds, int64_t count, Site site) {
  VectorInstruction instruction(site);
  instruction.core().require(!rounds, Rule::kDtype, site, "widening takes CAST_NONE");
  instruction.core().require(count % 2 == 0, Rule::kParameter, site, "the count of int4 is odd");
  std::array<uint32_t, 16> halves{};
  for (size_t nibble = 0; nibble < halves.size(); ++nibble) {
    halves[nibble] = encode(Type::kFloat16, static_cast<float>(nibble ^ 8U) - 8);
  }
  const Lanes bytes = instruction.read({source}, dense(count / 2));
  Lanes lanes(2 * bytes.size());
  for (size_t i = 0; i < lanes.size(); ++i) {
    lanes[i] = {halves[bytes[i / 2].bits >> (i % 2 * 4) & 15U], bytes[i / 2].undefined};
  }
  instruction.write({target}, dense(count), lanes);
}

void compare_equal(const Local& bits, const Local& a, const Local& b, int64_t count, Site site) {
  VectorInstruction instruction(site);
  instruction.require_type(a.type, {Type::kFloat16, Type::kFloat32});
  require_whole_repeats(instruction.core(), a.type, count, site);
  const Lanes left = instruction.read_defined({a}, dense(count));
  const Lanes right = instruction.read_defined({b}, dense(count));
  Lanes bytes(left.size() / 8);
  for (size_t i = 0; i < left.size(); ++i) {
    if (decode(a.type, left[i].bits) == decode(a.type, right[i].bits)) {
      bytes[i / 8].bits |= 1U << (i % 8);
    }
  }
  instruction.write({bits}, dense(count / 8), bytes);
}

void select(const Local& target, const Local& bits, const Local& a, uint32_t otherwise,
            int64_t count, Site site) {
  VectorInstruction instruction(site);
  instruction.require_type(a.type, {Type::kFloat16, Type::kFloat32});
  const Operand result{target};
  Lanes lanes = instruction.read({a}, dense(count), &result);
  const Lanes bytes = instruction.read_defined({bits}, dense((count + 7) / 8));
  for (size_t i = 0; i < lanes.size(); ++i) {
    if ((bytes[i / 8].bits >> (i % 8) & 1U) == 0) lanes[i] = {otherwise, false};
  }
  instruction.write(result, dense(count), lanes);
}

void reduce_repeats(Op op, const Local& target, int64_t target_stride, const Operand& source,
                    Extent extent, Site site) {
  VectorInstruction instruction(site, 7);
  const Type type = source.at.type;
  instruction.require_type(type, {Type::kFloat16, Type::kFloat32});
  instruction.core().require_range("the emulated dstRepStride", target_stride, 1, 1, site);
  const Lanes results = reduced(op, type, instruction.read_defined(source, extent),
                                static_cast<size_t>(extent.lanes));
  instruction.write({target}, dense(extent.repeats), results, size_of(type));
}

void add_up_blocks(const Local& target, int64_t target_stride, const Operand& source, Extent extent,
                   Site site) {
  VectorInstruction instruction(site);
  instruction.core().require_range("the emulated dstRepStride", target_stride, 1, 1, site);
  instruction.core().require_range("the emulated mask", extent.lanes, 64, 64, site);
  instruction.write({target}, dense(8 * extent.repeats),
                    reduced(Op::kAdd, Type::kFloat32, instruction.read_defined(source, extent), 8));
}

}  // namespace ascend_sim
