#include "host.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <thread>

namespace moemesh::cli {
namespace {

constexpr const char* kBackendHeader = "src/ggml-backend-impl.h";
constexpr const char* kHeaders[] = {kBackendHeader,           "src/ggml-impl.h",
                                    "include/ggml.h",         "include/ggml-alloc.h",
                                    "include/ggml-backend.h", "include/ggml-cpp.h"};

[[noreturn]] void refuse_as_old(const fs::path& where, const std::string& what) {
  throw std::runtime_error(fmt::format(
      "the llama.cpp of {} is too old: it has {}. Build a current one, with ggml 1.0 or later, "
      "from its source: cmake -B build && cmake --build build",
      where.string(), what));
}

/// What stands between the first `before` and the next `after`; empty if there is none.
std::string text_between(std::string_view text, std::string_view before, std::string_view after) {
  const size_t found = text.find(before);
  if (found == std::string_view::npos) return {};
  text.remove_prefix(found + before.size());
  return std::string(text.substr(0, text.find(after)));
}

/// The path in ldd's line for a library: "name => path (address)" or "name => not found".
std::optional<fs::path> listed_library(const std::string& listing, const std::string& name) {
  const std::string line = text_between(listing, "\t" + name, "\n") + "\n";
  const std::string path = text_between(line, " => ", " (0x");
  if (path.empty()) return std::nullopt;
  if (path == "not found\n") {
    throw std::runtime_error(fmt::format(
        "the program cannot find its {}. Add that library's folder to LD_LIBRARY_PATH", name));
  }
  return fs::canonical(path);
}

std::optional<fs::path> source_named_by_build(const fs::path& library) {
  for (fs::path folder = library; folder != folder.root_path();) {
    folder = folder.parent_path();
    const std::string cache = contents_of(folder / "CMakeCache.txt");
    const fs::path source = text_between(cache, "\nggml_SOURCE_DIR:STATIC=", "\n");
    if (!source.empty()) return fs::exists(source) ? std::optional(source) : std::nullopt;
  }
  return std::nullopt;
}

std::string headers_in(const fs::path& ggml) {
  std::string text;
  for (const char* header : kHeaders) text += contents_of(ggml / header);
  return text;
}

/// `tree` is llama.cpp's, ggml's, or that of llama-cpp-python, which holds llama.cpp.
fs::path ggml_folder_in(const fs::path& tree) {
  for (const char* folder : {"ggml", "vendor/llama.cpp/ggml", "."}) {
    if (fs::exists(tree / folder / kBackendHeader)) return fs::canonical(tree / folder);
  }
  throw std::runtime_error(fmt::format("--source {} is no llama.cpp source tree: it lacks ggml/{}",
                                       tree.string(), kBackendHeader));
}

GgmlSource read_source(const fs::path& ggml) {
  GgmlSource source{ggml, "", "unknown", headers_in(ggml)};
  const std::string project = contents_of(ggml / "CMakeLists.txt");
  const auto part = [&](const char* name) {
    return text_between(project, fmt::format("set(GGML_VERSION_{} ", name), ")");
  };
  source.version = fmt::format("{}.{}.{}", part("MAJOR"), part("MINOR"), part("PATCH"));
  // A tree that merely lies inside another repository has no commit of its own.
  if (fs::exists(ggml / ".git") || fs::exists(ggml / "../.git")) {
    const Finished git = run_shell("git -C " + shell_word(ggml) + " rev-parse HEAD 2>/dev/null");
    if (git.has_succeeded) source.commit = git.output.substr(0, 12);
  }
  for (const char* needed : {"alloc_buffer_n", "add_alloc_dep"}) {
    if (source.headers.find(needed) == std::string::npos) {
      refuse_as_old(ggml, fmt::format("no {} in its interface for back ends", needed));
    }
  }
  return source;
}

void require_built_since_changed(const fs::path& ggml, const fs::path& library) {
  // Every object of libggml-base reads these two.
  for (const char* header : {kBackendHeader, "include/ggml.h"}) {
    if (fs::last_write_time(ggml / header) <= fs::last_write_time(library)) continue;
    throw std::runtime_error(fmt::format("{} has changed since {} was built. Rebuild llama.cpp",
                                         (ggml / header).string(), library.string()));
  }
}

}  // namespace

fs::path find_program(const std::string& name) {
  const auto can_run = [](const fs::path& path) {
    return access(path.c_str(), X_OK) == 0 && fs::is_regular_file(path);
  };
  if (name.find('/') != std::string::npos) {
    if (can_run(name)) return fs::absolute(name);
    throw std::runtime_error(fmt::format("{} is no program that can be run", name));
  }
  const char* path = std::getenv("PATH");
  std::istringstream folders(path == nullptr ? "/usr/bin:/bin" : path);
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (can_run(fs::path(folder) / name)) return fs::absolute(fs::path(folder) / name);
  }
  throw std::runtime_error(
      fmt::format("there is no {0} on PATH. Give its path, as in llama.cpp/build/bin/{0}", name));
}

std::optional<fs::path> load_ggml_of(const fs::path& program) {
  // ldd would take a link's own folder for $ORIGIN.
  const std::string listing = run_shell("ldd " + shell_word(fs::canonical(program))).output;
  auto library = listed_library(listing, "libggml-base.so");
  if (!library) {
    if (listed_library(listing, "libggml.so")) refuse_as_old(program, "no libggml-base");
    listed_library(listing, "libllama");  // If that is missing, ldd sees nothing behind it.
    if (contents_of(program).find("GGML_ASSERT") == std::string::npos) return std::nullopt;
    throw std::runtime_error(
        fmt::format("{} is a static build of llama.cpp, which can take no back end. Rebuild it "
                    "with -DBUILD_SHARED_LIBS=ON",
                    program.string()));
  }
  // Under OMP_PROC_BIND, OpenMP binds the thread that loads it, and the program would inherit that.
  void* handle = nullptr;
  std::string problem;
  std::thread([&] {
    handle = dlopen(library->c_str(), RTLD_LAZY | RTLD_GLOBAL);
    if (handle == nullptr) problem = dlerror();
  }).join();
  if (handle == nullptr) throw std::runtime_error(problem);
  const auto version = reinterpret_cast<const char* (*)()>(dlsym(handle, "ggml_version"));
  if (version == nullptr) refuse_as_old(program, "a ggml without a version");
  if (std::string_view(version()).starts_with("0.")) {
    refuse_as_old(program, fmt::format("ggml {}", version()));
  }
  return library;
}

std::optional<GgmlSource> find_source(const fs::path& given,
                                      const std::optional<fs::path>& library) {
  const auto built_from = library ? source_named_by_build(*library) : std::nullopt;
  if (given.empty() && !built_from) return std::nullopt;
  const GgmlSource source = read_source(ggml_folder_in(given.empty() ? *built_from : given));
  if (!built_from) return source;
  if (fs::equivalent(source.folder, *built_from)) {
    require_built_since_changed(source.folder, *library);
  } else if (source.headers != headers_in(*built_from) &&
             fs::last_write_time(*built_from / kBackendHeader) <= fs::last_write_time(*library)) {
    throw std::runtime_error(
        fmt::format("the program was built from {}, whose headers differ from those in --source. "
                    "Leave --source out",
                    built_from->string()));
  }
  return source;
}

}  // namespace moemesh::cli
