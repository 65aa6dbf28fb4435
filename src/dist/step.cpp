#include "dist/step.h"

#include <cxxabi.h>

#include <algorithm>

#include "core/brief_lock.h"
#include "core/check.h"
#include "dist/recorder.h"
#include "dist/world.h"

namespace moemesh::dist {

Step::Step(const std::vector<int>& ranks, std::string_view op) : ranks_(ranks), op_(op) {
  if (ranks.size() < 2 || recorder() != nullptr) return;
  World& joined = world();
  if (joined.is_led()) fail("{}: rank 0 leads the others, so they make no call of their own", op);
  if (std::ranges::find(ranks, joined.rank()) == ranks.end()) return;
  try {
    joined.connect(op, ranks);
  } catch (...) {
    joined.report({}, {});  // Ranks that are connected already may be waiting.
    throw;
  }
  const auto lock = brief_lock();
  for (const int member : ranks) {
    World::Peer& peer = joined.peers_[member];
    ++peer.calls.back();
    peer.calls.push_back(0);
    peer.knows_error = false;
  }
  world_ = &joined;
}

Step::~Step() {
  if (world_ == nullptr) return;
  const auto lock = brief_lock();
  for (const int member : ranks_) world_->peers_[member].calls.pop_back();
}

void Step::report() const {
  if (world_ != nullptr) world_->report(ranks_, header_of_current_exception(op_));
}

Header header_of_current_exception(std::string_view op) {
  Header header{.kind = Header::Kind::Failed};
  std::string_view text = "an exception of an unknown type";
  try {
    throw;
  } catch (const std::exception& error) {
    if (dynamic_cast<const InvalidArgument*>(&error) != nullptr) {
      header.kind = Header::Kind::CallersMistake;
    }
    text = error.what();  // The caller's handler keeps it alive.
  } catch (const abi::__forced_unwind&) {
    throw;  // A cancelled thread must go on unwinding.
  } catch (...) {
    // The ranks must still hear of it.
  }
  // Python's errors come with a traceback, which ends in the message.
  if (text.starts_with("Traceback")) {
    text = text.substr(0, text.find_last_not_of('\n') + 1);
    text.remove_prefix(text.rfind('\n') + 1);
  }
  if (text.starts_with(op) && text.substr(op.size()).starts_with(": ")) {
    text.remove_prefix(op.size() + 2);
  }
  header.set_text(text);
  return header;
}

}  // namespace moemesh::dist
