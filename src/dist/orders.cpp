#include "dist/orders.h"

#include <algorithm>
#include <limits>

#include "core/check.h"
#include "core/tracing.h"
#include "core/views.h"
#include "dist/pieces.h"
#include "dist/state.h"
#include "dist/step.h"

namespace moemesh::dist {
namespace {

/// How an order holds a tensor.
enum class Operand : uint8_t { None, Values, Resident, ViewOfCopy };

// A rank polls between two layers, a prompt's too, and in an idle server wakes 50 times a second.
constexpr double kPollingSeconds = 0.2;
constexpr double kLongestSleep = 20e-3;

std::map<std::string_view, Task>& registered_tasks() {
  static auto* const tasks = new std::map<std::string_view, Task>();
  return *tasks;
}

Tensor run_task(const Tensor& order, Residents& residents) {
  Instructions instructions(order, residents);
  const auto name = instructions.read<std::string_view>();
  const auto task = registered_tasks().find(name);
  if (task == registered_tasks().end()) fail<Error>("this moemesh has no task called {}", name);
  const Unaccompanied alone;
  return task->second(instructions);
}

/// The contiguous bytes of a task's result.
Tensor answer_of(const Tensor& result) {
  if (!result.defined()) return Tensor::empty({0}, DType::UInt8);
  const Tensor piece =
      contiguous_on_host(result.is_distributed() ? state_of(result).local : result);
  return Tensor::view(piece.bytes(), {piece.nbytes()}, DType::UInt8, {}, piece.owner());
}

/// The first `count` bytes of `room`, which grows if it must, and then keeps its first `kept`.
Tensor take_room(Tensor& room, int64_t count, int64_t kept = 0) {
  if (!room.defined() || count > room.numel()) {
    // The slack spares large arrays a second copy when the small ones follow.
    const Tensor larger = Tensor::empty({count + count / 8 + 1024}, DType::UInt8);
    if (kept > 0) std::memcpy(larger.bytes(), room.bytes(), kept);
    room = larger;
  }
  return room.slice(0, 0, count);
}

Message message_of(int peer, const Tensor& bytes) {
  return {peer, bytes.bytes(), bytes.numel(), bytes.owner()};
}

Message message_of(int peer, const std::shared_ptr<Header>& header) {
  return {peer, reinterpret_cast<std::byte*>(header.get()), sizeof(Header), header};
}

void require_answer(std::string_view task, int rank, const Header& header) {
  if (header.kind == Header::Kind::CallersMistake) {
    fail("{}: on rank {}: {}", task, rank, header.text.data());
  }
  if (header.kind == Header::Kind::Failed) {
    fail<CommunicationError>("{}: rank {} failed: {}", task, rank, header.text.data());
  }
}

}  // namespace

RegisterTask::RegisterTask(std::string_view name, Task task) { registered_tasks()[name] = task; }

Instructions::Instructions(Tensor bytes, Residents& residents)
    : bytes_(std::move(bytes)), residents_(residents) {}

std::span<const std::byte> Instructions::take(int64_t count) {
  if (count < 0 || count > bytes_.numel() - taken_) {
    fail<Error>("an order ends too soon; all ranks must run the same build of moemesh");
  }
  return {bytes_.bytes() + std::exchange(taken_, taken_ + count), static_cast<size_t>(count)};
}

Order& Order::operator<<(std::string_view text) {
  *this << std::ssize(text);
  std::ranges::copy(std::as_bytes(std::span(text)), append(std::ssize(text)).begin());
  return *this;
}

Instructions& Instructions::operator>>(std::string_view& text) {
  const std::span<const std::byte> letters = take(read<int64_t>());
  text = {reinterpret_cast<const char*>(letters.data()), letters.size()};
  return *this;
}

Order& Order::operator<<(const Dims& dims) {
  *this << static_cast<uint8_t>(dims.size());
  for (const int64_t size : dims) *this << size;
  return *this;
}

Instructions& Instructions::operator>>(Dims& dims) {
  dims = {};
  for (auto left = read<uint8_t>(); left > 0; --left) dims.push_back(read<int64_t>());
  return *this;
}

Order& Order::operator<<(const Tensor& tensor) {
  if (!tensor.defined()) return *this << Operand::None;
  if (tensor.is_distributed()) {
    return *this << Operand::Resident << state_of(tensor).lineage.fingerprint;
  }
  if (!tensor.storage().is_plain() || tensor.is_list()) {
    fail("{}: weights that lie on several ranks cannot be mixed with others; got {}", task_,
         describe(tensor));
  }
  const auto& copy_at = residents().copy_at;
  if (auto copy = copy_at.upper_bound(tensor.bytes()); copy != copy_at.begin()) {
    const auto [first, number] = *--copy;
    const int64_t offset = tensor.bytes() - first;
    const auto [begin, end] = spanned_bytes(tensor);
    if (offset + begin >= 0 && offset + end <= residents().tensors.at(number).numel()) {
      return *this << Operand::ViewOfCopy << tensor.dtype() << tensor.shape() << number << offset
                   << tensor.byte_strides();
    }
  }
  *this << Operand::Values << tensor.dtype() << tensor.shape();
  Tensor::view(append(tensor.nbytes()).data(), tensor.shape(), tensor.dtype()).copy_from(tensor);
  return *this;
}

Instructions& Instructions::operator>>(Tensor& tensor) {
  const auto operand = read<Operand>();
  if (operand == Operand::None) return *this;
  if (operand == Operand::Resident) {
    tensor = residents_.tensors.at(read<uint64_t>());
    return *this;
  }
  const auto dtype = read<DType>();
  const auto dims = read<Dims>();
  if (operand == Operand::Values) {
    tensor = Tensor::view(take(Storage{dtype}.value_bytes(dims)).data(), dims, dtype);
    return *this;
  }
  const std::byte* copy = residents_.tensors.at(read<uint64_t>()).bytes();
  const auto offset = read<int64_t>();
  tensor = Tensor::view(copy + offset, dims, dtype, read<Dims>());
  return *this;
}

std::span<std::byte> Order::append(int64_t count) {
  std::byte* end = take_room(residents().order, length_ + count, length_).bytes() + length_;
  length_ += count;
  return {end, static_cast<size_t>(count)};
}

Order::Order(std::string_view task) : task_(task), world_(world()), turn_(world_, task) {
  if (world_.rank() != 0) fail("{}: only rank 0 leads; this is rank {}", task, world_.rank());
  if (world_.has_failed()) fail<CommunicationError>("{}: {}", task, world_.failure_);
  *this << task;
}

void Order::transfer(Channel channel, const std::vector<Message>& sends,
                     const std::vector<Message>& receives) {
  if (sends.empty() && receives.empty()) return;
  Communicator& link = *world_.communicator_;
  int alarmed_by = 0;
  const auto lasts = [&] {
    for (int rank = 1; rank < world_.size(); ++rank) {
      if (link.has_arrived(Channel::Alarm, rank)) alarmed_by = rank;
    }
    return alarmed_by == 0;
  };
  const double seconds = timeout();
  const std::vector<int> late = link.transfer(
      channel, sends, receives,
      {.seconds = seconds, .lasts = std::ref(lasts), .polling_seconds = kPollingSeconds});
  if (alarmed_by != 0) throw CommunicationError(world_.read_alarm(alarmed_by));
  if (late.empty()) return;
  fail<CommunicationError>(
      "rank {} is lost: it has not answered for {} s, which MOEMESH_TIMEOUT changes", late.front(),
      seconds);
}

std::vector<Tensor> Order::exchange(int first, int end) {
  const Tensor order = take_room(residents().order, length_);
  const auto opening =
      std::make_shared<Header>(Header{.kind = Header::Kind::Order, .count = order.numel()});
  std::vector<std::shared_ptr<Header>> headers(end);
  std::vector<Message> openings, orders, closings, payloads;
  for (int rank = std::max(first, 1); rank < end; ++rank) {
    openings.push_back(message_of(rank, opening));
    orders.push_back(message_of(rank, order));
    closings.push_back(message_of(rank, headers[rank] = std::make_shared<Header>()));
  }
  std::vector<Tensor> answers(end);
  std::exception_ptr own_error;
  try {
    transfer(Channel::Header, openings, {});
    transfer(Channel::Payload, orders, {});
    try {
      if (first == 0) answers[0] = run_task(order, residents());
    } catch (...) {
      own_error = std::current_exception();  // The answers must still be read.
    }
    transfer(Channel::Header, {}, closings);
    for (int rank = std::max(first, 1); rank < end; ++rank) {
      world_.peers_[rank].has_left = headers[rank]->kind == Header::Kind::Leaving;
      if (world_.peers_[rank].has_left) fail<CommunicationError>("rank {} has exited", rank);
      answers[rank] = take_room(residents().answers[rank], headers[rank]->count);
      if (headers[rank]->count > 0) payloads.push_back(message_of(rank, answers[rank]));
    }
    transfer(Channel::Payload, {}, payloads);
  } catch (const std::exception& error) {
    world_.fail_for_good(error.what());
    world_.sound_alarm();
    fail<CommunicationError>("{}: {}", task_, error.what());
  }
  if (TraceEvent* event = tracing::current_event()) {
    event->collectives.push_back({"order", order.numel() * std::ssize(orders)});
  }
  if (own_error) std::rethrow_exception(own_error);
  for (int rank = std::max(first, 1); rank < end; ++rank)
    require_answer(task_, rank, *headers[rank]);
  return answers;
}

std::vector<Tensor> Order::run() {
  std::vector<Tensor> answers = exchange(0, world_.size());
  for (Tensor& answer : answers) answer = answer_of(answer).clone();
  return answers;
}

Tensor Order::run_on(int rank) { return answer_of(exchange(rank, rank + 1).back()).clone(); }

void Order::run_into(const Tensor& out) {
  const tracing::Scope trace("all_ranks");
  std::vector<Tensor> pieces = exchange(0, world_.size());
  const Tensor own = pieces[0];
  const State& state = state_of(own);
  if (out.shape() != own.shape() || out.storage() != own.storage() || overlaps_itself(out)) {
    fail("{}: out must be {} and not overlap itself; got {}", task_,
         describe(Tensor::view(nullptr, own.shape(), own.dtype())), describe(out));
  }
  pieces[0] = answer_of(own);
  const Shape& mesh = state.mesh.shape();
  std::vector<std::pair<int, spmd::Box>> first_terms;
  for (int rank = 0; rank < world_.size(); ++rank) {
    Shape at = spmd::coordinate_at(mesh, rank);
    spmd::Box box = spmd::box_at(own.shape(), mesh, state.placements, at);
    const Tensor bytes = pieces[rank];
    pieces[rank] =
        Tensor::view(bytes.bytes(), spmd::box_shape(box), state.local.dtype(), {}, bytes.owner());
    if (pieces[rank].nbytes() != bytes.numel()) {
      fail<CommunicationError>("{}: rank {} answered with {} bytes for {}", task_, rank,
                               bytes.numel(), describe(pieces[rank]));
    }
    for (size_t dim = 0; dim < at.size(); ++dim) {
      if (state.placements[dim].is_partial()) at[dim] = 0;
    }
    // Terms are added in the order of the ranks, as a reshard adds them.
    if (const int64_t first = spmd::position_of(mesh, at); first != rank) {
      add_into(pieces[first], pieces[rank]);
    } else {
      first_terms.emplace_back(rank, std::move(box));
    }
  }
  for (const auto& [rank, box] : first_terms) {
    view_box(out, spmd::whole_box(own.shape()), box).copy_from(pieces[rank]);
  }
  trace.commit();
}

void Order::follow() {
  World& joined = world();
  if (joined.rank() == 0) fail("follow: rank 0 leads");
  joined.start_being_led();
  const World::Turn turn(joined, "follow");
  try {
    answer_orders(joined);
  } catch (const std::exception& error) {
    joined.fail_for_good(fmt::format("rank {} is lost: {}", joined.rank(), error.what()));
    joined.sound_alarm();
    throw;
  }
}

void Order::answer_orders(World& joined) {
  Communicator& link = *joined.communicator_;
  // Rank 0 may be idle for days. If it dies, the launcher ends the job.
  const Patience endless{.seconds = std::numeric_limits<double>::infinity(),
                         .polling_seconds = kPollingSeconds,
                         .longest_sleep = kLongestSleep};
  // If it has lost a rank, it takes no more answers, but its program goes on.
  Patience until_alarm = endless;
  until_alarm.lasts = [&] { return !link.has_arrived(Channel::Alarm, 0); };
  for (const auto header = std::make_shared<Header>();;) {
    link.transfer(Channel::Header, {}, {message_of(0, header)}, endless);
    joined.peers_[0].has_left = header->kind == Header::Kind::Leaving;
    if (joined.peers_[0].has_left) return;
    if (header->kind != Header::Kind::Order) {
      fail<CommunicationError>("follow: rank 0 does not lead; it calls {}", header->text.data());
    }
    const Tensor order = take_room(joined.residents_.order, header->count);
    if (!link.transfer(Channel::Payload, {}, {message_of(0, order)}, until_alarm).empty()) continue;
    Tensor answer;
    try {
      answer = answer_of(run_task(order, joined.residents_));
      *header = {.kind = Header::Kind::Ready, .count = answer.numel()};
    } catch (const std::exception&) {
      *header = header_of_current_exception({});
    }
    link.transfer(Channel::Header, {message_of(0, header)}, {}, endless);
    if (header->count > 0)
      link.transfer(Channel::Payload, {message_of(0, answer)}, {}, until_alarm);
  }
}

void make_resident(Residents& residents, uint64_t number, const Tensor& piece,
                   const ProcessMesh& mesh, const Placements& placements, const Dims& shape) {
  State state{mesh, placements, mesh.coordinate(rank()), piece, {"spread", number}};
  residents.tensors[number] = make_tensor(shape, piece.dtype(), std::move(state));
}

}  // namespace moemesh::dist
