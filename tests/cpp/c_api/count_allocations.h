#pragma once

#include <cstdint>

namespace moemesh::test {

/// How often any thread has called operator new. The library maps no memory without calling it too.
int64_t allocations();

template <class Call>
int64_t allocations_of(const Call& call) {
  const int64_t before = allocations();
  call();
  return allocations() - before;
}

}  // namespace moemesh::test
