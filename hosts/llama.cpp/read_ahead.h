// Asks the disk for all of a layer's chosen experts at once, where page faults would ask for one
// small piece after another.
#pragma once

#include <span>
#include <vector>

#include "library.h"

namespace moemesh::llama {

class ReadAhead {
 public:
  /// Does nothing while the model seems to be in memory.
  void request(const Tensor& ids, std::span<const Tensor* const> stacks);

 private:
  bool is_paging();

  int64_t faults_ = 0;
  int calls_since_fault_ = 0;
  std::vector<bool> is_chosen_;
};

}  // namespace moemesh::llama
