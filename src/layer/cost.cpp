#include "layer/cost.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "spmd/layout.h"

namespace moemesh {
namespace layer {
namespace {

/// The expected maximum of `holders` Poisson counts with this mean.
double expected_maximum(double mean, double holders) {
  const double reach = 6 * std::sqrt(mean) + 12;
  const auto least = static_cast<int64_t>(std::max(mean - reach, 0.0));
  std::vector<double> odds = {1};
  double all = 1;
  for (int64_t count = least + 1; static_cast<double>(count) < mean + reach; ++count) {
    all += odds.emplace_back(odds.back() * mean / static_cast<double>(count));
  }
  auto maximum = static_cast<double>(least);
  double at_most = 0;
  for (const double next : odds) maximum += 1 - std::pow(at_most += next / all, holders);
  return maximum;
}

}  // namespace

void check_machine(std::string_view function, const Machine& machine) {
  if (machine.flops > 0 && machine.bandwidth > 0 && machine.link > 0 && machine.latency >= 0)
    return;
  fail(
      "{}: flops, bandwidth and link must be above 0, and latency at least 0; got {}, {}, {} and "
      "{}",
      function, machine.flops, machine.bandwidth, machine.link, machine.latency);
}

Estimate work_cost(double flops, double bytes, const Machine& machine) {
  // What docs/performance.md measures for one token.
  constexpr double kShareOfBandwidth = 0.8;
  const double compute = flops / machine.flops;
  const double memory = bytes / (kShareOfBandwidth * machine.bandwidth);
  return compute > memory ? Estimate{.compute = compute} : Estimate{.memory = memory};
}

Estimate traffic_cost(double bytes, double messages, double hops, const Machine& machine) {
  // The sender's own time for a header and a payload.
  constexpr double kSecondsPerMessage = 2e-6;
  return {.link = bytes / machine.link,
          .latency = messages * kSecondsPerMessage + hops * machine.latency};
}

Estimate share_cost(const ExpertWeights& experts, int64_t top_k, double tokens, int64_t count,
                    int64_t width, const Machine& machine) {
  // A slot's float32 result is allocated in the cache, written back and read again, and every rank
  // of a tensor-parallel group has all of it.
  constexpr double kSlotBytesPerValue = 12;
  if (count == 0 || width == 0 || tokens == 0 || top_k < 1) return {};
  const auto all = static_cast<double>(experts.up.size(0));
  const auto own = static_cast<double>(count);
  const double chosen = std::min(static_cast<double>(top_k), all);

  // A token's experts differ from each other, which evens the counts out.
  const double mean = tokens * chosen * own / all;
  const double excess = own == all ? 0 : expected_maximum(mean, all / own) - mean;
  const double slots =
      std::clamp(mean + excess * std::sqrt((all - chosen) / std::max(all - 1, 1.0)),
                 std::min(tokens, 1.0), tokens * std::min(chosen, own));
  const double touched =
      std::min(own, own * (1 - std::pow(1 - chosen / all, tokens)) * slots / mean);

  double values = 0;
  double bytes = 0;
  for (const Tensor* stack : {&experts.gate, &experts.up, &experts.down}) {
    if (!stack->defined()) continue;
    values += static_cast<double>(stack->numel());
    bytes += static_cast<double>(stack->nbytes());
  }
  const double part = static_cast<double>(width) / (all * static_cast<double>(experts.up.size(1)));
  Estimate time = work_cost(2 * slots * part * values, touched * part * bytes, machine);
  const auto hidden = static_cast<double>(experts.up.size(2));
  return time += work_cost(0, slots * hidden * kSlotBytesPerValue, machine);
}

Estimate experts_cost(const ExpertWeights& experts, int64_t top_k, int64_t tokens,
                      const Shape& mesh, const Roles& roles, const Machine& machine) {
  if (experts.up.numel() == 0) return {};
  const Shape share = spmd::box_shape(spmd::box_at(
      experts.up.shape(), mesh, ffn_placements(experts, roles).first, Shape(mesh.size(), 0)));
  const double own_tokens = static_cast<double>(tokens) / ranks_in(Role::Data, roles, mesh);
  return share_cost(experts, top_k, own_tokens, share[0], share[1], machine);
}

}  // namespace layer

std::string_view Estimate::bound() const {
  const double most = std::max({compute, memory, link, latency});
  if (most == memory) return "memory";
  if (most == compute) return "compute";
  return most == link ? "link" : "latency";
}

Estimate& Estimate::operator+=(const Estimate& other) {
  compute += other.compute;
  memory += other.memory;
  link += other.link;
  latency += other.latency;
  return *this;
}

}  // namespace moemesh
