// What the emulator's program and the card's program share: arguments, a stopwatch, exit status.
#pragma once

#include <chrono>
#include <cstdio>
#include <map>
#include <stdexcept>

#include "host/problem.h"

namespace moe_ascend {

using Flags = std::map<std::string, std::string>;

inline int parse_count(const Flags& flags, const std::string& name, int lowest) {
  const std::string& text = flags.at(name);
  const bool is_number =
      !text.empty() && text.size() < 7 && text.find_first_not_of("0123456789") == std::string::npos;
  if (is_number && std::stoi(text) >= lowest) return std::stoi(text);
  throw std::invalid_argument(name + " takes a number from " + std::to_string(lowest) + "; got '" +
                              text + "'");
}

// The problem that a shape and the flags --dtype and --layer name.
inline Problem problem_of(const std::string& shape, const Flags& flags) {
  Problem problem = make_problem(parse_dimensions(shape), flags.at("--dtype"));
  apply_style(problem, flags.at("--layer"));
  return problem;
}

template <typename Work>
double seconds_of(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Calls check(shape, flags) for each shape named, or for `shapes`. `flags` holds the defaults.
// Returns 0, 1 for a failed check or run, or 2 for a wrong call.
template <typename Check>
int run_program(const std::vector<std::string>& arguments, const char* usage,
                std::vector<std::string> shapes, Flags flags, Check check) {
  try {
    std::vector<std::string> named;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const std::string& word = arguments[i];
      if (word == "--help") return std::fputs(usage, stdout) < 0 ? 1 : 0;
      if (word.rfind("--", 0) != 0) {
        parse_dimensions(word);
        named.push_back(word);
      } else if (flags.count(word) == 0) {
        throw std::invalid_argument("unknown option " + word);
      } else if (++i == arguments.size()) {
        throw std::invalid_argument(word + " needs a value");
      } else {
        flags[word] = arguments[i];
      }
    }
    if (!named.empty()) shapes = named;
    bool passed = true;
    for (const std::string& shape : shapes) passed = check(shape, flags) && passed;
    std::puts(passed ? "PASSED" : "FAILED");
    return passed ? 0 : 1;
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "error: %s\n%s", error.what(), usage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

}  // namespace moe_ascend
