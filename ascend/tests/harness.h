// The least that the tests need, so that this project builds with nothing but a compiler.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace ascend_test {

struct Registration {
  Registration(const char* name, std::function<void()> body);
};

inline void expect(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

// The message of the std::invalid_argument that `call` must throw.
inline std::string rejection_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  throw std::runtime_error("a wrong call was accepted");
}

inline void expect_rejection(const std::string& words, const std::function<void()>& call) {
  const std::string message = rejection_of(call);
  expect(message.find(words) != std::string::npos, "'" + message + "' lacks '" + words + "'");
}

}  // namespace ascend_test

#define TEST(name)                                                  \
  static void name();                                               \
  static const ascend_test::Registration name##_entry(#name, name); \
  static void name()

#define CHECK(condition)         \
  ascend_test::expect(condition, \
                      std::string(__FILE__ ":") + std::to_string(__LINE__) + ": " #condition)
