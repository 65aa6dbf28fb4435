// The user's llama.cpp: a program, the ggml that it is linked to, and that ggml's source.
#pragma once

#include <optional>
#include <string>

#include "system.h"

namespace moemesh::cli {

/// As the shell would find it.
fs::path find_program(const std::string& name);

/// Loads the program's libggml-base into this process, and returns its path. Nothing for a program
/// such as an interpreter, which may open llama.cpp later. Throws for one that can take no back
/// end.
std::optional<fs::path> load_ggml_of(const fs::path& program);

/// ggml's part of a llama.cpp source tree.
struct GgmlSource {
  fs::path folder;
  std::string version;
  /// "unknown" outside git, as in ggml's own build.
  std::string commit;
  /// The text of every header that the back end reads.
  std::string headers;
};

/// `given` is --source, or empty. Without it, the source is the one that the library's build folder
/// names, if it lies in one. Throws if the source is too old, or cannot be that library's.
std::optional<GgmlSource> find_source(const fs::path& given,
                                      const std::optional<fs::path>& library);

}  // namespace moemesh::cli
