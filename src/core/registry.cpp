#include "core/registry.h"

#include "core/check.h"

namespace moemesh {

std::string describe(const KernelKey& key) {
  return fmt::format("{} on {}{}", dtype_name(key.dtype), backend_name(key.backend),
                     key.layout == Layout::Packed ? ", with packed weights" : "");
}

void fail_without_kernel(const KernelKey& key) { fail("there is no kernel for {}", describe(key)); }

}  // namespace moemesh
