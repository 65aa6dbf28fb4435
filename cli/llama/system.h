// Files and other programs, as `moemesh llama` needs them.
#pragma once

#include <filesystem>
#include <string>

namespace moemesh::cli {

namespace fs = std::filesystem;

/// Empty if the file cannot be read.
std::string contents_of(const fs::path& path);

/// One word of a shell command.
std::string shell_word(const std::string& text);

struct Finished {
  bool has_succeeded;
  std::string output;
};

/// Runs a shell command away from our standard streams, which belong to the user's program.
Finished run_shell(const std::string& command);

}  // namespace moemesh::cli
