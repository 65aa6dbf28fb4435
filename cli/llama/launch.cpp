// `moemesh llama`: becomes the user's program, with the back end loaded into it. Under an MPI
// launcher only rank 0 does, and the others hold experts for it.
#include <dlfcn.h>
#include <fmt/core.h>
#include <moemesh/c_api.h>
#include <moemesh/mesh.h>
#include <unistd.h>

#include <csignal>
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

int follow_rank_0() {
  // Some launchers send Ctrl-C to every rank, and it is for the program to say what that means.
  std::signal(SIGINT, SIG_IGN);
  if (moemesh_follow(nullptr) != MOEMESH_OK) throw std::runtime_error(moemesh_last_error());
  return 0;
}

/// MPI can be joined only once, and a program may be a script that starts others. So the ranks go
/// to whichever process first removes this file.
void offer_ranks(const LlamaOptions& options) {
  std::string claim = fs::absolute(fs::temp_directory_path() / "moemesh-ranks-XXXXXX");
  const int file = mkstemp(claim.data());
  if (file < 0) throw std::system_error(errno, std::generic_category(), "cannot create " + claim);
  close(file);
  setenv("MOEMESH_LLAMA_RANKS", claim.c_str(), 1);
  setenv("MOEMESH_LLAMA_LAUNCHED", std::to_string(getpid()).c_str(), 1);
  setenv("MOEMESH_LLAMA_LIBRARY", own_library().c_str(), 1);
  if (!options.plan.empty()) setenv("MOEMESH_PLAN", options.plan.c_str(), 1);
  // Rank 0 waits only for what the others have left to do when its own share is done.
  setenv("MOEMESH_TIMEOUT", "30", /*replace=*/0);
}

}  // namespace

int llama(const LlamaOptions& options) {
  const std::optional<int> rank = announced_rank();
  if (rank > 0) return follow_rank_0();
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
  if (!options.trace.empty()) setenv("MOEMESH_LLAMA_TRACE", fs::absolute(options.trace).c_str(), 1);
  if (rank) offer_ranks(options);

  std::vector<char*> words = {const_cast<char*>(options.program.c_str())};
  words.insert(words.end(), options.arguments.begin(), options.arguments.end());
  words.push_back(nullptr);
  execvp(program.c_str(), words.data());
  throw std::system_error(errno, std::generic_category(), "cannot run " + program.string());
}

}  // namespace moemesh::cli
