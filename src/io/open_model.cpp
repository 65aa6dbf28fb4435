// Finds the files that a path stands for: folders, Hub caches, shards and splits.
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <map>
#include <set>

#include "io/file_limits.h"
#include "io/gguf.h"
#include "io/messages.h"
#include "io/model_files.h"
#include "io/safetensors.h"

namespace moemesh::io {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kShardIndexName = "model.safetensors.index.json";

/// True of a dangling link too, so that opening it reports the link.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.insert(entry->path().filename().string());
  }
  if (error) fail_in<FileError>(folder.string(), "cannot list: {}", error.message());
  return names;
}

/// What download tools add to the name of a file that they have not finished.
bool is_unfinished(std::string_view name) {
  return name.ends_with(".incomplete") || name.ends_with(".part") || name.ends_with(".partial") ||
         name.ends_with(".crdownload") || name.ends_with(".aria2");
}

/// Words for a message, if there is an unfinished download in `folder` or in its Hub cache.
std::string note_on_downloads(const fs::path& folder) {
  const fs::path here = folder.empty() ? "." : folder;
  for (const fs::path& place : {here, here / ".cache/huggingface/download", here / "../../blobs"}) {
    if (!is_folder(place)) continue;
    for (const std::string& name : names_in(place)) {
      if (is_unfinished(name)) return fmt::format("; {} is an incomplete download", quote(name));
    }
  }
  return "";
}

InputFile map_shard(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error) && !error) {
    fail_in<FileError>(path.string(), "this shard of the model is missing{}",
                       note_on_downloads(path.parent_path()));
  }
  return map_file(path.string());
}

/// All the files of a series named like x-00002-of-00005.gguf, or else the one file.
std::vector<std::string> series_of(const std::string& path) {
  constexpr std::string_view kPattern = "-00000-of-00000";
  const size_t dot = path.rfind('.');
  if (dot == std::string::npos || dot < kPattern.size()) return {path};
  const size_t start = dot - kPattern.size();
  const auto matches = [](char pattern, char letter) {
    return pattern == '0' ? letter >= '0' && letter <= '9' : letter == pattern;
  };
  if (!std::equal(kPattern.begin(), kPattern.end(), &path[start], matches)) return {path};

  int number = 0;
  int count = 0;
  std::from_chars(&path[start + 1], &path[dot], number);
  std::from_chars(&path[dot - 5], &path[dot], count);
  if (number < 1 || number > count) return {path};
  if (count > kMaxFiles) fail_in(path, "is one of {} files; the limit is {}", count, kMaxFiles);
  std::vector<std::string> series;
  for (int index = 1; index <= count; ++index) {
    series.push_back(
        fmt::format("{}-{:05}-of-{:05}{}", path.substr(0, start), index, count, path.substr(dot)));
  }
  return series;
}

void add_gguf_series(ModelFiles& model, const std::string& path) {
  model.is_gguf = true;
  const std::vector<std::string> series = series_of(path);
  for (int64_t index = 0; index < std::ssize(series); ++index) {
    InputFile file = map_shard(series[index]);
    GgufHeader header = read_gguf(file, GgufBulk::Skip, model.gguf_data);
    const int64_t count = std::max<int64_t>(header.keys.count({"split.count"}).value_or(1), 1);
    const int64_t number = header.keys.count({"split.no"}).value_or(0);
    if (count != std::ssize(series) || number != index) {
      fail_in(file.path, "is split {} of {}, so its name must end in -{:05}-of-{:05}.gguf",
              number + 1, count, number + 1, count);
    }
    if (index == 0) model.config = header.keys;
    model.add(std::move(file), std::move(header.tensors));
  }
  const auto expected = model.config.count({"split.tensors.count"});
  if (series.size() > 1 && expected && *expected != std::ssize(model.tensors)) {
    fail_in(path, "its splits should hold {} tensors; they hold {}", *expected,
            model.tensors.size());
  }
}

void add_safetensors_series(ModelFiles& model, const std::string& path) {
  for (const std::string& shard : series_of(path)) {
    InputFile file = map_shard(shard);
    std::vector<TensorInfo> tensors = read_safetensors(file);
    model.add(std::move(file), std::move(tensors));
  }
}

/// The index decides where a tensor is: other copies of it in the shards are left out.
void add_indexed_shards(ModelFiles& model, const fs::path& folder,
                        const std::vector<ShardEntry>& index) {
  std::map<std::string_view, std::set<std::string_view>> shards;
  for (const ShardEntry& entry : index) shards[entry.file].insert(entry.tensor);
  for (auto& [shard, listed] : shards) {
    InputFile file = map_shard(folder / shard);
    std::vector<TensorInfo> tensors;
    for (TensorInfo& info : read_safetensors(file)) {
      if (listed.erase(info.name) == 1) tensors.push_back(std::move(info));
    }
    if (!listed.empty()) {
      fail_in(file.path, "tensor {} is missing, though {} puts it here", quote(*listed.begin()),
              kShardIndexName);
    }
    model.add(std::move(file), std::move(tensors));
  }
}

std::vector<ShardEntry> index_in(const fs::path& folder) {
  const fs::path path = folder / kShardIndexName;
  return is_present(path) ? read_shard_index(map_file(path.string())) : std::vector<ShardEntry>{};
}

/// A Hub cache's folder for a model holds its revisions; any other folder stands for itself.
fs::path current_snapshot(const fs::path& folder) {
  if (!is_folder(folder / "snapshots")) return folder;
  const std::set<std::string> revisions = names_in(folder / "snapshots");
  if (revisions.size() == 1) return folder / "snapshots" / *revisions.begin();
  if (!is_present(folder / "refs/main")) return folder;
  const InputFile main = map_file((folder / "refs/main").string());
  const std::string revision(main.bytes.substr(0, main.bytes.find_first_of("\r\n")));
  return revisions.contains(revision) ? folder / "snapshots" / revision : folder;
}

/// The one model among a folder's files.
fs::path only_model_in(const fs::path& folder) {
  const std::set<std::string> names = names_in(folder);
  for (const std::string_view extension : {".safetensors", ".gguf"}) {
    std::set<std::string> models;
    for (const std::string& name : names) {
      const bool companion = name.starts_with("mmproj") || name.starts_with("._") ||
                             name == "adapter_model.safetensors";
      if (name.ends_with(extension) && !companion) models.insert(series_of(name).front());
    }
    if (models.size() == 1) return folder / *models.begin();
    if (models.empty()) continue;
    std::vector<std::string> quoted(models.size());
    std::ranges::transform(models, quoted.begin(), quote);
    fail_in(folder.string(), "holds several models; name one of {}", fmt::join(quoted, ", "));
  }
  const bool pickled =
      names.contains("pytorch_model.bin") || names.contains("pytorch_model.bin.index.json");
  fail_in<FileError>(folder.string(), "holds no .safetensors or .gguf file{}{}",
                     pickled ? " (pytorch_model.bin cannot be read)" : "",
                     note_on_downloads(folder));
}

void add_file(ModelFiles& model, const fs::path& path) {
  if (path.extension() == ".gguf" || is_gguf(map_shard(path))) {
    return add_gguf_series(model, path.string());
  }
  if (path.filename() != "model.safetensors") {
    const std::vector<ShardEntry> index = index_in(path.parent_path());
    if (std::ranges::count(index, path.filename().string(), &ShardEntry::file) > 0) {
      return add_indexed_shards(model, path.parent_path(), index);
    }
  }
  add_safetensors_series(model, path.string());
}

/// transformers applies an adapter that lies in a model's folder.
void note_adapter(ModelFiles& model, const fs::path& folder) {
  const fs::path weights = folder / "adapter_model.safetensors";
  if (!is_present(folder / "adapter_config.json")) return;
  if (!is_present(weights)) {
    model.adapter_tensors.emplace_back(kUnreadAdapter);
    return;
  }
  for (TensorInfo& info : read_safetensors(map_file(weights.string()))) {
    model.adapter_tensors.push_back(std::move(info.name));
  }
}

void add_folder(ModelFiles& model, const fs::path& folder) {
  note_adapter(model, folder);
  // The order in which transformers looks.
  if (is_present(folder / "model.safetensors"))
    return add_file(model, folder / "model.safetensors");
  const std::vector<ShardEntry> index = index_in(folder);
  if (!index.empty()) return add_indexed_shards(model, folder, index);
  add_file(model, only_model_in(folder));
}

}  // namespace

ModelFiles open_model_files(const std::string& path, GgufData gguf_data) {
  if (path.find('\0') != std::string::npos) fail_in(path, "a path cannot hold a null byte");
  ModelFiles model;
  model.path = path;
  model.gguf_data = gguf_data;
  fs::path folder = fs::path(path).parent_path();
  std::error_code error;
  if (!fs::exists(path, error)) {
    fail_in<FileError>(path, "{}{}", error ? error.message() : "no such file or folder",
                       error ? "" : note_on_downloads(folder));
  }
  if (is_folder(path)) {
    folder = current_snapshot(path);
    add_folder(model, folder);
  } else if (const fs::path name = fs::path(path).filename();
             name == "config.json" || name == kShardIndexName) {
    add_folder(model, folder.empty() ? "." : folder);
  } else {
    add_file(model, path);
  }
  model.finish();
  if (!model.is_gguf && is_present(folder / "config.json")) {
    model.config = read_config(map_file((folder / "config.json").string()));
  }
  return model;
}

}  // namespace moemesh::io
