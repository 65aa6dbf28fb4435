#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

#include "moemesh/export.h"
#include "moemesh/tensor.h"

namespace moemesh {

struct FromBlocksOptions {
  /// For the formats that keep them apart: floats, or uint8 exponents that mean 2^(e - 127). The
  /// bytes of nvfp4_hf's scales are E4M3 instead.
  Tensor scales = {};
  /// What one scale covers. It may be left out where the shape of the scales leaves no doubt.
  std::optional<ScaleBlock> block = {};
  /// For int4_zp, int4_awq and int4_reordered: integers from 0 to 15, in the shape of the scales.
  Tensor zero_points = {};
  /// For nvfp4_hf: floats that multiply its scales, one for all or for each matrix or row.
  Tensor global_scale = {};
  /// For int4_reordered: [..., columns] integers that say which of a row's scales each column has.
  Tensor groups = {};
};

/// Views the bytes of `raw` as quantised weights of `shape`, in place.
MOEMESH_API Tensor from_blocks(const Tensor& raw, DType format, const Dims& shape,
                               const FromBlocksOptions& options = {});

/// Rounds float weights to `format`, in blocks along the last dim.
MOEMESH_API Tensor quantize(const Tensor& array, DType format);

/// The values of weights in any format and layout, as float32.
MOEMESH_API Tensor dequantize(const Tensor& weight);

/// Whether quantize() makes this format.
MOEMESH_API bool has_encoder(DType format);

/// How files usually hold a format, which is also what quantize() makes.
MOEMESH_API Storage usual_storage(DType format);

struct PackOptions {
  /// Called on the caller's thread with each piece of the source, a few megabytes, once it has
  /// been read. A loader drops the piece's pages here, or throws to stop.
  std::function<void(const Tensor& piece)> on_read = {};
  /// Where the result goes, if not into memory of its own. It must hold packed_bytes(), should
  /// start on a cache line, and stays the caller's to keep alive.
  std::span<std::byte> memory = {};
  /// Packed keeps the format's own size. Fast may take more memory, for the same values.
  Layout layout = Layout::Packed;
};

/// Fast, if `weight` has that layout and a model of `model_bytes` such weights would fit memory in
/// it with a third to spare; else Packed. `held_bytes` of the model have been packed already.
MOEMESH_API Layout affordable_layout(const Tensor& weight, int64_t model_bytes,
                                     int64_t held_bytes = 0);

/// The same values in the layout that the CPU kernels read fastest.
MOEMESH_API Tensor pack(const Tensor& weight, const PackOptions& options = {});

/// What pack() needs for these weights, which need have no data.
MOEMESH_API int64_t packed_bytes(const Tensor& weight, const PackOptions& options = {});

/// pack()'s result without its values, for write_bytes() to fill. Only separate scales are read.
MOEMESH_API Tensor reserve_packed(const Tensor& weight, const PackOptions& options = {});

/// The way back from pack(): the original bytes, in rows. Other weights come back as they are.
MOEMESH_API Tensor unpack(const Tensor& weight);

/// These two take any range of the bytes that unpack() would give, separate scales aside. So a
/// loader can stream weights through a small buffer, and a host can treat them as plain memory.
MOEMESH_API void write_bytes(const Tensor& packed, int64_t offset,
                             std::span<const std::byte> bytes);
MOEMESH_API void read_bytes(const Tensor& packed, int64_t offset, std::span<std::byte> bytes);

struct ExpertWeights {
  Tensor gate = {};  ///< [E, I, H]
  Tensor up = {};    ///< [E, I, H]
  Tensor down = {};  ///< [E, H, I]
};

/// Three views of one [E, 3I, H] array that holds gate, up and an [I, H] down.
MOEMESH_API ExpertWeights split_expert_weights(const Tensor& fused);

}  // namespace moemesh
