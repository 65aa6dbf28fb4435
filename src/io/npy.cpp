#include "io/npy.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "core/formats.h"
#include "io/file_limits.h"
#include "io/messages.h"
#include "moemesh/files.h"

namespace moemesh {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

constexpr std::array<std::pair<std::string_view, DType>, 7> kNpyTypes = {{
    {"f2", DType::Float16},
    {"f4", DType::Float32},
    {"f8", DType::Float64},
    {"i1", DType::Int8},
    {"u1", DType::UInt8},
    {"i4", DType::Int32},
    {"i8", DType::Int64},
}};

struct NpyHeader {
  std::string_view descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
};

/// Reads the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}.
class NpyHeaderParser {
 public:
  NpyHeaderParser(std::string_view path, std::string_view text) : path_(path), rest_(text) {}

  NpyHeader parse() {
    NpyHeader header;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = string();
      expect(":");
      if (key == "descr") {
        if (accept("[")) io::fail_in(path_, "holds records; expected an array of numbers");
        header.descr = string();
      } else if (key == "fortran_order") {
        header.fortran_order = accept("True");
        if (!*header.fortran_order) expect("False");
      } else if (key == "shape") {
        header.shape = tuple();
      } else {
        io::fail_in(path_, "has a damaged header: unknown key {}", io::quote(key));
      }
      accept(",");
    }
    return header;
  }

 private:
  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  [[noreturn]] void fail_expecting(std::string_view what) const {
    io::fail_in(path_, "has a damaged header: expected {} at {}", what,
                io::quote(rest_.substr(0, 20)));
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail_expecting(token);
  }

  std::string_view string() {
    const std::string_view mark = accept("\"") ? "\"" : "'";
    if (mark == "'") expect(mark);
    const std::string_view text = rest_.substr(0, rest_.find(mark));
    rest_.remove_prefix(text.size());
    expect(mark);
    return text;
  }

  Shape tuple() {
    Shape shape;
    expect("(");
    while (!accept(")")) {
      if (std::ssize(shape) == io::kMaxRank) {
        io::fail_in(path_, "has more dims than the limit of {}", io::kMaxRank);
      }
      int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc{}) fail_expecting("a size");
      rest_.remove_prefix(static_cast<size_t>(end - rest_.data()));
      shape.push_back(size);
      accept("L");  // Python 2 marked its long integers.
      accept(",");
    }
    return shape;
  }

  std::string_view path_;
  std::string_view rest_;
};

DType npy_dtype(std::string_view path, std::string_view descr) {
  std::vector<std::string_view> known;
  for (const auto& [code, dtype] : kNpyTypes) {
    if (descr.find_first_of("<>|=") == 0 && descr.substr(1) == code) return dtype;
    known.push_back(dtype_name(dtype));
  }
  io::fail_in(path, "holds the type {}; expected one of {}", io::quote(descr),
              fmt::join(known, ", "));
}

void swap_byte_order(const Tensor& array) {
  const int item_bytes = format_of(array.dtype()).block_bytes;
  std::byte* const end = array.bytes() + array.nbytes();
  for (std::byte* item = array.bytes(); item != end; item += item_bytes) {
    std::reverse(item, item + item_bytes);
  }
}

}  // namespace

Tensor io::read_npy(const InputFile& file) {
  if (!kNpyMagic.starts_with(file.bytes.substr(0, kNpyMagic.size()))) {
    fail_wrong_kind(file, "a .npy file");
  }
  HeaderReader reader(file);
  reader.take(kNpyMagic.size());
  const int version = reader.read<uint8_t>();
  reader.take(1);
  if (version < 1 || version > 3) fail_in(file.path, "has the unknown .npy version {}", version);
  const uint32_t length = version == 1 ? reader.read<uint16_t>() : reader.read<uint32_t>();
  if (length > kMaxNpyHeaderBytes) {
    fail_in(file.path, "has a header of {} bytes; the limit is {}", length, kMaxNpyHeaderBytes);
  }
  const NpyHeader header = NpyHeaderParser(file.path, reader.take(length)).parse();
  if (!header.shape || !header.fortran_order) {
    fail_in(file.path, "has a damaged header: it lacks 'shape' or 'fortran_order'");
  }

  const DType dtype = npy_dtype(file.path, header.descr);
  const bool reversed = *header.fortran_order;
  Shape shape = *header.shape;
  if (reversed) std::reverse(shape.begin(), shape.end());
  Tensor stored = about_tensor(file.path, "array", [&] {
    return Tensor::view(file.bytes.data() + reader.position(), shape, dtype);
  });
  if (stored.nbytes() > file.size() - reader.position()) {
    fail_truncated(file, fmt::format("its array of {} values", stored.numel()));
  }
  for (int dim = 0; reversed && dim < stored.ndim() / 2; ++dim) {
    stored = stored.swap_dims(dim, stored.ndim() - 1 - dim);
  }
  Tensor array = stored.clone();
  if (header.descr.front() == '>') swap_byte_order(array);
  return array;
}

Tensor load_npy(const std::string& path) { return io::read_npy(io::map_file(path)); }

void save_npy(const std::string& path, const Tensor& tensor) {
  if (!tensor.defined() || !is_plain(tensor.dtype()) || tensor.layout() != Layout::Strided) {
    fail("save_npy: tensor must be a plain array; got {}", describe(tensor));
  }
  const DType dtype = tensor.dtype() == DType::BFloat16 ? DType::Float32 : tensor.dtype();
  const Tensor array = tensor.to(Device{}).to(dtype).contiguous();
  const auto* type =
      std::ranges::find(kNpyTypes, dtype, [](const auto& row) { return row.second; });

  std::string sizes;
  for (const int64_t size : array.shape()) sizes += fmt::format("{}, ", size);
  std::string header = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}), }}",
                                   type->first, sizes);
  // NumPy starts the data at a multiple of 64, after 10 bytes of magic, version and length.
  header.resize(static_cast<size_t>(round_up(std::ssize(header) + 11, 64) - 11), ' ');
  header += '\n';
  const std::array<char, 4> version_and_length = {1, 0, static_cast<char>(header.size() % 256),
                                                  static_cast<char>(header.size() / 256)};
  write_file(path, {kNpyMagic,
                    {version_and_length.data(), version_and_length.size()},
                    header,
                    {array.data<char>(), static_cast<size_t>(array.nbytes())}});
}

}  // namespace moemesh
