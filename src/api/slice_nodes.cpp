#include "api/slice_nodes.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/check.h"
#include "core/memory.h"

namespace moemesh::api {
namespace {

template <class T = std::byte>
Address<T> address_of(const Tensor& tensor) {
  const Address<> address = Indirect::address_of(tensor);
  return {address.slot, address.offset};
}

void plan_move(workers::Plan& plan, const program::Move& move, const Tensor& source,
               const Tensor& target) {
  constexpr int64_t kLongest = 256 << 10;
  auto& runs = plan.keep<std::vector<program::Move::Run>>();
  int64_t bytes = 0;
  for (const auto& [from, to, count] : move.runs) {
    for (int64_t done = 0; done < count; done += kLongest)
      runs.push_back({from + done, to + done, std::min(kLongest, count - done)});
    bytes += count;
  }
  plan.chunks(
      std::ssize(runs), bytes / std::ssize(runs) / 16,
      [&runs, from = address_of(source), to = address_of(target)](workers::Range range, auto&) {
        for (const program::Move::Run& run : std::span(runs).subspan(range.begin, range.size()))
          std::memcpy(&to[run.to], &from[run.from], run.count);
      });
}

void plan_sum(workers::Plan& plan, std::span<const Tensor> terms, const Tensor& sum) {
  static constexpr int64_t kBlock = 1024;
  std::vector<Address<float>> sources;
  for (const Tensor& term : terms) sources.push_back(address_of<float>(term));
  const int64_t count = sum.numel();
  plan.chunks(ceil_div(count, kBlock), kBlock,
              [sources, count, target = address_of<float>(sum)](workers::Range blocks, auto&) {
                for (int64_t block = blocks.begin; block < blocks.end; ++block) {
                  const int64_t first = block * kBlock;
                  const int64_t size = std::min(kBlock, count - first);
                  float* out = &target[first];
                  if (sources.empty()) std::fill_n(out, size, 0.0F);
                  if (sources.size() == 1) std::copy_n(&sources[0][first], size, out);
                  for (size_t term = 1; term < sources.size(); ++term) {
                    const float* before = term == 1 ? &sources[0][first] : out;
                    std::transform(before, before + size, &sources[term][first], out, std::plus());
                  }
                }
              });
}

void plan_renumber(workers::Plan& plan, program::Renumber own, Tensor ids, const Tensor& result) {
  if (ids.dtype() != DType::Int32) {
    const Tensor wide = plan.tensor(ids.shape(), DType::Int64);
    plan.copy(wide, std::exchange(ids, wide));
  }
  plan.step([own, ids, target = address_of<int32_t>(result)] {
    const auto read = [&](int64_t token, int64_t slot, auto id) -> int64_t {
      std::memcpy(&id, ids.bytes() + token * ids.stride(0) + slot * ids.stride(1), sizeof id);
      return id;
    };
    int32_t* next = target.get();
    for (int64_t token = 0; token < ids.size(0); ++token) {
      for (int64_t slot = 0; slot < ids.size(1); ++slot) {
        const int64_t id = ids.dtype() == DType::Int32 ? read(token, slot, int32_t{})
                                                       : read(token, slot, int64_t{});
        if (id < -1 || id >= own.experts) {
          fail("ids must be -1 or from 0 to E - 1 = {}; got {} at [{}, {}]", own.experts - 1, id,
               token, slot);
        }
        *next++ = static_cast<int32_t>(id >= own.begin && id < own.end ? id - own.begin : -1);
      }
    }
  });
}

std::vector<dist::Message> messages_of(const std::vector<int>& peers,
                                       const std::vector<program::Value>& values) {
  std::vector<dist::Message> messages;
  for (size_t index = 0; index < peers.size(); ++index)
    messages.push_back({peers[index], nullptr, values[index].shape[0], nullptr});
  return messages;
}

void plan_exchange(workers::Plan& plan, const program::Node& node, std::span<const Tensor> tensors,
                   dist::Link& link) {
  const auto& [to, from] = std::get<program::Exchange>(node.work);
  auto& sends = plan.keep<std::vector<dist::Message>>(messages_of(to, node.inputs));
  auto& receives = plan.keep<std::vector<dist::Message>>(messages_of(from, node.outputs));
  plan.step([&link, &sends, &receives, tensors = std::vector(tensors.begin(), tensors.end())] {
    auto tensor = tensors.begin();
    for (dist::Message& message : sends) message.data = tensor++->bytes();
    for (dist::Message& message : receives) message.data = tensor++->bytes();
    link.exchange(sends, receives);
  });
}

}  // namespace

bool plan_slice_node(workers::Plan& plan, const program::Node& node,
                     std::span<const Tensor> tensors, dist::Link* link) {
  if (const auto* move = std::get_if<program::Move>(&node.work)) {
    plan_move(plan, *move, tensors[0], tensors[1]);
  } else if (std::holds_alternative<program::Sum>(node.work)) {
    plan_sum(plan, tensors.first(node.inputs.size()), tensors.back());
  } else if (const auto* own = std::get_if<program::Renumber>(&node.work)) {
    plan_renumber(plan, *own, tensors[0], tensors[1]);
  } else if (std::holds_alternative<program::Exchange>(node.work)) {
    plan_exchange(plan, node, tensors, *link);
  } else {
    return false;
  }
  return true;
}

void finish_exchanges(const program::Program& program, dist::Link& link) {
  int64_t made = link.exchanges_made();
  for (const program::Node& node : program.nodes) {
    const auto* exchange = std::get_if<program::Exchange>(&node.work);
    if (exchange == nullptr || made-- > 0) continue;
    std::vector<dist::Message> sends = messages_of(exchange->to, node.inputs);
    std::vector<dist::Message> receives = messages_of(exchange->from, node.outputs);
    for (auto* messages : {&sends, &receives}) {
      for (dist::Message& message : *messages) {
        const std::shared_ptr<std::byte> zeros = map_pages(message.bytes, "a message");
        message.data = zeros.get();
        message.owner = zeros;
      }
    }
    link.transfer(dist::Channel::Payload, sends, receives);
  }
}

}  // namespace moemesh::api
