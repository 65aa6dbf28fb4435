#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "moemesh/layer.h"

namespace moemesh::fuzz {

struct Target {
  std::string_view name;
  /// Reads the bytes as this kind of file, and every tensor that it finds. Returns the layers that
  /// they describe, which view the bytes. A clean refusal is no failure; anything else throws.
  std::vector<LayerSpec> (*read)(std::string_view bytes);
  std::vector<std::string> (*seeds)();
};

const std::array<Target, 4>& targets();

}  // namespace moemesh::fuzz
