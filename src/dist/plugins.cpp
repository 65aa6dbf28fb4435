#include "dist/plugins.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "core/check.h"

namespace moemesh::dist {
namespace {

namespace fs = std::filesystem;

// MPI's own components look for its symbols in the global scope.
constexpr int kGlobally = RTLD_NOW | RTLD_GLOBAL;

std::vector<const char*> names_of_launchers_mpi() {
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) return {"libmpi.so.40"};
  // Debian has its own name for MPICH's library.
  if (std::getenv("PMIX_RANK") != nullptr)
    return {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12"};
  return {"libmpi.so.12", "libmpich.so.12", "libmpi.so.40"};
}

/// The `lib` beside each program that led to this process. The launcher is one of them, and its
/// library need not be on the system's search path.
std::vector<fs::path> folders_of_ancestors() {
  std::vector<fs::path> folders;
  for (pid_t process = getppid(); process > 1;) {
    const fs::path facts = fs::path("/proc") / std::to_string(process);
    std::error_code error;
    const fs::path program = fs::read_symlink(facts / "exe", error);
    if (!error) folders.push_back(program.parent_path().parent_path() / "lib");
    std::ifstream status(facts / "status");
    for (std::string word; status >> word && word != "PPid:";) {
    }
    process = 0;
    status >> process;
  }
  return folders;
}

/// MPI's ports ask for no password, and ranks on one host need none of them.
void keep_to_this_host() {
  const auto are_equal = [](const char* one, const char* other) {
    const char* count = std::getenv(one);
    const char* all = std::getenv(other);
    return count != nullptr && all != nullptr && std::string_view(count) == all;
  };
  const auto suggest = [](const char* name, const char* value) {
    setenv(name, value, /*replace=*/0);
  };
  if (are_equal("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE")) {
    suggest("OMPI_MCA_pml", "ob1");
    suggest("OMPI_MCA_btl", "self,vader");
  } else if (are_equal("MPI_LOCALNRANKS", "PMI_SIZE")) {
    suggest("UCX_TLS", "self,sm");
    for (const char* name :
         {"FI_TCP_IFACE", "FI_SOCKETS_IFACE", "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE"})
      suggest(name, "lo");
  }
}

void load_mpi() {
  if (dlsym(RTLD_DEFAULT, "MPI_Init") != nullptr) return;
  keep_to_this_host();
  const std::vector<const char*> names = names_of_launchers_mpi();
  for (const char* name : names) {
    if (dlopen(name, kGlobally | RTLD_NOLOAD) != nullptr) return;
  }
  std::vector<fs::path> folders = folders_of_ancestors();
  folders.emplace_back();
  for (const fs::path& folder : folders) {
    for (const char* name : names) {
      if (dlopen((folder / name).c_str(), kGlobally) != nullptr) return;
    }
  }
  fail<Error>(
      "an MPI launcher started this process, but its library does not load: found no {}. Add its "
      "folder to LD_LIBRARY_PATH, or set MOEMESH_MPI_PLUGIN=none to run each process alone",
      fmt::join(names, " or "));
}

std::string suitable_plugin() {
  if (const char* chosen = std::getenv("MOEMESH_MPI_PLUGIN"); chosen != nullptr && *chosen != '\0')
    return chosen;
  load_mpi();
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(load_mpi), &library);
  const bool is_open_mpi = dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world") != nullptr;
  return fs::path(library.dli_fname == nullptr ? "" : library.dli_fname)
      .replace_filename(is_open_mpi ? "libmoemesh_openmpi.so" : "libmoemesh_mpich.so");
}

}  // namespace

std::unique_ptr<Communicator> open_communicator(int announced) {
  void* plugin = dlopen(suitable_plugin().c_str(), kGlobally);
  void* open = plugin == nullptr ? nullptr : dlsym(plugin, kOpenCommunicator);
  if (open == nullptr) {
    fail<Error>(
        "an MPI launcher started this process, but the MPI plug-in does not load: {}. Set "
        "MOEMESH_MPI_PLUGIN to a plug-in's path, or to 'none' to run each process alone",
        dlerror());
  }
  std::unique_ptr<Communicator> communicator(reinterpret_cast<OpenCommunicator>(open)());
  if (announced != 0 && communicator->size() != announced) {
    fail<Error>("the launcher started {} ranks, but MPI sees {}: its library is of another MPI",
                announced, communicator->size());
  }
  return communicator;
}

}  // namespace moemesh::dist
