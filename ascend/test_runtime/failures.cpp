// Failures on demand, for the tests of report.sh: ACL_TEST_FAILURES="MoeCombine=crash ...".
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <sstream>

#include "test_runtime/state.h"

namespace acl_test {
namespace {

// SIGALRM tells `timeout` that the time is up, so a test need not wait for it.
[[noreturn]] void hang() {
  if (const char* watchdog = std::getenv("ACL_TEST_WATCHDOG")) kill(std::stoi(watchdog), SIGALRM);
  while (true) pause();
}

}  // namespace

Task with_any_failure(Task task) {
  const char* listed = std::getenv("ACL_TEST_FAILURES");
  if (listed == nullptr) return task;
  const std::map<std::string, Task> failures = {
      {"idle", [] {}},
      {"error", [] { throw std::invalid_argument("an injected error"); }},
      {"crash", [] { std::raise(SIGSEGV); }},
      {"hang", hang}};
  const std::string prefix = std::string(state().function) + "=";
  std::istringstream words(listed);
  for (std::string word; words >> word;) {
    if (word.rfind(prefix, 0) == 0) return failures.at(word.substr(prefix.size()));
  }
  return task;
}

}  // namespace acl_test
