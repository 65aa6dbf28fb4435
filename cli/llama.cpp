// `moemesh llama`: becomes the user's program, with our library preloaded into it. Under an MPI
// launcher only rank 0 does, and the others work for it.
#include <dlfcn.h>
#include <fmt/format.h>
#include <moemesh/c_api.h>
#include <moemesh/files.h>
#include <moemesh/mesh.h>
#include <moemesh/runtime.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>

#include "commands.h"

namespace moemesh::cli {
namespace {

namespace fs = std::filesystem;

/// As the shell would find it.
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

/// Inside a static build, our library would never be called, and so could not say why.
void inspect_program(const fs::path& program) {
  std::ostringstream contents;
  contents << std::ifstream(program, std::ios::binary).rdbuf();
  const auto has = [&](const char* text) {
    return contents.view().find(text) != std::string::npos;
  };
  if (has("libllama") || has("libggml.so") || has("libggml-base.so")) return;
  if (has("GGML_ASSERT")) {
    throw std::runtime_error(
        fmt::format("{} is a static build of llama.cpp, which moemesh cannot enter. Use a release "
                    "of llama.cpp, or build it with -DBUILD_SHARED_LIBS=ON",
                    program.string()));
  }
  fmt::print(stderr,
             "moemesh: {} is not linked to llama.cpp. If it opens a shared one, a line here will "
             "say what moemesh took over\n",
             program.filename().string());
}

/// The option goes to the library as this variable, which the user may have set instead.
void pass_choice(const char* variable, const std::string& option,
                 std::initializer_list<std::string_view> choices) {
  if (!option.empty()) setenv(variable, option.c_str(), 1);
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0' || std::ranges::count(choices, value) > 0) return;
  throw std::runtime_error(
      fmt::format("{} must be one of {}; got '{}'", variable, fmt::join(choices, ", "), value));
}

void pass_settings(const LlamaOptions& options) {
  pass_choice("MOEMESH_PACK", options.pack, {"auto", "off", "compact", "fast"});
  pass_choice("MOEMESH_PLAN", options.plan, {"auto", "ep", "tp"});
  // These read MOEMESH_ISA and MOEMESH_TIMEOUT.
  cpu_info();
  timeout();
  if (options.trace.empty()) return;
  require_writable(options.trace);
  setenv("MOEMESH_LLAMA_TRACE", fs::absolute(options.trace).c_str(), 1);
}

void append_to_variable(const char* name, const std::string& item) {
  const char* list = std::getenv(name);
  setenv(name, (list == nullptr || *list == '\0' ? item : list + (":" + item)).c_str(), 1);
}

void preload(const fs::path& library) {
  if (!fs::exists(library)) throw std::runtime_error(library.string() + " is missing");
  if (library.string().find_first_of(":;") != std::string::npos) {
    throw std::runtime_error(fmt::format(
        "{} cannot be preloaded. Install moemesh in a path without : or ;", library.string()));
  }
  // A space separates the items of LD_PRELOAD, but not those of LD_LIBRARY_PATH.
  const bool has_space = library.string().find(' ') != std::string::npos;
  if (has_space) append_to_variable("LD_LIBRARY_PATH", library.parent_path());
  append_to_variable("LD_PRELOAD", has_space ? library.filename() : library);
}

/// Each of them would run the whole program.
void refuse_tasks_without_mpi() {
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  const bool is_chosen = std::getenv("MOEMESH_MPI_PLUGIN") != nullptr ||
                         std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr;
  if (tasks == nullptr || std::atoi(tasks) < 2 || is_chosen) return;
  throw std::runtime_error(
      fmt::format("srun has started {} tasks that cannot find each other. Give it --mpi=pmix, or "
                  "--mpi=pmi2 for "
                  "MPICH. With MOEMESH_MPI_PLUGIN=none, each runs alone",
                  tasks));
}

int follow_rank_0() {
  // Some launchers send Ctrl-C to every rank, and it is for the program to say what that means.
  std::signal(SIGINT, SIG_IGN);
  if (moemesh_follow(nullptr) != MOEMESH_OK) throw std::runtime_error(moemesh_last_error());
  return 0;
}

/// MPI can be joined only once, and a program may be a script that starts others. So the ranks go
/// to whichever process first removes this file.
void offer_ranks() {
  std::string claim = fs::absolute(fs::temp_directory_path() / "moemesh-ranks-XXXXXX");
  const int file = mkstemp(claim.data());
  if (file < 0) throw std::system_error(errno, std::generic_category(), "cannot create " + claim);
  close(file);
  setenv("MOEMESH_LLAMA_RANKS", claim.c_str(), 1);
  setenv("MOEMESH_LLAMA_LAUNCHED", std::to_string(getpid()).c_str(), 1);
}

}  // namespace

std::string llama_library() {
  Dl_info library{};
  dladdr(dlsym(RTLD_DEFAULT, "moemesh_version"), &library);
  return fs::canonical(library.dli_fname).replace_filename("libmoemesh-llama.so");
}

int llama(const LlamaOptions& options) {
  const std::optional<int> rank = announced_rank();
  // A rank waits only for what the others have left to do when its own share is done.
  if (rank) setenv("MOEMESH_TIMEOUT", "30", /*replace=*/0);
  if (rank > 0) return follow_rank_0();
  if (!rank) refuse_tasks_without_mpi();
  const fs::path program = find_program(options.program);
  pass_settings(options);
  inspect_program(program);
  preload(llama_library());
  if (rank) offer_ranks();

  std::vector<char*> words = {const_cast<char*>(options.program.c_str())};
  words.insert(words.end(), options.arguments.begin(), options.arguments.end());
  words.push_back(nullptr);
  execvp(program.c_str(), words.data());
  throw std::system_error(errno, std::generic_category(), "cannot run " + program.string());
}

}  // namespace moemesh::cli
