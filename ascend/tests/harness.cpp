// Runs every test, or those whose name contains the argument.
#include "tests/harness.h"

#include <cstdio>
#include <vector>

namespace ascend_test {
namespace {

std::vector<std::pair<std::string, std::function<void()>>>& all_tests() {
  static std::vector<std::pair<std::string, std::function<void()>>> tests;
  return tests;
}

}  // namespace

Registration::Registration(const char* name, std::function<void()> body) {
  all_tests().emplace_back(name, std::move(body));
}

}  // namespace ascend_test

int main(int argc, char** argv) {
  int ran = 0;
  int failed = 0;
  for (const auto& [name, body] : ascend_test::all_tests()) {
    if (argc > 1 && name.find(argv[1]) == std::string::npos) continue;
    ++ran;
    try {
      body();
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name.c_str(), error.what());
      ++failed;
    }
  }
  std::printf("%d tests, %d failed\n", ran, failed);
  return ran > 0 && failed == 0 ? 0 : 1;
}
