#pragma once

#include <cstdint>

// What the readers accept, well above any real model; docs/formats.md repeats them. Each is
// checked before the memory that it bounds is allocated.
namespace moemesh::io {

inline constexpr int64_t kMaxHeaderBytes = 100'000'000;  // safetensors, GGUF and the shard index
inline constexpr int64_t kMaxConfigBytes = 32'000'000;
inline constexpr int64_t kMaxNpyHeaderBytes = 65'536;
inline constexpr int64_t kMaxTensorsInFile = 250'000;
inline constexpr int64_t kMaxTensorsInModel = 2'000'000;
inline constexpr int64_t kMaxFiles = 10'000;
inline constexpr int64_t kMaxRank = 8;
inline constexpr int64_t kMaxNesting = 64;
inline constexpr int64_t kMaxConfigValues = 1'000'000;
inline constexpr int64_t kMaxGgufKeys = 65'536;
inline constexpr int64_t kMaxGgufNameBytes = 200;
inline constexpr int64_t kMaxGgufArrayValues = 8'000'000;  // in all of a file's arrays

}  // namespace moemesh::io
