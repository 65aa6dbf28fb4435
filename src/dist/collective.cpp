#include "dist/collective.h"

#include "core/check.h"
#include "core/tracing.h"
#include "core/views.h"
#include "dist/recorder.h"

namespace moemesh::dist {
namespace {

/// Each side of quantised weights travels as a message of its own.
std::vector<Message> messages_of(const std::vector<Parcel>& parcels) {
  std::vector<Message> messages;
  for (const Parcel& parcel : parcels) {
    if (parcel.data.numel() == 0) continue;
    const auto add = [&](const Tensor& part) {
      messages.push_back(
          {parcel.peer, part.bytes(), part.storage().value_bytes(part.shape()), part.owner()});
    };
    add(parcel.data);
    for_each_side(parcel.data, add);
  }
  return messages;
}

}  // namespace

Collective::Collective(const Purpose& purpose, std::vector<int> group, const Shape& counts)
    : op_(purpose.op),
      world_(world()),
      group_(std::move(group)),
      exceptions_before_(std::uncaught_exceptions()),
      counts_(counts.empty() ? Shape(group_.size()) : counts) {
  if (recorder() != nullptr) fail("{}: the ranks cannot meet while a program is recorded", op_);
  if (group_.size() < 2) return;
  turn_.emplace(world_, op_);
  Header header{.kind = Header::Kind::Ready, .fingerprint = purpose.fingerprint};
  header.set_text(fmt::format("{}({})", op_, purpose.detail));
  std::vector<Header> headers(group_.size(), header);
  for (size_t member = 0; member < headers.size(); ++member) {
    headers[member].count = counts_[member];
  }
  headers = world_.meet(op_, group_, std::move(headers));
  for (size_t member = 0; member < headers.size(); ++member) {
    counts_[member] = headers[member].count;
  }
}

Collective::~Collective() {  // NOLINT(bugprone-exception-escape)
  if (!turn_ || std::uncaught_exceptions() == exceptions_before_) return;
  world_.fail_for_good(
      fmt::format("{}: rank {} failed in the middle of a collective", op_, world_.rank()));
}

int64_t Collective::transfer(std::string_view name, const std::vector<Parcel>& sends,
                             const std::vector<Parcel>& receives) {
  world_.deliver(op_, group_, Channel::Payload, messages_of(sends), messages_of(receives));
  int64_t bytes = 0;
  for (const Parcel& parcel : sends) bytes += parcel.data.nbytes();
  if (TraceEvent* event = tracing::current_event()) {
    if (name != last_name_) event->collectives.push_back({std::string(name), 0});
    event->collectives.back().bytes_sent += bytes;
  }
  last_name_ = name;
  return bytes;
}

}  // namespace moemesh::dist
