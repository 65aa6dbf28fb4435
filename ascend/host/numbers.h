// The element types of the operators, and their conversion on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace moe_ascend {

enum class Type : uint8_t {
  kFloat16,
  kBfloat16,
  kFloat32,
  kInt32,
  kUint32,
  kUint8,
  kInt8,
  kInt64,
  kInt16
};

struct TypeFacts {
  const char* name;
  size_t size;
  int code;  // aclDataType and the graph engine's DataType number these types alike
};

inline constexpr TypeFacts kTypeFacts[] = {
    {"float16", 2, 1}, {"bfloat16", 2, 27}, {"float32", 4, 0}, {"int32", 4, 3}, {"uint32", 4, 8},
    {"uint8", 1, 4},   {"int8", 1, 2},      {"int64", 8, 9},   {"int16", 2, 6}};

constexpr const char* name_of(Type type) { return kTypeFacts[static_cast<size_t>(type)].name; }
constexpr size_t size_of(Type type) { return kTypeFacts[static_cast<size_t>(type)].size; }
constexpr int code_of(Type type) { return kTypeFacts[static_cast<size_t>(type)].code; }

inline uint32_t bits_of(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float float_from(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Free of branches, so that loops over it vectorise.
inline float decode_float16(uint32_t bits) {
  const uint32_t magnitude = (bits & 0x7fffU) << 13U;
  const uint32_t is_subnormal = 0U - static_cast<uint32_t>(magnitude < 0x00800000U);
  const uint32_t is_special = 0U - static_cast<uint32_t>(magnitude >= 0x0f800000U);
  const uint32_t normal = magnitude + 0x38000000U + (is_special & 0x38000000U);
  const uint32_t subnormal =
      bits_of(static_cast<float>(static_cast<int32_t>(bits & 0x3ffU)) * 0x1p-24f);
  return float_from((bits & 0x8000U) << 16U | (normal & ~is_subnormal) |
                    (subnormal & is_subnormal));
}

inline float decode_bfloat16(uint32_t bits) { return float_from(bits << 16U); }

// Both encoders round to nearest, ties to even.
inline uint32_t encode_float16(float value) {
  const uint32_t sign = bits_of(value) >> 16U & 0x8000U;
  const uint32_t magnitude = bits_of(value) & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return sign | 0x7e00U;
  if (magnitude >= 0x47800000U) return sign | 0x7c00U;
  // Beside 0.5, a float's last place is float16's smallest step.
  if (magnitude < 0x38800000U) return sign | (bits_of(float_from(magnitude) + 0.5f) & 0x7ffU);
  return sign | (magnitude - 0x38000000U + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
}

inline uint32_t encode_bfloat16(float value) {
  const uint32_t bits = bits_of(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return bits >> 16U | 0x40U;
  return (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
}

// For the three floating-point types.
inline float decode(Type type, uint32_t bits) {
  if (type == Type::kFloat16) return decode_float16(bits);
  return type == Type::kBfloat16 ? decode_bfloat16(bits) : float_from(bits);
}

inline uint32_t encode(Type type, float value) {
  if (type == Type::kFloat16) return encode_float16(value);
  return type == Type::kBfloat16 ? encode_bfloat16(value) : bits_of(value);
}

}  // namespace moe_ascend
