#include "lead/spread.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "core/check.h"
#include "core/formats.h"
#include "dist/pieces.h"
#include "lead/held.h"
#include "lead/wire.h"
#include "moemesh/weights.h"

namespace moemesh::lead {
namespace {

using spmd::Range;

/// A piece keeps the order of the whole's bytes, so its part of any range is one range of its own.
struct Overlap {
  int64_t offset = 0;  ///< in the piece
  int64_t count = 0;
  std::vector<Range> runs;
};

Overlap overlap_with(const Tensor& whole, spmd::Box box, Range range) {
  if (box.size() == 2) box.insert(box.begin(), {0, 1});
  const auto bytes_of = [&](int64_t values) { return whole.storage().value_bytes({values}); };
  const int64_t rows = whole.size(-2);
  const int64_t row_bytes = bytes_of(whole.size(-1));
  const Range columns{bytes_of(box[2].begin), bytes_of(box[2].end)};
  Overlap overlap;
  for (int64_t row = range.begin / row_bytes; row * row_bytes < range.end; ++row) {
    if (!box[0].contains(row / rows) || !box[1].contains(row % rows)) continue;
    const int64_t first = row * row_bytes + columns.begin;
    const Range run{std::max(first, range.begin), std::min(first + columns.size(), range.end)};
    if (run.size() <= 0) continue;
    if (overlap.count == 0) {
      const int64_t own_row =
          (row / rows - box[0].begin) * box[1].size() + row % rows - box[1].begin;
      overlap.offset = own_row * columns.size() + run.begin - first;
    }
    if (overlap.count > 0 && overlap.runs.back().end == run.begin) {
      overlap.runs.back().end = run.end;
    } else {
      overlap.runs.push_back(run);
    }
    overlap.count += run.size();
  }
  return overlap;
}

/// Calls visit(overlap) for a few megabytes at a time.
template <class Visit>
void for_each_overlap(const Tensor& whole, const spmd::Box& box, int64_t offset, int64_t count,
                      Visit visit) {
  for (int64_t begin = offset; begin < offset + count; begin += kLoadingBytes) {
    const Overlap overlap =
        overlap_with(whole, box, {begin, std::min(begin + kLoadingBytes, offset + count)});
    if (overlap.count > 0) visit(overlap);
  }
}

bool is_zero(std::span<const std::byte> bytes) {
  return bytes[0] == std::byte{0} && std::memcmp(bytes.data(), &bytes[1], bytes.size() - 1) == 0;
}

Tensor as_known_to_programs(const Tensor& memory, bool holds_weights) {
  static std::atomic<uintptr_t> next_address{uintptr_t{1} << 61};
  if (memory.numel() == 0 || !memory.is_contiguous() || memory.storage().is_packed() ||
      format_of(memory.dtype()).kind == FormatKind::ScalesApart ||
      (holds_weights && (memory.ndim() < 2 || memory.ndim() > 3))) {
    fail("spread: expected row-major values without separate scales; got {}", describe(memory));
  }
  const void* address = memory.bytes();
  if (address == nullptr) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    address = reinterpret_cast<void*>(next_address.fetch_add(round_up(memory.nbytes(), 64)));
  }
  if (holds_weights) return Tensor::view(address, memory.shape(), memory.dtype());
  const int64_t row = memory.storage().value_bytes({memory.size(-1)});
  return Tensor::view(address, {memory.nbytes() / row, row}, DType::UInt8);
}

}  // namespace

Spread::Spread(std::shared_ptr<Job> job, const Tensor& memory, SpreadOptions options)
    : job_(std::move(job)), options_(std::move(options)), has_source_(memory.bytes() != nullptr) {
  whole_ = as_known_to_programs(memory, holds_weights());
  if (!holds_weights()) options_.layout = Layout::Strided;
  const std::lock_guard lock(job_->mutex);
  const auto next = job_->spreads.lower_bound(whole_.bytes());
  if (job_->spread_at(whole_.bytes()) != nullptr ||
      (next != job_->spreads.end() && next->first - whole_.bytes() < whole_.nbytes())) {
    fail("spread: some of this memory is spread already");
  }
  job_->spreads[whole_.bytes()] = this;
  Job::has_ever_spread = true;
  version_ = ++job_->last_number;
}

Spread::~Spread() {
  const std::lock_guard lock(job_->mutex);
  job_->spreads.erase(whole_.bytes());
  release();
}

void Spread::release() noexcept {
  version_ = ++job_->last_number;
  if (pieces_.empty()) return;
  const std::vector<Piece> gone = std::exchange(pieces_, {});
  job_->programs.clear();
  if (job_->world == nullptr) return;
  try {
    Shape numbers;
    for (const Piece& piece : gone) numbers.push_back(static_cast<int64_t>(piece.number));
    dist::Order order(*job_->world, "release");
    write_dims(order, numbers);
    order.run();
  } catch (const std::exception&) {
    // The ranks are lost or gone, which the next call reports.
  }
}

void Spread::reserve(const std::vector<Share>& shares) {
  for (const Share& share : shares) {
    const auto [rank, local] = job_->slices[share.slice];
    const Dims shape = spmd::box_shape(share.box);
    Piece& piece = pieces_.emplace_back(Piece{share, ++job_->last_number, {}});
    if (rank == 0) {
      piece.tensor = make_piece(local, shape, piece_storage());
      if (options_.is_locked) mlock(piece.tensor.bytes(), piece.tensor.nbytes());
      continue;
    }
    dist::Order order(*job_->world, "reserve");
    write_dims(order << piece.number << local, shape);
    // A cache takes its memory now, and not in the middle of a long conversation.
    (order << piece_storage() << (options_.role == MOEMESH_ROLE_STATE)).run_on(rank);
  }
}

void Spread::place(const std::vector<Share>& shares) {
  const std::lock_guard lock(job_->mutex);
  const bool is_first = pieces_.empty();
  Tensor values = has_source_ ? whole_ : Tensor();
  if (!is_first && options_.role != MOEMESH_ROLE_CONSTANT) {
    values = Tensor::empty(whole_.shape(), whole_.dtype());
    read(0, {values.bytes(), static_cast<size_t>(values.nbytes())});
  }
  release();
  try {
    reserve(shares);
    for (const Piece& piece : values.defined() ? std::span(pieces_) : std::span<Piece>()) {
      if (!piece.tensor.storage().is_packed()) {
        write_to(piece, 0, {values.bytes(), static_cast<size_t>(values.nbytes())},
                 /*is_fresh=*/true);
        continue;
      }
      pack(dist::view_box(values, spmd::whole_box(values.shape()), piece.box),
           {.memory = {piece.tensor.bytes(), static_cast<size_t>(piece.tensor.nbytes())},
            .layout = options_.layout});
    }
  } catch (...) {
    release();  // Some ranks may have had room.
    if (!is_first && has_source_ && values.bytes() != whole_.bytes()) whole_.copy_from(values);
    options_.on_move(false);
    throw;
  }
  if (is_first) options_.on_move(true);
}

void Spread::fix() {
  const std::lock_guard lock(job_->mutex);
  if (!has_source_)
    fail("a program needs {} in the caller's memory, which it lacks", describe(whole_));
  read(0, {whole_.bytes(), static_cast<size_t>(whole_.nbytes())});
  release();
  options_.role = MOEMESH_ROLE_FIXED;
  options_.on_move(false);
}

void Spread::require_inside(std::string_view function, int64_t offset, int64_t count) const {
  if (offset < 0 || count > whole_.nbytes() - offset) {
    fail("{}: {} bytes from {} lie outside the {} of {}", function, count, offset, whole_.nbytes(),
         describe(whole_));
  }
  if (pieces_.empty() && !has_source_) fail("{}: {} has no memory yet", function, describe(whole_));
}

void Spread::write_to(const Piece& piece, int64_t offset, std::span<const std::byte> bytes,
                      bool is_fresh) const {
  const int rank = job_->slices[piece.slice].rank;
  std::vector<std::byte> gathered;
  for_each_overlap(whole_, piece.box, offset, std::ssize(bytes), [&](const Overlap& part) {
    const auto run_of = [&](Range run) { return bytes.subspan(run.begin - offset, run.size()); };
    // A new cache is gigabytes of zeros.
    const bool are_zeros =
        !holds_weights() && is_zero(run_of({part.runs.front().begin, part.runs.back().end}));
    if (are_zeros && is_fresh && rank > 0) return;
    const auto gather = [&](std::byte* place) {
      for (const Range run : part.runs) place = std::ranges::copy(run_of(run), place).out;
    };
    if (rank == 0 && part.runs.size() == 1)
      return write_piece(piece.tensor, part.offset, run_of(part.runs[0]));
    if (rank == 0) {
      gathered.resize(part.count);
      gather(gathered.data());
      return write_piece(piece.tensor, part.offset, gathered);
    }
    dist::Order order(*job_->world, "write");
    order << piece.number << part.offset << part.count << are_zeros;
    if (!are_zeros) gather(order.append(part.count).data());
    order.run_on(rank);
  });
}

void Spread::write(int64_t offset, std::span<const std::byte> bytes) const {
  const std::lock_guard lock(job_->mutex);
  require_inside("write", offset, std::ssize(bytes));
  if (pieces_.empty() && !bytes.empty())
    std::memmove(whole_.bytes() + offset, bytes.data(), bytes.size());
  for (const Piece& piece : pieces_) write_to(piece, offset, bytes, /*is_fresh=*/false);
}

void Spread::read(int64_t offset, std::span<std::byte> bytes) const {
  const std::lock_guard lock(job_->mutex);
  require_inside("read", offset, std::ssize(bytes));
  if (pieces_.empty() && !bytes.empty() && bytes.data() != whole_.bytes() + offset)
    std::memcpy(bytes.data(), whole_.bytes() + offset, bytes.size());
  for (const Piece& piece : pieces_) {
    if (&*std::ranges::find(pieces_, piece.box, &Piece::box) != &piece) continue;
    for_each_overlap(whole_, piece.box, offset, std::ssize(bytes), [&](const Overlap& part) {
      dist::Answer answer;
      if (const int rank = job_->slices[piece.slice].rank; rank > 0) {
        answer = (dist::Order(*job_->world, "read") << piece.number << part.offset << part.count)
                     .run_on(rank);
      } else {
        answer.resize(part.count);
        read_piece(piece.tensor, part.offset, answer);
      }
      const std::byte* place = answer.data();
      for (const Range run : part.runs)
        std::copy_n(std::exchange(place, place + run.size()), run.size(),
                    &bytes[run.begin - offset]);
    });
  }
}

}  // namespace moemesh::lead
