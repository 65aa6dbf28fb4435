#pragma once

#include "moemesh/export.h"

namespace moemesh {

/// While it lives, this thread's ops and copies on an Ascend card are queued on the caller's
/// aclrtStream, behind whatever the caller has put there. They are complete when they return.
///
/// The stream must belong to the card's default context. ascend-sim has no streams and ignores it.
class MOEMESH_API AscendStreamScope {
 public:
  explicit AscendStreamScope(void* stream);
  ~AscendStreamScope();
  AscendStreamScope(const AscendStreamScope&) = delete;
  AscendStreamScope& operator=(const AscendStreamScope&) = delete;

 private:
  void* previous_;
};

}  // namespace moemesh
