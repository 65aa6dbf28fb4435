// Our idea of ggml's types. No header of ggml is included, so that one library serves any version.
// layout_check.cpp compares this with the host.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace moemesh::llama::ggml {

// Each of these begins with a table of functions, whose order differs between versions.
struct Backend;
struct Buffer;
struct BufferType;
struct Device;
struct Registry;

struct Context;
struct Graph;
struct Scheduler;

/// The numbers of types are GGUF's, so they never change.
inline constexpr int32_t kFloat32 = 0;
inline constexpr int32_t kFloat16 = 1;
inline constexpr int32_t kQ8_0 = 8;
inline constexpr int32_t kInt32 = 26;
inline constexpr int32_t kInt64 = 27;
inline constexpr int32_t kBFloat16 = 30;

inline constexpr int32_t kInputFlag = 1;
inline constexpr int32_t kOutputFlag = 2;

inline constexpr int kSuccess = 0;
inline constexpr int kFailed = -1;
inline constexpr int kAllocationFailed = -2;

inline constexpr int kCpuDevice = 0;
inline constexpr int kWeightsUsage = 1;

struct Tensor {
  int32_t type;
  Buffer* buffer;
  std::array<int64_t, 4> ne;  ///< The sizes, innermost first.
  std::array<size_t, 4> nb;   ///< The strides, in bytes.
  int32_t op;                 ///< Only its name means anything to us.
  std::array<int32_t, 16> params;
  int32_t flags;
  std::array<Tensor*, 10> src;
  Tensor* view_src;
  size_t view_offs;
  void* data;
  std::array<char, 64> name;
  void* extra;
  std::array<char, 8> padding;

  [[nodiscard]] float real(size_t param) const { return std::bit_cast<float>(params.at(param)); }
  [[nodiscard]] int64_t count() const { return ne[0] * ne[1] * ne[2] * ne[3]; }
  /// The tensor that owns the memory.
  [[nodiscard]] const Tensor& root() const { return view_src != nullptr ? *view_src : *this; }
  bool operator==(const Tensor&) const = default;
};

struct InitParams {
  size_t bytes;
  void* memory;
  bool allocates_nothing;
};

using CustomOp = void (*)(Tensor* node, int thread, int threads, void* user);

}  // namespace moemesh::llama::ggml
