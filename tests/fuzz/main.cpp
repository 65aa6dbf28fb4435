// libFuzzer's entry points. The last argument is the corpus folder, whose name picks the target.
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "targets.h"

namespace {

const moemesh::fuzz::Target* chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  // A finding is replayed by its own path, which lies in a folder of the same name.
  const std::filesystem::path last = (*argv)[*argc - 1];
  const bool replay = std::filesystem::is_regular_file(last);
  for (const moemesh::fuzz::Target& target : moemesh::fuzz::targets()) {
    if ((replay ? last.parent_path() : last).filename() == target.name) chosen = &target;
  }
  if (chosen == nullptr) {
    std::fputs("expected a folder named safetensors, gguf, npy or config, or a file in one\n",
               stderr);
    std::exit(2);
  }
  if (replay) return 0;
  std::filesystem::create_directories(last);
  int number = 0;
  for (const std::string& seed : chosen->seeds()) {
    std::ofstream(last / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->read({reinterpret_cast<const char*>(data), size});
  return 0;
}
