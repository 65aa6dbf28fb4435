// `moemesh llama`: becomes the user's program, with the back end loaded into it.
#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>

#include "../commands.h"
#include "backend_cache.h"

namespace moemesh::cli {
namespace {

fs::path choose_backend(const LlamaOptions& options, const std::optional<fs::path>& ggml) {
  if (const auto source = find_source(options.source, ggml)) return compiled_backend(*source);
  fs::path packaged = own_library().parent_path() / "libggml-moemesh.so";
  if (fs::exists(packaged)) return packaged;
  throw std::runtime_error(fmt::format(
      "{} {}. Give --source DIR, the llama.cpp source tree that {} was built from", options.program,
      ggml ? "lies outside its build folder" : "is not linked to llama.cpp",
      ggml ? "it" : "the library that it opens"));
}

/// The program's ggml is loaded by now. Inside the program, a mismatch could only be a warning.
void require_match(const fs::path& backend) {
  void* handle = dlopen(backend.c_str(), RTLD_LAZY);
  void* symbol = handle == nullptr ? nullptr : dlsym(handle, "moemesh_llama_mismatch");
  if (symbol == nullptr) throw std::runtime_error(dlerror());
  const char* mismatch = reinterpret_cast<const char* (*)()>(symbol)();
  if (mismatch != nullptr) throw std::runtime_error(mismatch);
}

void append_to_variable(const char* name, const std::string& item) {
  const char* list = std::getenv(name);
  setenv(name, (list == nullptr || *list == '\0' ? item : list + (":" + item)).c_str(), 1);
}

void preload(const fs::path& library) {
  if (library.string().find_first_of(":;") != std::string::npos) {
    throw std::runtime_error(fmt::format(
        "{} cannot be preloaded. Install moemesh in a path without : or ;", library.string()));
  }
  // A space separates the items of LD_PRELOAD, but not those of LD_LIBRARY_PATH.
  const bool has_space = library.string().find(' ') != std::string::npos;
  if (has_space) append_to_variable("LD_LIBRARY_PATH", library.parent_path());
  append_to_variable("LD_PRELOAD", has_space ? library.filename() : library);
}

}  // namespace

int llama(const LlamaOptions& options) {
  const fs::path program = find_program(options.program);
  const auto ggml = load_ggml_of(program);
  const fs::path backend = choose_backend(options, ggml);
  if (ggml) {
    require_match(backend);
  } else {
    fmt::print(stderr,
               "moemesh: {} is not linked to llama.cpp. If it opens a shared one, a line here will "
               "say what moemesh took over\n",
               options.program);
  }
  preload(backend_kit() / "libmoemesh-preload.so");
  setenv("MOEMESH_LLAMA_BACKEND", backend.c_str(), 1);
  if (!options.pack.empty()) setenv("MOEMESH_PACK", options.pack.c_str(), 1);

  std::vector<char*> words = {const_cast<char*>(options.program.c_str())};
  words.insert(words.end(), options.arguments.begin(), options.arguments.end());
  words.push_back(nullptr);
  execvp(program.c_str(), words.data());
  throw std::system_error(errno, std::generic_category(), "cannot run " + program.string());
}

}  // namespace moemesh::cli
