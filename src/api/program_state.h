#pragma once

#include <span>
#include <string>
#include <vector>

#include "api/bindings.h"
#include "api/recorder.h"
#include "moemesh/program.h"

namespace moemesh {

struct Program::State {
  struct Argument {
    std::string text;
    size_t key_end;
    bool is_written;
  };

  api::Recorded recorded;
  int64_t serial;
  std::vector<int64_t> key = {};
  std::vector<Argument> arguments = {};

  /// Throws unless they are as it was recorded.
  [[gnu::visibility("hidden")]] void bind(std::span<const Tensor> given,
                                          api::Bindings& bindings) const;
};

}  // namespace moemesh
