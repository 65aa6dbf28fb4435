// The functions that change how weights are stored. The work is the CPU back end's.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/check.h"
#include "core/formats.h"
#include "core/mapped_file.h"
#include "core/views.h"
#include "core/weight_kernels.h"
#include "moemesh/runtime.h"

namespace moemesh {
namespace {

void require_host_weight(const char* function, const Tensor& weight, int least_dims) {
  if (weight.is_distributed() || weight.ndim() < least_dims || !weight.defined() ||
      !is_weight_format(weight.dtype()) || weight.device() != Device{}) {
    fail(
        "{}: w must be float or quantised weights of {} or more dims, in one piece on the CPU; got "
        "{} on {}",
        function, least_dims, describe(weight), device_name(weight.device()));
  }
}

Storage packed_storage(const Tensor& weight, const PackOptions& options) {
  if (options.layout != Layout::Packed && options.layout != Layout::Fast) {
    fail("pack: layout must be Packed or Fast");
  }
  return weight.storage().in(options.layout);
}

Tensor allocate_packed(const Tensor& weight, const PackOptions& options) {
  const Storage storage = packed_storage(weight, options);
  const Dims& shape = weight.shape();
  std::byte* memory = options.memory.data();
  if (memory == nullptr) return Tensor::empty(shape, storage);
  const int64_t needed = packed_bytes(weight, options);
  if (std::ssize(options.memory) < needed) {
    fail("pack: memory must hold the {} bytes of packed {}; got {}", needed, describe(weight),
         options.memory.size());
  }
  if (overlaps(Tensor::view(memory, {needed}, DType::UInt8), weight)) {
    fail("pack: memory must not overlap the weights");
  }
  Tensor values = Tensor::view(memory, shape, storage.dtype, {}, {}, {}, storage.layout);
  if (!storage.scale_dtype) return values;
  memory += storage.value_bytes(shape);
  Tensor::Sides sides;
  for (const Side side : kSides) {
    if (const auto dtype = storage.side_dtype(side)) {
      Tensor& items = sides.at(static_cast<size_t>(side));
      items = Tensor::view(memory, storage.side_shape(side, shape), *dtype);
      memory += items.nbytes();
    }
  }
  return values.with_sides(std::move(sides), storage.scale_block);
}

/// Calls whole(packed rows, their place among the bytes) for the panels that lie within a range of
/// the original bytes, and part(packed panel, bytes to skip, place, count) for those that it cuts.
template <class Whole, class Part>
void for_panels_in(const char* function, const Tensor& packed, int64_t offset, int64_t count,
                   Whole whole, Part part) {
  require_host_weight(function, packed, 2);
  if (!packed.storage().is_packed()) {
    fail("{}: w must be packed; got {}", function, describe(packed));
  }
  const Storage stored{packed.dtype()};
  const int64_t total = stored.value_bytes(packed.shape());
  if (offset < 0 || count > total - offset) {
    fail("{}: {} bytes from {} lie outside the {} of {}", function, count, offset, total,
         describe(packed));
  }
  const int64_t rows = packed.size(-2);
  const int64_t row_bytes = stored.value_bytes({kPanelRows, packed.size(-1)}) / kPanelRows;
  for (int64_t done = 0; done < count;) {
    const int64_t row = (offset + done) / row_bytes;
    const Tensor matrix = without_scales(matrix_at(packed, row / rows));
    const int64_t first = row % rows / kPanelRows * kPanelRows;
    const int64_t skipped = offset + done - (row - row % rows + first) * row_bytes;
    const int64_t covered = first + (skipped == 0 ? (count - done) / row_bytes : 0);
    const int64_t end = covered >= rows ? rows : covered / kPanelRows * kPanelRows;
    if (end > first) {
      whole(matrix.slice(0, first, end), done);
      done += (end - first) * row_bytes;
    } else {
      const Tensor panel = matrix.slice(0, first, std::min(first + kPanelRows, rows));
      const int64_t taken = std::min(count - done, panel.size(0) * row_bytes - skipped);
      part(panel, skipped, done, taken);
      done += taken;
    }
  }
}

void check_quantize_arguments(const Tensor& array, DType format) {
  const Format& target = format_of(format);
  if (!has_encoder(format)) {
    fail("quantize: format {} has no encoder; expected one of {}", target.name,
         format_names(has_encoder));
  }
  const int least_dims = target.kind == FormatKind::ScalesApart ? 2 : 1;
  if (array.ndim() < least_dims || array.is_distributed() || array.device() != Device{} ||
      !(is_weight_format(array.dtype()) || array.dtype() == DType::Float64)) {
    fail("quantize: array must be floats of {} or more dims, in one piece on the CPU; got {} on {}",
         least_dims, describe(array), device_name(array.device()));
  }
  if (array.size(-1) % target.block_values != 0) {
    fail("quantize: the last dim of array must be a multiple of {} for {}; got {}",
         target.block_values, target.name, describe(array));
  }
}

}  // namespace

bool has_encoder(DType format) {
  return find_kernel<kernel::Quantize>({Backend::Cpu, Layout::Strided, format}) != nullptr;
}

Storage usual_storage(DType format) {
  const auto scaled = [&](DType scales, ScaleBlock block, int64_t groups = 0) {
    return Storage{format, Layout::Strided, scales, block, groups};
  };
  switch (format) {
    case DType::FP8_E4M3:
      return scaled(DType::Float32, {128, 128});
    case DType::MXFP4_HF:
      return scaled(DType::UInt8, {1, 32});
    case DType::INT4_CT:
      return scaled(DType::BFloat16, {1, 32});
    case DType::NVFP4_HF:
      return scaled(DType::F8_E4M3, {1, 16});
    case DType::INT4_ZP:
    case DType::INT4_AWQ:
      return scaled(DType::Float16, {1, 128});
    case DType::INT4_REORDERED:
      return scaled(DType::Float16, {}, 16);
    case DType::INT8_SCALED:
      return scaled(DType::Float32, {1, int64_t{1} << 30});
    default:
      return {format};
  }
}

Layout affordable_layout(const Tensor& weight, int64_t model_bytes, int64_t held_bytes) {
  const Format& format = format_of(weight.dtype());
  if (format.fast_bytes == 0) return Layout::Packed;
  const double needed = static_cast<double>(model_bytes) * format.fast_bytes / format.block_bytes;
  const double room = static_cast<double>(available_memory()) + static_cast<double>(held_bytes);
  return needed <= room * 2 / 3 ? Layout::Fast : Layout::Packed;
}

int64_t packed_bytes(const Tensor& weight, const PackOptions& options) {
  require_host_weight("packed_bytes", weight, 2);
  const Storage storage = packed_storage(weight, options);
  storage.check(weight.shape());
  return storage.value_bytes(weight.shape()) + storage.side_bytes(weight.shape());
}

Tensor reserve_packed(const Tensor& weight, const PackOptions& options) {
  require_host_weight("reserve_packed", weight, 2);
  Tensor packed = allocate_packed(weight, options);
  copy_sides(weight, packed);
  return packed;
}

Tensor pack(const Tensor& weight, const PackOptions& options) {
  require_host_weight("pack", weight, 2);
  const bool is_packed = weight.storage() == packed_storage(weight, options);
  if (!is_packed && weight.storage().is_packed()) return pack(unpack(weight), options);
  if (is_packed && options.memory.data() == nullptr) return weight;
  Tensor packed = allocate_packed(weight, options);
  if (is_packed) {
    packed.copy_from(weight);
    return packed;
  }
  copy_sides(weight, packed);
  kernel::on<kernel::Pack>(Backend::Cpu)(weight, packed, options.on_read);
  require_unchanged(weight);
  return packed;
}

Tensor unpack(const Tensor& weight) {
  require_host_weight("unpack", weight, 1);
  if (!weight.storage().is_packed()) return weight;
  Tensor rows = Tensor::empty_like(weight, Layout::Strided);
  copy_sides(weight, rows);
  kernel::on<kernel::Unpack>(Backend::Cpu)(weight, rows);
  return rows;
}

void write_bytes(const Tensor& packed, int64_t offset, std::span<const std::byte> bytes) {
  const auto pack_into = [](const Tensor& rows, const Tensor& panels) {
    kernel::on<kernel::Pack>(Backend::Cpu)(rows, panels, {});
  };
  for_panels_in(
      "write_bytes", packed, offset, std::ssize(bytes),
      [&](const Tensor& panels, int64_t place) {
        pack_into(Tensor::view(&bytes[place], panels.shape(), panels.dtype()), panels);
      },
      [&](const Tensor& panel, int64_t skipped, int64_t place, int64_t count) {
        const Tensor rows = unpack(panel);
        std::memcpy(rows.bytes() + skipped, &bytes[place], count);
        pack_into(rows, panel);
      });
}

void read_bytes(const Tensor& packed, int64_t offset, std::span<std::byte> bytes) {
  for_panels_in(
      "read_bytes", packed, offset, std::ssize(bytes),
      [&](const Tensor& panels, int64_t place) {
        kernel::on<kernel::Unpack>(Backend::Cpu)(
            panels, Tensor::view(&bytes[place], panels.shape(), panels.dtype()));
      },
      [&](const Tensor& panel, int64_t skipped, int64_t place, int64_t count) {
        std::memcpy(&bytes[place], unpack(panel).bytes() + skipped, count);
      });
}

Tensor dequantize(const Tensor& weight) {
  require_host_weight("dequantize", weight, 1);
  if (weight.ndim() == 1) return dequantize(weight.unsqueeze(0)).select(0, 0);
  Tensor values = Tensor::empty(weight.shape(), DType::Float32);
  kernel::on<kernel::Dequantize>(Backend::Cpu)(weight, values);
  require_unchanged(weight);
  return values;
}

Tensor quantize(const Tensor& array, DType format) {
  check_quantize_arguments(array, format);
  if (array.ndim() == 1) return quantize(array.unsqueeze(0), format).select(0, 0);
  Tensor result = Tensor::empty(array.shape(), usual_storage(format));
  if (array.numel() == 0) return result;
  const auto encode = kernel::on<kernel::Quantize>(Backend::Cpu, format);
  if (array.storage().is_plain()) {
    encode(array, result);
    require_unchanged(array);
    return result;
  }
  // Weights in another format become floats a band at a time.
  constexpr int64_t kBandValues = 4 << 20;
  const int64_t rows = array.size(-2);
  const int64_t band = round_up(ceil_div(kBandValues, array.size(-1)),
                                std::lcm(array.granule(-2), result.scale_block().rows));
  for (int64_t matrix = 0; matrix < matrix_count(array); ++matrix) {
    for (int64_t top = 0; top < rows; top += band) {
      const auto band_of = [&](const Tensor& stack) {
        return matrix_at(stack, matrix).slice(0, top, std::min(top + band, rows));
      };
      encode(dequantize(band_of(array)), band_of(result));
    }
  }
  return result;
}

}  // namespace moemesh
