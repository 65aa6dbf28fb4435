#include "lead/held.h"

#include "api/session.h"
#include "api/slice_nodes.h"
#include "core/check.h"
#include "core/memory.h"
#include "dist/orders.h"
#include "lead/wire.h"
#include "moemesh/runtime.h"
#include "moemesh/weights.h"

namespace moemesh::lead {
namespace {

using dist::Answer;
using dist::Instructions;
using dist::RegisterTask;

Tensor& piece_in(Instructions& given) {
  return given.held<Held>().pieces.at(given.read<uint64_t>());
}

const RegisterTask kReserve("reserve", [](Instructions& given) {
  const auto number = given.read<uint64_t>();
  const auto slice = given.read<int>();
  const Dims shape = read_dims(given);
  const auto storage = given.read<Storage>();
  // The system grants any pages, and kills the process when it touches too many.
  if (const int64_t bytes = storage.value_bytes(shape); bytes > available_memory()) {
    throw OutOfMemory(bytes, "its share of the model and its cache");
  }
  const Tensor piece = make_piece(slice, shape, storage);
  if (given.read<bool>()) std::fill_n(piece.bytes(), piece.nbytes(), std::byte{0});
  given.held<Held>().pieces[number] = piece;
  return Answer();
});

const RegisterTask kWrite("write", [](Instructions& given) {
  const Tensor& piece = piece_in(given);
  const auto offset = given.read<int64_t>();
  const auto count = given.read<int64_t>();
  if (given.read<bool>()) {
    write_piece(piece, offset, Answer(count));
  } else {
    write_piece(piece, offset, given.take(count));
  }
  return Answer();
});

const RegisterTask kRead("read", [](Instructions& given) {
  const Tensor& piece = piece_in(given);
  const auto offset = given.read<int64_t>();
  Answer bytes(given.read<int64_t>());
  read_piece(piece, offset, bytes);
  return bytes;
});

const RegisterTask kRelease("release", [](Instructions& given) {
  Held& held = given.held<Held>();
  held.programs.clear();
  for (const int64_t number : read_dims(given)) held.pieces.erase(number);
  return Answer();
});

const RegisterTask kDefine("define", [](Instructions& given) {
  Held& held = given.held<Held>();
  for (const int64_t dropped : read_dims(given)) held.programs.erase(dropped);
  const auto number = given.read<uint64_t>();
  Held::Program made;
  for (const int64_t piece : read_dims(given)) made.pieces.push_back(&held.pieces.at(piece));
  const Settings settings = current_settings();
  made.schedule =
      std::make_unique<api::Schedule>(std::make_shared<program::Program>(read_program(given)),
                                      std::span<program::Alias>(), settings.threads, &given.link());
  workers::CrewLease(settings).crew().arenas(made.schedule->arena_bytes());
  held.programs[number] = std::move(made);
  return Answer();
});

const RegisterTask kRun("run", [](Instructions& given) {
  const Held::Program& known = given.held<Held>().programs.at(given.read<uint64_t>());
  run_part(*known.schedule, known.pieces, &given.link());
  return Answer();
});

}  // namespace

Tensor make_piece(int slice, const Dims& shape, const Storage& storage) {
  const std::shared_ptr<std::byte> pages =
      map_pages_for(slice, storage.value_bytes(shape), "a slice's share");
  return Tensor::view(pages.get(), shape, storage.dtype, {}, pages, {}, storage.layout);
}

void write_piece(const Tensor& piece, int64_t offset, std::span<const std::byte> bytes) {
  if (piece.storage().is_packed()) return write_bytes(piece, offset, bytes);
  std::ranges::copy(bytes, piece.bytes() + offset);
}

void read_piece(const Tensor& piece, int64_t offset, std::span<std::byte> bytes) {
  if (piece.storage().is_packed()) return read_bytes(piece, offset, bytes);
  std::copy_n(piece.bytes() + offset, bytes.size(), bytes.begin());
}

void run_part(api::Schedule& schedule, std::span<const Tensor* const> leaves, dist::Link* link) {
  if (link != nullptr) link->start_program(nullptr);
  try {
    api::Session session;
    const workers::CrewLease lease(session.settings());
    if (link != nullptr) {
      link->start_program(
          std::make_shared<workers::Arenas>(lease.crew().arenas(schedule.arena_bytes())));
    }
    schedule.run(session, lease.crew(), leaves, {}, {});
  } catch (...) {
    if (link != nullptr && !link->has_failed()) api::finish_exchanges(schedule.program(), *link);
    throw;
  }
  if (link != nullptr) link->start_program(nullptr);
}

}  // namespace moemesh::lead
