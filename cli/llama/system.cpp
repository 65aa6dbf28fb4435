#include "system.h"

#include <cstdio>
#include <fstream>
#include <sstream>
#include <system_error>

namespace moemesh::cli {

std::string contents_of(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(text).str();
}

std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return word + "'";
}

Finished run_shell(const std::string& command) {
  FILE* pipe = popen(("exec </dev/null 2>&1; " + command).c_str(), "r");
  if (pipe == nullptr) throw std::system_error(errno, std::generic_category(), "cannot run sh");
  std::string output;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
  return {pclose(pipe) == 0, output};
}

}  // namespace moemesh::cli
