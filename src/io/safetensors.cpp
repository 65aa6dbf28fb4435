#include "io/safetensors.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "core/formats.h"
#include "io/file_limits.h"
#include "io/json.h"
#include "io/messages.h"

namespace moemesh::io {
namespace {

/// An entry's list of sizes or offsets.
Shape read_sizes(const nlohmann::json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) fail("'{}' must be a list", key);
  Shape sizes;
  for (const nlohmann::json& item : *list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() >= uint64_t{1} << 62) {
      fail("'{}' must hold whole numbers from 0 to 2^62", key);
    }
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

void set_safetensors_type(TensorInfo& info, const std::string& stored) {
  const auto* format = std::ranges::find(kFormats, stored, &Format::safetensors_name);
  if (format != kFormats.end() && !stored.empty()) {
    info.type = format->name;
    info.dtype = format->dtype;
    info.supported = true;
    return;
  }
  for (const unsigned char letter : stored) info.type += static_cast<char>(std::tolower(letter));
  // Exponents that serve as scales, which the library takes as bytes.
  info.supported = stored == "F8_E8M0";
}

TensorInfo read_safetensors_entry(const std::string& name, const nlohmann::json& entry,
                                  int64_t data_start) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) fail("'dtype' must be a string");
  const Shape offsets = read_sizes(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail("'data_offsets' must be a begin and an end; got {}", shape_text(offsets));
  }
  TensorInfo info;
  info.name = name;
  info.shape = read_sizes(entry, "shape");
  info.offset = data_start + offsets[0];
  info.bytes = offsets[1] - offsets[0];
  set_safetensors_type(info, dtype->get<std::string>());
  const int64_t expected = checked_numel(info.shape) * format_of(info.dtype).block_bytes;
  if (info.supported && info.bytes != expected) {
    fail("{} {} takes {} bytes; its offsets span {}", info.type, shape_text(info.shape), expected,
         info.bytes);
  }
  return info;
}

void check_data_is_filled(const InputFile& file, std::vector<TensorInfo>& tensors, int64_t start) {
  std::ranges::sort(tensors, {},
                    [](const TensorInfo& info) { return std::pair(info.offset, info.bytes); });
  int64_t end = start;
  for (const TensorInfo& info : tensors) {
    if (info.offset != end) {
      fail_in(file.path, "is damaged: tensor {} {} the data before it", quote(info.name),
              info.offset < end ? "overlaps" : "leaves a gap after");
    }
    end += info.bytes;
    if (end > file.size()) fail_truncated(file, "tensor " + quote(info.name));
  }
  if (end != file.size()) {
    fail_in(file.path, "is damaged: {} bytes follow {}", file.size() - end,
            tensors.empty() ? "its header" : "its last tensor, " + quote(tensors.back().name));
  }
}

bool stays_in_folder(const std::string& name) {
  return !name.empty() && name.front() != '/' && printable(name) == name &&
         ("/" + name + "/").find("/../") == std::string::npos;
}

}  // namespace

std::vector<TensorInfo> read_safetensors(const InputFile& file) {
  HeaderReader reader(file);
  const auto length = reader.read<uint64_t>();
  // The format has no magic number; the nearest thing is the JSON after the length.
  const std::string_view openers = length > kMaxHeaderBytes ? "{" : "{ \t\r\n";
  const bool starts_json = file.bytes.substr(8, 1).find_first_not_of(openers) != 0;
  if (!starts_json || length == 0) fail_wrong_kind(file, "a safetensors or GGUF file");
  const nlohmann::json header = parse_json_object(file.path, reader.take(length),
                                                  {.bytes = kMaxHeaderBytes,
                                                   .values = kMaxTensorsInFile * (kMaxRank + 8),
                                                   .object_entries = kMaxTensorsInFile,
                                                   .array_items = kMaxRank,
                                                   .entries_name = "tensors",
                                                   .items_name = "dims (the rank)"});
  std::vector<TensorInfo> tensors;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    tensors.push_back(about_tensor(file.path, item.key(), [&] {
      return read_safetensors_entry(item.key(), item.value(), reader.position());
    }));
  }
  check_data_is_filled(file, tensors, reader.position());
  return tensors;
}

std::vector<ShardEntry> read_shard_index(const InputFile& file) {
  const nlohmann::json index = parse_json_object(file.path, file.bytes,
                                                 {.bytes = kMaxHeaderBytes,
                                                  .values = kMaxTensorsInModel,
                                                  .object_entries = kMaxTensorsInModel,
                                                  .array_items = kMaxTensorsInModel,
                                                  .file_names = kMaxFiles});
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    fail_in(file.path, "must have a 'weight_map' from tensors to files");
  }
  std::vector<ShardEntry> entries;
  for (const auto& item : map->items()) {
    if (!item.value().is_string()) {
      fail_in(file.path, "tensor {} must map to a file name", quote(item.key()));
    }
    const auto& shard = item.value().get_ref<const std::string&>();
    const bool already_checked = !entries.empty() && entries.back().file == shard;
    if (!already_checked && !stays_in_folder(shard)) {
      fail_in(file.path,
              "tensor {} maps to {}, which is outside the model's folder or no file name",
              quote(item.key()), quote(shard));
    }
    entries.push_back({item.key(), shard});
  }
  return entries;
}

}  // namespace moemesh::io
