#include "core/registry.h"

#include <fmt/core.h>

namespace moemesh {

std::string describe(const KernelKey& key) {
  return fmt::format("{} on {}{}", dtype_name(key.dtype), backend_name(key.backend),
                     key.layout == Layout::Packed ? ", with packed weights" : "");
}

}  // namespace moemesh
