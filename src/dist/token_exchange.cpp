#include "dist/token_exchange.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "dist/pieces.h"
#include "moemesh/mesh.h"

namespace moemesh::dist {
namespace {

int64_t total_of(const Shape& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

int64_t row_bytes(const Tensor& matrix) { return spmd::bytes_of(matrix.size(-1), matrix.dtype()); }

/// `matrix` is contiguous.
Tensor take_rows(const Tensor& matrix, const Shape& rows) {
  Tensor taken = Tensor::empty({std::ssize(rows), matrix.size(1)}, matrix.dtype());
  const int64_t bytes = row_bytes(matrix);
  for (int64_t row = 0; bytes > 0 && row < std::ssize(rows); ++row) {
    std::memcpy(taken.bytes() + row * bytes, matrix.bytes() + rows[row] * bytes, bytes);
  }
  return taken;
}

/// Sends each member its block of rows, and returns the blocks that came, in the members' order.
Tensor exchange_rows(Collective& collective, std::string_view name, const std::vector<int>& group,
                     const Tensor& rows, const Shape& counts_out, const Shape& counts_in) {
  Tensor arrived = Tensor::empty({total_of(counts_in), rows.size(1)}, rows.dtype());
  std::vector<Parcel> sends;
  std::vector<Parcel> receives;
  int64_t out = 0;
  int64_t in = 0;
  for (size_t member = 0; member < group.size(); ++member) {
    const Tensor leaving = rows.slice(0, out, out + counts_out[member]);
    const Tensor coming = arrived.slice(0, in, in + counts_in[member]);
    out += counts_out[member];
    in += counts_in[member];
    if (group[member] == rank()) {
      coming.copy_from(leaving);
    } else {
      sends.push_back({group[member], leaving});
      receives.push_back({group[member], coming});
    }
  }
  collective.transfer(name, sends, receives);
  return arrived;
}

}  // namespace

Tensor local_ids(const Tensor& ids, spmd::Range experts) {
  Tensor local = Tensor::empty(ids.shape(), DType::Int32);
  const int64_t* first = ids.data<int64_t>();
  std::transform(first, first + ids.numel(), local.data<int32_t>(), [&](int64_t id) {
    return static_cast<int32_t>(experts.contains(id) ? id - experts.begin : -1);
  });
  return local;
}

TokenExchange::TokenExchange(Purpose purpose, std::vector<int> group,
                             std::vector<spmd::Range> experts, Unit unit)
    : purpose_(std::move(purpose)),
      group_(std::move(group)),
      experts_(std::move(experts)),
      unit_(unit) {}

std::vector<Shape> TokenExchange::plan_destinations(const Tensor& ids) {
  int64_t most_experts = 0;
  for (const spmd::Range& range : experts_) most_experts = std::max(most_experts, range.end);
  // Experts outside the group belong to ranks that hold other terms of the result.
  std::vector<int> owners(most_experts, -1);
  for (size_t member = 0; member < experts_.size(); ++member) {
    std::fill_n(owners.begin() + experts_[member].begin, experts_[member].size(), member);
  }
  std::vector<Shape> tokens(group_.size());
  std::vector<Shape> slots(group_.size());
  const int64_t* id = ids.data<int64_t>();
  for (int64_t slot = 0, count = ids.numel(); slot < count; ++slot) {
    const int owner = id[slot] >= 0 && id[slot] < most_experts ? owners[id[slot]] : -1;
    if (owner < 0) continue;
    const int64_t token = slot / slots_per_token_;
    if (tokens[owner].empty() || tokens[owner].back() != token) tokens[owner].push_back(token);
    slots[owner].push_back(slot);
  }
  for (const Shape& units : unit_ == Unit::Token ? tokens : slots) {
    units_out_.push_back(std::ssize(units));
    homes_.insert(homes_.end(), units.begin(), units.end());
  }
  return tokens;
}

ExpertBatch TokenExchange::dispatch(const Tensor& x, const Tensor& ids, const Tensor& weights) {
  slots_per_token_ = ids.size(1);
  Shape counts;
  Shape rows;
  for (const Shape& tokens : plan_destinations(ids)) {
    counts.push_back(std::ssize(tokens));
    rows.insert(rows.end(), tokens.begin(), tokens.end());
  }
  ExpertBatch batch{
      take_rows(contiguous_on_host(x), rows), take_rows(ids.to(DType::Int32), rows), {}};
  if (weights.defined()) {
    batch.weights = take_rows(contiguous_on_host(weights).to(DType::Float32), rows);
  }
  Shape arrived;
  {
    Collective collective(purpose_, group_, counts);
    arrived = collective.counts();
    batch.x = exchange_rows(collective, "dispatch", group_, batch.x, counts, arrived);
    for (Tensor* routes : {&batch.ids, &batch.weights}) {
      if (!routes->defined()) continue;
      *routes = exchange_rows(collective, "routes", group_, *routes, counts, arrived);
    }
  }
  const auto own = std::find(group_.begin(), group_.end(), rank()) - group_.begin();
  batch.ids = local_ids(batch.ids.to(DType::Int64), experts_[own]);
  if (unit_ == Unit::Slot) return split_into_slots(batch, arrived);
  units_in_ = arrived;
  return batch;
}

ExpertBatch TokenExchange::split_into_slots(const ExpertBatch& tokens, const Shape& counts) {
  Shape slots;
  Shape rows;
  const int32_t* ids = tokens.ids.data<int32_t>();
  int64_t slot = 0;
  for (const int64_t count : counts) {
    const size_t before = slots.size();
    for (const int64_t end = slot + count * slots_per_token_; slot < end; ++slot) {
      if (ids[slot] < 0) continue;
      slots.push_back(slot);
      rows.push_back(slot / slots_per_token_);
    }
    units_in_.push_back(static_cast<int64_t>(slots.size() - before));
  }
  const auto take_slots = [&](const Tensor& table) {
    return table.defined() ? take_rows(table.reshaped({table.numel(), 1}), slots) : table;
  };
  return {take_rows(tokens.x, rows), take_slots(tokens.ids), take_slots(tokens.weights)};
}

Tensor TokenExchange::dispatch_more(const Tensor& values) {
  const bool by_slot = values.ndim() == 3;
  Shape rows = homes_;
  if (unit_ == Unit::Slot && !by_slot) {
    for (int64_t& row : rows) row /= slots_per_token_;
  }
  const Tensor table = contiguous_on_host(values).reshaped(
      {values.size(0) * (by_slot ? slots_per_token_ : 1), values.size(-1)});
  const Tensor leaving = take_rows(table, rows);
  Collective collective(purpose_, group_);
  return exchange_rows(collective, "dispatch", group_, leaving, units_out_, units_in_);
}

Tensor TokenExchange::return_results(const Tensor& results) {
  Collective collective(purpose_, group_);
  return exchange_rows(collective, "combine", group_, results, units_in_, units_out_);
}

void TokenExchange::combine(const Tensor& results, const Tensor& y) {
  const Tensor returned = return_results(results);
  Shape order(homes_.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return homes_[a] < homes_[b]; });
  const int64_t units_per_token = unit_ == Unit::Slot ? slots_per_token_ : 1;
  const int64_t hidden = y.size(1);
  const Tensor sums = Tensor::zeros(y.shape(), DType::Float32);
  for (const int64_t row : order) {
    float* sum = sums.data<float>() + homes_[row] / units_per_token * hidden;
    const float* term = returned.data<float>() + row * hidden;
    for (int64_t column = 0; column < hidden; ++column) sum[column] += term[column];
  }
  y.copy_from(sums);
}

void TokenExchange::collect(const Tensor& results, const Tensor& slots) {
  const Tensor returned = return_results(results);
  if (slots.numel() == 0) return;
  std::memset(slots.bytes(), 0, slots.nbytes());
  const int64_t bytes = row_bytes(slots);
  for (int64_t row = 0; row < std::ssize(homes_); ++row) {
    std::memcpy(slots.bytes() + homes_[row] * bytes, returned.bytes() + row * bytes, bytes);
  }
}

}  // namespace moemesh::dist
