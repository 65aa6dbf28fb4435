#include "backend_cache.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <moemesh/files.h>
#include <sys/file.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <set>
#include <stdexcept>

namespace moemesh::cli {
namespace {

std::string fingerprint(const std::string& bytes) {
  return fmt::format("{:016x}", std::hash<std::string>()(bytes));
}

fs::path cache_home() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache != '\0') return fs::absolute(cache);
  const char* home = std::getenv("HOME");
  if (home != nullptr && *home != '\0') return fs::absolute(home) / ".cache";
  throw std::runtime_error("set XDG_CACHE_HOME to a folder for the compiled back end");
}

std::set<fs::path> kit_files() {
  return {fs::recursive_directory_iterator(backend_kit()), fs::recursive_directory_iterator()};
}

/// All but the output. hosts/llama.cpp/CMakeLists.txt builds the same library.
std::string compile_command(const GgmlSource& source) {
  const char* compiler = std::getenv("CXX");
  std::string command = compiler != nullptr && *compiler != '\0' ? compiler : "c++";
  command += " -std=c++20 -O2 -DNDEBUG -shared -fPIC -fvisibility=hidden -pthread -Wl,-z,lazy";
  const auto add = [&](const char* option, const std::string& value) {
    command += fmt::format(" {}{}", option, shell_word(value));
  };
  add("-DMOEMESH_GGML_VERSION=", '"' + source.version + '"');
  add("-DMOEMESH_GGML_COMMIT=", '"' + source.commit + '"');
  add("-I", backend_kit() / "source");
  add("-isystem", source.folder / "include");
  add("-isystem", source.folder / "src");
  // One translation unit compiles several times faster than its files one by one.
  for (const fs::path& file : kit_files()) {
    if (file.extension() == ".cpp") add("-include ", file);
  }
  add("-x c++ /dev/null -x none ", own_library());
  add("-Xlinker -rpath -Xlinker ", own_library().parent_path());
  return command;
}

void compile(const std::string& command, const GgmlSource& source, const fs::path& library) {
  fmt::print(stderr, "moemesh: compiling the back end for {}, once\n", source.folder.string());
  const fs::path unfinished = library.parent_path() / "unfinished";
  const Finished compiler = run_shell(command + " -o " + shell_word(unfinished));
  if (compiler.has_succeeded) return fs::rename(unfinished, library);
  const fs::path log = library.parent_path() / "compiler.log";
  write_file(log, {command, "\n", compiler.output});
  throw std::runtime_error(
      fmt::format("cannot compile the back end against ggml {}; see {}. It needs a C++20 compiler, "
                  "which CXX can name, and a llama.cpp close to those in docs/llama-cpp.md",
                  source.version, log.string()));
}

}  // namespace

fs::path own_library() {
  Dl_info library{};
  dladdr(dlsym(RTLD_DEFAULT, "moemesh_version"), &library);
  return fs::canonical(library.dli_fname);
}

fs::path backend_kit() { return own_library().parent_path() / "moemesh-llama.cpp"; }

fs::path compiled_backend(const GgmlSource& source) {
  const std::string command = compile_command(source);
  std::string inputs = command + source.headers;
  for (const fs::path& file : kit_files()) {
    if (fs::is_regular_file(file)) inputs += contents_of(file);
  }
  const fs::path folder = cache_home() / "moemesh" / "llama.cpp" / fingerprint(inputs);
  fs::path library = folder / "libggml-moemesh.so";
  const fs::path checksum = folder / "checksum";
  const auto is_ready = [&] { return contents_of(checksum) == fingerprint(contents_of(library)); };
  if (is_ready()) return library;

  std::error_code ignored;  // Opening the lock reports it.
  fs::create_directories(folder, ignored);
  const std::unique_ptr<FILE, int (*)(FILE*)> lock(std::fopen((folder / "lock").c_str(), "we"),
                                                   std::fclose);
  if (!lock || flock(fileno(lock.get()), LOCK_EX) != 0) {
    throw std::system_error(
        errno, std::generic_category(),
        fmt::format("set XDG_CACHE_HOME to a folder that can be written; {}", folder.string()));
  }
  if (is_ready()) return library;
  compile(command, source, library);
  write_file(checksum, {fingerprint(contents_of(library))});
  return library;
}

}  // namespace moemesh::cli
