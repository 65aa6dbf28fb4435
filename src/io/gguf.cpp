#include "io/gguf.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/formats.h"
#include "io/file_limits.h"
#include "io/messages.h"

namespace moemesh::io {
namespace {

struct GgufType {
  int id;
  std::string_view name;
  int block_values;
  int block_bytes;
};

/// Types without kernels. Knowing them lets a file be listed and checked, and refused by name.
constexpr auto kOtherGgufTypes = std::to_array<GgufType>({
    {9, "q8_1", 32, 36},
    {15, "q8_k", 256, 292},
    {25, "int16", 1, 2},
    {34, "tq1_0", 256, 54},
    {35, "tq2_0", 256, 66},
    {41, "q1_0", 128, 18},
    {42, "q2_0", 64, 18},
});

/// ik_llama.cpp's own types, which llama.cpp does not load either.
constexpr auto kIkTypes = std::to_array<std::pair<int, std::string_view>>({
    {133, "q6_0"},      {134, "iq1_bn"},     {135, "iq2_bn"},    {137, "iq2_k"},
    {138, "iq3_k"},     {139, "iq4_k"},      {140, "iq5_k"},     {141, "iq6_k"},
    {142, "iq2_tn"},    {143, "iq1_tn"},     {144, "iq4_ks"},    {145, "iq2_ks"},
    {146, "iq4_kss"},   {151, "q8_kv"},      {152, "iq5_ks"},    {153, "iq2_kt"},
    {154, "iq3_kt"},    {155, "iq4_kt"},     {156, "iq3_ks"},    {157, "iq2_kl"},
    {158, "iq1_kt"},    {202, "q4_0_r8"},    {206, "q5_0_r4"},   {208, "q8_0_r8"},
    {210, "q2_k_r4"},   {211, "q3_k_r4"},    {212, "q4_k_r4"},   {213, "q5_k_r4"},
    {214, "q6_k_r4"},   {216, "iq2_xxs_r4"}, {217, "iq2_xs_r4"}, {218, "iq3_xxs_r4"},
    {219, "iq1_s_r4"},  {220, "iq4_nl_r4"},  {221, "iq3_s_r4"},  {222, "iq2_s_r4"},
    {223, "iq4_xs_r8"}, {229, "iq1_m_r4"},   {230, "bf16_r16"},  {233, "q6_0_r4"},
    {335, "iq2_bn_r4"}, {337, "iq2_k_r4"},   {338, "iq3_k_r4"},  {339, "iq4_k_r4"},
    {340, "iq5_k_r4"},  {344, "iq4_ks_r4"},  {352, "iq5_ks_r4"}, {353, "mxfp4_r8"},
    {397, "q8_k_r16"},  {398, "q8_kv_r8"},   {399, "q8_k_r8"},
});

enum class GgufValue : uint32_t {
  U8,
  I8,
  U16,
  I16,
  U32,
  I32,
  F32,
  Bool,
  String,
  Array,
  U64,
  I64,
  F64
};

class GgufParser {
 public:
  GgufParser(const InputFile& file, GgufBulk bulk, GgufData data)
      : reader_(file),
        path_(file.path),
        keep_bulk_(bulk == GgufBulk::Keep),
        needs_data_(data == GgufData::Required) {}

  GgufHeader parse() {
    reader_.take(4);
    check_version(reader_.read<uint32_t>());
    const int64_t tensor_count = read_count(kMaxTensorsInFile, "tensors");
    const int64_t key_count = read_count(kMaxGgufKeys, "keys");

    nlohmann::json keys = nlohmann::json::object();
    for (int64_t index = 0; index < key_count; ++index) {
      key_ = read_name();
      nlohmann::json value = read_value(reader_.read<GgufValue>(), 0);
      if (!keys.emplace(key_, std::move(value)).second) {
        fail_in(path_, "is damaged: key {} comes twice", quote(key_));
      }
    }
    GgufHeader header{Config(path_, std::move(keys)), {}};
    for (int64_t index = 0; index < tensor_count; ++index) header.tensors.push_back(read_tensor());
    place_tensors(header.tensors, header.keys.count({"general.alignment"}).value_or(32));
    return header;
  }

 private:
  void check_version(uint32_t version) const {
    if (version == 2 || version == 3) return;
    if (version != 0 && version % (1U << 24) == 0) {
      fail_in(path_, "is big-endian GGUF; only little-endian files can be read");
    }
    fail_in(path_, "is GGUF version {}; versions 2 and 3 can be read", version);
  }

  int64_t read_count(int64_t limit, std::string_view what) {
    const auto count = reader_.read<uint64_t>();
    if (count > static_cast<uint64_t>(limit)) {
      fail_in(path_, "declares {} {}; the limit is {}", count, what, limit);
    }
    return static_cast<int64_t>(count);
  }

  std::string_view read_string() { return reader_.take(reader_.read<uint64_t>()); }

  std::string_view read_name() {
    return reader_.take(read_count(kMaxGgufNameBytes, "bytes in a name"));
  }

  nlohmann::json read_value(GgufValue type, int depth) {
    switch (type) {
      case GgufValue::U8:
        return reader_.read<uint8_t>();
      case GgufValue::I8:
        return reader_.read<int8_t>();
      case GgufValue::U16:
        return reader_.read<uint16_t>();
      case GgufValue::I16:
        return reader_.read<int16_t>();
      case GgufValue::U32:
        return reader_.read<uint32_t>();
      case GgufValue::I32:
        return reader_.read<int32_t>();
      case GgufValue::U64:
        return reader_.read<uint64_t>();
      case GgufValue::I64:
        return reader_.read<int64_t>();
      case GgufValue::F32:
        return reader_.read<float>();
      case GgufValue::F64:
        return reader_.read<double>();
      case GgufValue::Bool:
        return reader_.read<uint8_t>() != 0;
      case GgufValue::String: {
        const std::string_view text = read_string();
        const bool is_setting = depth == 0 && text.size() <= kMaxGgufNameBytes;
        return is_setting || keep_bulk_ ? nlohmann::json(text) : nlohmann::json();
      }
      case GgufValue::Array:
        return read_array(depth + 1);
    }
    fail_in(path_, "is damaged: key {} has the unknown value type {}", quote(key_),
            static_cast<uint32_t>(type));
  }

  nlohmann::json read_array(int depth) {
    if (depth > kMaxNesting) {
      fail_in(path_, "passes the limit of {} levels of nesting at {}", kMaxNesting, quote(key_));
    }
    const auto type = reader_.read<GgufValue>();
    const auto count = reader_.read<uint64_t>();
    if (count > array_values_left_) {
      fail_in(path_, "passes the limit of {} values in arrays at {}", kMaxGgufArrayValues,
              quote(key_));
    }
    array_values_left_ -= count;
    // Some settings have a number for each layer.
    const bool is_setting = depth == 1 && type != GgufValue::String && type != GgufValue::Array &&
                            count <= std::min(kMostLayers, setting_values_left_);
    if (is_setting) setting_values_left_ -= count;
    const bool keeps = keep_bulk_ || is_setting;
    nlohmann::json items = keeps ? nlohmann::json::array() : nlohmann::json("(a long list)");
    for (uint64_t index = 0; index < count; ++index) {
      nlohmann::json item = read_value(type, depth);
      if (keeps) items.push_back(std::move(item));
    }
    return items;
  }

  TensorInfo read_tensor() {
    TensorInfo info;
    info.name = read_name();
    const auto rank = reader_.read<uint32_t>();
    if (rank > kMaxRank) {
      fail_in(path_, "tensor {} has {} dims; the limit is {}", quote(info.name), rank, kMaxRank);
    }
    info.shape.resize(rank);
    std::generate(info.shape.rbegin(), info.shape.rend(), [&] { return reader_.read<int64_t>(); });
    const auto type = reader_.read<uint32_t>();
    info.offset = reader_.read<int64_t>();
    about_tensor(path_, info.name, [&] { set_type(info, type); });
    return info;
  }

  /// Where no table has the size of a type, it stays 0.
  static void set_type(TensorInfo& info, int64_t id) {
    const int64_t values = checked_numel(info.shape);
    const auto set = [&](const auto& type) {
      if ((info.shape.empty() ? 1 : info.shape.back()) % type.block_values != 0) {
        fail("{} needs rows in blocks of {} values; got {}", type.name, type.block_values,
             shape_text(info.shape));
      }
      info.type = type.name;
      info.bytes = values / type.block_values * type.block_bytes;
    };
    const auto* format = std::ranges::find(kFormats, id, &Format::gguf_id);
    const auto* other = std::ranges::find(kOtherGgufTypes, id, &GgufType::id);
    const auto* ik = std::ranges::find(kIkTypes, id, &std::pair<int, std::string_view>::first);
    if (format != kFormats.end()) {
      set(*format);
      info.dtype = format->dtype;
      info.supported = true;
    } else if (other != kOtherGgufTypes.end()) {
      set(*other);
    } else if (ik != kIkTypes.end()) {
      info.type = fmt::format("ik_llama.cpp:{}", ik->second);
    } else {
      info.type = fmt::format("gguf_type_{}", id);
    }
  }

  /// Turns offsets into the data into offsets into the file.
  void place_tensors(std::vector<TensorInfo>& tensors, int64_t alignment) const {
    if (!std::has_single_bit(static_cast<uint64_t>(alignment))) {
      fail_in(path_, "'general.alignment' must be a power of two; got {}", alignment);
    }
    std::ranges::sort(tensors, {},
                      [](const TensorInfo& info) { return std::pair(info.offset, info.bytes); });
    const int64_t start = round_up(reader_.position(), alignment);
    const int64_t data_bytes = (needs_data_ ? reader_.file().size() : INT64_MAX) - start;
    int64_t end = 0;
    for (TensorInfo& info : tensors) {
      if (info.offset < end || info.offset % alignment != 0) {
        fail_in(path_, "is damaged: tensor {} at offset {} {}", quote(info.name), info.offset,
                info.offset < end ? "overlaps the data before it" : "is not aligned");
      }
      if (info.offset > data_bytes - info.bytes) {
        fail_truncated(reader_.file(), "tensor " + quote(info.name));
      }
      end = info.offset + info.bytes;
      info.offset += start;
    }
  }

  HeaderReader reader_;
  const std::string& path_;
  bool keep_bulk_;
  bool needs_data_;
  std::string_view key_;
  uint64_t array_values_left_ = kMaxGgufArrayValues;
  static constexpr uint64_t kMostLayers = 4096;
  uint64_t setting_values_left_ = 64 * kMostLayers;
};

}  // namespace

bool is_gguf(const InputFile& file) { return file.bytes.starts_with("GGUF"); }

GgufHeader read_gguf(const InputFile& file, GgufBulk bulk, GgufData data) {
  if (!is_gguf(file)) fail_wrong_kind(file, "a GGUF file");
  return GgufParser(file, bulk, data).parse();
}

}  // namespace moemesh::io
