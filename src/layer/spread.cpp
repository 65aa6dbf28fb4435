#include "layer/spread.h"

#include <unistd.h>

#include <algorithm>

#include "core/check.h"
#include "core/formats.h"
#include "dist/orders.h"
#include "dist/state.h"
#include "layer/model_plan.h"
#include "moemesh/runtime.h"

namespace moemesh::layer {
namespace {

using dist::Instructions;
using dist::Order;

/// What a rank says of itself.
struct RankReport {
  int64_t memory;
  std::array<char, 64> host;
};

Tensor bytes_tensor(std::span<const std::byte> bytes) {
  return Tensor::view(bytes.data(), {std::ssize(bytes)}, DType::UInt8);
}

const dist::RegisterTask kReport("report", [](Instructions& given) {
  if (const auto theirs = given.read<std::string_view>(); theirs != version()) {
    fail<Error>("it runs moemesh {}, and rank 0 runs {}", version(), theirs);
  }
  RankReport report{available_memory(), {}};
  gethostname(report.host.data(), report.host.size() - 1);
  return bytes_tensor(std::as_bytes(std::span(&report, 1))).clone();
});

const dist::RegisterTask kReserve("reserve", [](Instructions& given) {
  uint64_t number = 0;
  Dims shape, sizes;
  Storage storage;
  Placements placements(2);
  given >> number >> shape >> storage >> sizes >> placements[0] >> placements[1];
  const ProcessMesh mesh(sizes);
  const spmd::Box box = spmd::box_at(shape, sizes, placements, spmd::coordinate_at(sizes, rank()));
  const Tensor piece = Tensor::empty(spmd::box_shape(box), storage);
  dist::make_resident(given.residents(), number, piece, mesh, placements, shape);
  return Tensor();
});

const dist::RegisterTask kWrite("write", [](Instructions& given) {
  const Tensor piece = DistTensor(given.read<Tensor>()).local();
  const auto offset = given.read<int64_t>();
  write_bytes(piece, offset, given.take(given.read<int64_t>()));
  return Tensor();
});

const dist::RegisterTask kRead("read", [](Instructions& given) {
  const Tensor piece = DistTensor(given.read<Tensor>()).local();
  const auto offset = given.read<int64_t>();
  Tensor bytes = Tensor::empty({given.read<int64_t>()}, DType::UInt8);
  read_bytes(piece, offset, {bytes.bytes(), static_cast<size_t>(bytes.numel())});
  return bytes;
});

const dist::RegisterTask kKeep("keep", [](Instructions& given) {
  const auto number = given.read<uint64_t>();
  given.residents().tensors[number] = given.read<Tensor>().clone();
  return Tensor();
});

const dist::RegisterTask kRelease("release", [](Instructions& given) {
  for (auto left = given.read<size_t>(); left > 0; --left) {
    given.residents().tensors.erase(given.read<uint64_t>());
  }
  return Tensor();
});

/// A stretch of the whole stack's bytes.
struct Run {
  int64_t offset;
  int64_t count;
};

/// A piece keeps the order of the stack's bytes, so its part of any range is one range of its own.
struct Overlap {
  int64_t offset = 0;  ///< in the piece
  int64_t count = 0;
  std::vector<Run> runs;
};

Overlap overlap_with(const Tensor& stack, int rank, spmd::Range range) {
  const dist::State& state = dist::state_of(stack);
  const Shape& mesh = state.mesh.shape();
  const spmd::Box box =
      spmd::box_at(stack.shape(), mesh, state.placements, spmd::coordinate_at(mesh, rank));
  const auto bytes_of = [&](int64_t values) {
    return Storage{stack.dtype()}.value_bytes({values});
  };
  const int64_t row_bytes = bytes_of(stack.size(2));
  const spmd::Range columns{bytes_of(box[2].begin), bytes_of(box[2].end)};
  Overlap overlap;
  for (int64_t row = range.begin / row_bytes; row * row_bytes < range.end; ++row) {
    const int64_t expert = row / stack.size(1);
    if (!box[0].contains(expert) || !box[1].contains(row % stack.size(1))) continue;
    const int64_t first = row * row_bytes + columns.begin;
    const int64_t begin = std::max(first, range.begin);
    const int64_t count = std::min(first + columns.size(), range.end) - begin;
    if (count <= 0) continue;
    if (overlap.count == 0) {
      const int64_t own_row =
          (expert - box[0].begin) * box[1].size() + row % stack.size(1) - box[1].begin;
      overlap.offset = own_row * columns.size() + begin - first;
    }
    overlap.count += count;
    overlap.runs.push_back({begin, count});
  }
  return overlap;
}

/// Calls visit(rank, overlap) for a few megabytes at a time.
template <class Visit>
void for_each_overlap(std::string_view function, const Tensor& stack, int64_t offset, int64_t count,
                      Visit visit) {
  const int64_t total = Storage{stack.dtype()}.value_bytes(stack.shape());
  if (offset < 0 || count > total - offset) {
    fail("{}: {} bytes from {} lie outside the {} of {}", function, count, offset, total,
         describe(stack));
  }
  for (int64_t begin = offset; begin < offset + count; begin += kLoadingBytes) {
    for (int rank = 0; rank < world_size(); ++rank) {
      const Overlap overlap =
          overlap_with(stack, rank, {begin, std::min(begin + kLoadingBytes, offset + count)});
      if (overlap.count > 0) visit(rank, overlap);
    }
  }
}

/// Ranks on one host see the same memory, so each gets a part.
Shape memory_of_ranks() {
  std::vector<RankReport> reports;
  for (const Tensor& answer : (Order("report") << std::string_view(version())).run()) {
    std::memcpy(&reports.emplace_back(), answer.bytes(), sizeof(RankReport));
  }
  Shape memory;
  for (const RankReport& report : reports) {
    memory.push_back(std::max<int64_t>(
        report.memory / std::ranges::count(reports, report.host, &RankReport::host), 1));
  }
  return memory;
}

void check_outlines(const ExpertWeights& experts) {
  const auto& [gate, up, down] = experts;
  const bool is_ffn = up.ndim() == 3 && down.shape() == Shape{up.size(0), up.size(2), up.size(1)};
  if (up.ndim() != 3 || up.numel() == 0 || (down.defined() && !is_ffn) ||
      (gate.defined() && (!is_ffn || gate.shape() != up.shape()))) {
    fail(
        "spread: expected gate and up [E, I, H] with down [E, H, I], or up alone; got {}, {} and "
        "{}",
        describe(gate), describe(up), describe(down));
  }
  for (const Tensor& stack : {gate, up, down}) {
    if (format_of(stack.dtype()).kind == FormatKind::ScalesApart) {
      fail("spread: formats with separate scales cannot be spread; got {}", describe(stack));
    }
  }
}

}  // namespace

int lead() {
  if (rank() != 0) fail("lead: only rank 0 leads; this is rank {}", rank());
  dist::world().start_being_led();
  return world_size();
}

void follow() { Order::follow(); }

Spread::Spread(const Tensor& outline, const ModelPlan& plan, const Placements& placements) {
  try {
    Order order("reserve");
    const uint64_t number = numbers_.emplace_back(++order.residents().last_number);
    order << number << outline.shape() << outline.storage().in(plan.layout) << Dims(plan.mesh)
          << placements[0] << placements[1];
    order.run();
    tensor_ = order.residents().tensors.at(number);
  } catch (const std::exception&) {
    release();  // Some ranks may have had room.
    throw;
  }
}

Spread::~Spread() { release(); }

void Spread::release() noexcept {
  try {
    Order order("release");
    std::erase_if(order.residents().copy_at,
                  [&](const auto& copy) { return std::ranges::count(numbers_, copy.second) > 0; });
    order << numbers_.size();
    for (const uint64_t number : numbers_) order << number;
    order.run();
  } catch (const std::exception&) {
    // The ranks are lost or gone, which the next call reports.
  }
}

void Spread::write(int64_t offset, std::span<const std::byte> bytes) const {
  for_each_overlap("write", tensor_, offset, std::ssize(bytes), [&](int rank, const Overlap& part) {
    Order order("write");
    std::byte* place = (order << tensor_ << part.offset << part.count).append(part.count).data();
    for (const Run& run : part.runs)
      place = std::copy_n(&bytes[run.offset - offset], run.count, place);
    order.run_on(rank);
  });
}

void Spread::read(int64_t offset, std::span<std::byte> bytes) const {
  for_each_overlap("read", tensor_, offset, std::ssize(bytes), [&](int rank, const Overlap& part) {
    const Tensor answer = (Order("read") << tensor_ << part.offset << part.count).run_on(rank);
    const std::byte* place = answer.bytes();
    for (const Run& run : part.runs) {
      std::copy_n(std::exchange(place, place + run.count), run.count, &bytes[run.offset - offset]);
    }
  });
}

void Spread::keep(std::span<const std::byte> bytes) {
  Order order("keep");
  dist::Residents& residents = order.residents();
  if (bytes.empty() || residents.copy_at.contains(bytes.data())) return;
  const uint64_t number = numbers_.emplace_back(++residents.last_number);
  (order << number << bytes_tensor(bytes)).run();
  residents.copy_at[bytes.data()] = number;
}

std::pair<ModelPlan, std::vector<SpreadExperts>> spread_experts(const ModelOutline& model,
                                                                ModelPlanOptions options) {
  std::ranges::for_each(model.experts, check_outlines);
  lead();
  options.memory = memory_of_ranks();
  const ModelPlan plan = best_plan(model, options);
  std::vector<SpreadExperts> layers;
  for (const ExpertWeights& experts : model.experts) {
    const auto spread = [&](const Tensor& outline, const Placements& placements) {
      return outline.defined() ? std::make_shared<Spread>(outline, plan, placements) : nullptr;
    };
    const auto [inner, down] = ffn_placements(experts, serving_roles());
    layers.push_back(
        {spread(experts.gate, inner), spread(experts.up, inner), spread(experts.down, down)});
  }
  return {plan, std::move(layers)};
}

}  // namespace moemesh::layer
