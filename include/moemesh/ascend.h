#pragma once

#include <cstdint>
#include <memory>

#include "moemesh/export.h"
#include "moemesh/tensor.h"

namespace moemesh {

/// While it lives, this thread's ops and copies on an Ascend card go on the caller's aclrtStream,
/// behind whatever the caller has put there.
///
/// The stream must belong to the thread's current context, or to the card's default context if the
/// thread has none on that card. Null is that context's default stream, as in ACL. ascend-sim has
/// no streams and ignores it.
class MOEMESH_API AscendStreamScope {
 public:
  /// Calls are complete when they return.
  explicit AscendStreamScope(void* stream);

  /// Calls are only queued, so a graph can capture them. They never wait, allocate on the card or
  /// copy to or from the host, and throw where they would have to. All their memory comes from
  /// `workspace`, a contiguous array on the card that is aligned to 64 bytes (512 is fastest): also
  /// any result that has no `out`, which the next scope or replay on that workspace overwrites. A
  /// bad id or an overflow gives NaN.
  AscendStreamScope(void* stream, const Tensor& workspace);

  ~AscendStreamScope();
  AscendStreamScope(const AscendStreamScope&) = delete;
  AscendStreamScope& operator=(const AscendStreamScope&) = delete;

  /// The workspace that the calls so far need. A blocking scope counts it too, to size one.
  [[nodiscard]] int64_t workspace_bytes() const;

  /// For the library's own use.
  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace moemesh
