// Ascend C's keywords, scalar types, launch queries and synchronisation.
#pragma once

#include <type_traits>

#include "emulator/engine.h"

// A host compiler cannot check these three; lint_kernels.py does.
#define __aicore__
#define __gm__
#define __global__
#define GM_ADDR uint8_t*

#define ASCEND_IS_AIC (::ascend_sim::on_cube_core())
#define ASCEND_IS_AIV (!::ascend_sim::on_cube_core())

#define KERNEL_TYPE_AIV_ONLY ::ascend_sim::TaskType::kVectorOnly
#define KERNEL_TYPE_AIC_ONLY ::ascend_sim::TaskType::kCubeOnly
#define KERNEL_TYPE_MIX_AIC_1_2 ::ascend_sim::TaskType::kMixed
#define KERNEL_TASK_TYPE_DEFAULT(type) \
  if (::ascend_sim::announce_task_type(type)) return

#define REGISTER_TILING_DEFAULT(Struct) using RegisteredTiling = Struct
#define GET_TILING_DATA(name, address) \
  const RegisteredTiling name = ::ascend_sim::tiling_at<RegisteredTiling>(address)

// The last parameter of every instruction, by which faults name the kernel's line.
#define ASCEND_SIM_SITE ::ascend_sim::Site site = ::ascend_sim::Site::here()

// Neither type has scalar arithmetic on the device.
struct half {
  half() = default;
  explicit half(float value) : bits(static_cast<uint16_t>(moe_ascend::encode_float16(value))) {}
  uint16_t bits;
  explicit operator float() const { return moe_ascend::decode_float16(bits); }
};

struct bfloat16_t {
  uint16_t bits;
};

// Only as the source of a Cast: two in a byte, the low one first.
struct int4b_t {};

using pipe_t = ascend_sim::Pipe;
constexpr pipe_t PIPE_S = pipe_t::kScalar;
constexpr pipe_t PIPE_V = pipe_t::kVector;
constexpr pipe_t PIPE_MTE2 = pipe_t::kLoad;
constexpr pipe_t PIPE_MTE3 = pipe_t::kStore;
constexpr pipe_t PIPE_FIX = pipe_t::kFixpipe;
constexpr pipe_t PIPE_ALL = pipe_t::kAll;

namespace ascend_sim {

template <typename T>
T tiling_at(const uint8_t* address, ASCEND_SIM_SITE) {
  T tiling{};
  read_tiling(&tiling, address, sizeof tiling, site);
  return tiling;
}

constexpr Type type_of(const half* /*tag*/) { return Type::kFloat16; }
constexpr Type type_of(const bfloat16_t* /*tag*/) { return Type::kBfloat16; }
constexpr Type type_of(const float* /*tag*/) { return Type::kFloat32; }
constexpr Type type_of(const int32_t* /*tag*/) { return Type::kInt32; }
constexpr Type type_of(const uint32_t* /*tag*/) { return Type::kUint32; }
constexpr Type type_of(const int16_t* /*tag*/) { return Type::kInt16; }
constexpr Type type_of(const int4b_t* /*tag*/) { return Type::kUint8; }
constexpr Type type_of(const int8_t* /*tag*/) { return Type::kInt8; }
constexpr Type type_of(const uint8_t* /*tag*/) { return Type::kUint8; }

template <typename T>
constexpr Type kTypeOf = type_of(static_cast<const T*>(nullptr));

constexpr uint8_t event_code(Pipe from, Pipe to) {
  return static_cast<uint8_t>(static_cast<int>(from) * 8 + static_cast<int>(to));
}

}  // namespace ascend_sim

namespace AscendC {

template <typename A, typename B>
using IsSameType = std::is_same<A, B>;

inline float ToFloat(bfloat16_t value) { return moe_ascend::decode_bfloat16(value.bits); }

inline int64_t GetBlockIdx() { return ascend_sim::core_index(); }
inline int64_t GetSubBlockIdx() { return ascend_sim::sub_core_index(); }
inline int64_t GetBlockNum() { return ascend_sim::block_dim(); }
inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) { return ascend_sim::user_workspace(workspace); }

struct AscendCUtils {
  static void SetOverflow(uint64_t mode) { ascend_sim::set_ieee_overflow(mode == 1); }
};

// The events of a vector core.
enum class HardEvent : uint8_t {
  S_V = ascend_sim::event_code(PIPE_S, PIPE_V),
  S_MTE2 = ascend_sim::event_code(PIPE_S, PIPE_MTE2),
  S_MTE3 = ascend_sim::event_code(PIPE_S, PIPE_MTE3),
  V_S = ascend_sim::event_code(PIPE_V, PIPE_S),
  V_MTE2 = ascend_sim::event_code(PIPE_V, PIPE_MTE2),
  V_MTE3 = ascend_sim::event_code(PIPE_V, PIPE_MTE3),
  MTE2_S = ascend_sim::event_code(PIPE_MTE2, PIPE_S),
  MTE2_V = ascend_sim::event_code(PIPE_MTE2, PIPE_V),
  MTE2_MTE3 = ascend_sim::event_code(PIPE_MTE2, PIPE_MTE3),
  MTE3_S = ascend_sim::event_code(PIPE_MTE3, PIPE_S),
  MTE3_V = ascend_sim::event_code(PIPE_MTE3, PIPE_V),
  MTE3_MTE2 = ascend_sim::event_code(PIPE_MTE3, PIPE_MTE2),
};

constexpr ascend_sim::Event pipes_of(HardEvent event) {
  return {static_cast<pipe_t>(static_cast<int>(event) / 8),
          static_cast<pipe_t>(static_cast<int>(event) % 8)};
}

template <HardEvent event>
void SetFlag(int32_t id, ASCEND_SIM_SITE) {
  ascend_sim::set_flag(pipes_of(event), id, site);
}

template <HardEvent event>
void WaitFlag(int32_t id, ASCEND_SIM_SITE) {
  ascend_sim::wait_flag(pipes_of(event), id, site);
}

template <pipe_t pipe>
void PipeBarrier(ASCEND_SIM_SITE) {
  ascend_sim::pipe_barrier(pipe, site);
}

template <uint8_t mode, pipe_t pipe>
void CrossCoreSetFlag(uint16_t id, ASCEND_SIM_SITE) {
  ascend_sim::cross_core_set(mode, pipe, id, site);
}

inline void CrossCoreWaitFlag(uint16_t id, ASCEND_SIM_SITE) {
  ascend_sim::cross_core_wait(id, site);
}

template <bool vector_only = true>
void SyncAll(ASCEND_SIM_SITE) {
  ascend_sim::sync_all(vector_only, site);
}

}  // namespace AscendC
