// Asks the disk for all of a layer's chosen experts at once, where page faults would ask for one
// small piece after another.
#pragma once

#include <ggml.h>

#include <initializer_list>
#include <vector>

namespace moemesh::llama {

class ReadAhead {
 public:
  /// Skips null and packed stacks. Does nothing while the model seems to be in memory.
  void request(const ggml_tensor& ids, std::initializer_list<const ggml_tensor*> stacks);

 private:
  bool is_paging();

  int64_t faults_ = 0;
  int calls_since_fault_ = 0;
  std::vector<bool> is_chosen_;
};

}  // namespace moemesh::llama
