#include "ascend/stream_scope.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/brief_lock.h"
#include "core/check.h"
#include "moemesh/ascend.h"

namespace moemesh {
namespace ascend {

/// Hands out the offsets of a workspace, each block above the highest that is still in use. A
/// stream runs its work in order, so a block may be used again as soon as the host lets go of it.
class Arena {
 public:
  /// Returns where the block begins and ends.
  std::pair<int64_t, int64_t> take(int64_t bytes) {
    constexpr int64_t kAlignment = 512;  // transfers are fastest from such addresses
    constexpr int64_t kSpare = 32;       // what aclrtMalloc adds, and asks us to add to each piece
    const auto lock = brief_lock();
    const int64_t begin = ends_.empty() ? 0 : ends_.rbegin()->second;
    const int64_t end = ends_[begin] = begin + round_up(bytes + kSpare, kAlignment);
    peak_ = std::max(peak_, end);
    return {begin, end};
  }

  void give_back(int64_t begin) {
    const auto lock = brief_lock();
    ends_.erase(begin);
  }

  [[nodiscard]] int64_t peak() const { return peak_; }

 private:
  std::map<int64_t, int64_t> ends_;  // by their beginnings; any thread may drop a tensor
  int64_t peak_ = 0;
};

}  // namespace ascend

struct AscendStreamScope::State {
  moe_ascend::CallerStream stream;
  Tensor workspace;  // none while calls block
  State* enclosing;
  std::shared_ptr<ascend::Arena> arena = std::make_shared<ascend::Arena>();

  static State*& innermost() {
    thread_local State* state = nullptr;
    return state;
  }
};

AscendStreamScope::AscendStreamScope(void* stream)
    : state_(std::make_unique<State>(State{{stream}, {}, State::innermost()})) {
  State::innermost() = state_.get();
}

AscendStreamScope::AscendStreamScope(void* stream, const Tensor& workspace)
    : AscendStreamScope(stream) {
  if (workspace.device() == Device{} || !workspace.is_contiguous() ||
      !workspace.storage().is_plain() || !ascend::is_aligned_for_card(workspace.bytes())) {
    fail(
        "AscendStreamScope: workspace must be a contiguous array on a device, aligned to 64 bytes; "
        "got {} on {}",
        describe(workspace), device_name(workspace.device()));
  }
  state_->workspace = workspace;
}

AscendStreamScope::~AscendStreamScope() { State::innermost() = state_->enclosing; }

int64_t AscendStreamScope::workspace_bytes() const { return state_->arena->peak(); }

namespace ascend {

moe_ascend::Stream current_stream() {
  const auto* scope = AscendStreamScope::State::innermost();
  return scope == nullptr ? nullptr : &scope->stream;
}

bool is_queued() {
  const auto* scope = AscendStreamScope::State::innermost();
  return scope != nullptr && scope->workspace.defined();
}

std::shared_ptr<std::byte> borrow_workspace(Device device, int64_t bytes) {
  const auto* scope = AscendStreamScope::State::innermost();
  if (scope == nullptr) return {};
  const Tensor& workspace = scope->workspace;
  const std::pair<int64_t, int64_t> block = scope->arena->take(bytes);
  std::shared_ptr<std::byte> held(nullptr, [arena = scope->arena, block, owner = workspace.owner()](
                                               std::byte*) { arena->give_back(block.first); });
  if (!workspace.defined()) return held;
  if (workspace.device() != device) {
    fail("the workspace is on {}, and the call on {}", device_name(workspace.device()),
         device_name(device));
  }
  if (block.second > workspace.nbytes()) {
    fail(
        "the workspace has {} bytes, and needs at least {}; a blocking scope's workspace_bytes() "
        "gives the size",
        workspace.nbytes(), block.second);
  }
  return {held, workspace.bytes() + block.first};
}

}  // namespace ascend
}  // namespace moemesh
