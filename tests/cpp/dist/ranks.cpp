#include "dist/ranks.h"

#include <gtest/gtest.h>

#include <chrono>
#include <cmath>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <thread>

#include "dist/world.h"

namespace moemesh::test {
namespace {

struct Mailbox {
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<std::pair<int, dist::Channel>, std::deque<std::string>> letters;
};

class ThreadCommunicator final : public dist::Communicator {
 public:
  ThreadCommunicator(std::vector<Mailbox>& boxes, int rank) : boxes_(boxes), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(boxes_.size()); }

  std::vector<int> connect(const std::vector<int>& /*ranks*/,
                           const dist::Patience& /*patience*/) override {
    return {};
  }

  bool post(dist::Channel channel, const dist::Message& message) override {
    Mailbox& box = boxes_[message.peer];
    const std::lock_guard lock(box.mutex);
    box.letters[{rank_, channel}].emplace_back(reinterpret_cast<char*>(message.data),
                                               message.bytes);
    box.arrived.notify_one();
    return true;
  }

  bool has_arrived(dist::Channel channel, int peer) override {
    const std::lock_guard lock(boxes_[rank_].mutex);
    return !boxes_[rank_].letters[{peer, channel}].empty();
  }

  std::vector<int> transfer(dist::Channel channel, const std::vector<dist::Message>& sends,
                            const std::vector<dist::Message>& receives,
                            const dist::Patience& patience) override {
    pass_fault_point();
    for (const dist::Message& message : sends) post(channel, message);
    pass_fault_point();
    Mailbox& box = boxes_[rank_];
    const auto now = std::chrono::system_clock::now;
    const auto deadline = now() + std::chrono::duration<double>(patience.seconds);
    std::vector<int> late;
    for (const dist::Message& message : receives) {
      std::unique_lock lock(box.mutex);
      auto& queue = box.letters[{message.peer, channel}];
      while (queue.empty() && now() < deadline) {
        const auto next = now() + std::chrono::milliseconds(1);
        if (box.arrived.wait_until(lock, next, [&] { return !queue.empty(); })) break;
        lock.unlock();
        if (!patience.lasts()) return {message.peer};
        lock.lock();
      }
      if (queue.empty()) {
        late.push_back(message.peer);
        continue;
      }
      if (std::ssize(queue.front()) != message.bytes) throw std::runtime_error("wrong length");
      std::memcpy(message.data, queue.front().data(), message.bytes);
      queue.pop_front();
    }
    return late;
  }

  void sum_on_host(std::vector<int>& /*counts*/) override {}
  [[nodiscard]] bool needs_closing() const override { return false; }
  void close() override {}

 private:
  std::vector<Mailbox>& boxes_;
  int rank_;
};

Tensor random_integers(const Shape& shape, int low, int high, unsigned seed) {
  Tensor tensor = Tensor::empty(shape, DType::Int32);
  std::minstd_rand random(seed * 7919 + 1);
  std::generate_n(tensor.data<int32_t>(), tensor.numel(),
                  [&] { return low + static_cast<int>(random() / 7 % (high - low + 1)); });
  return tensor;
}

Tensor from_values(const std::vector<double>& values, const Shape& shape, DType dtype) {
  if (dtype != DType::Int32 && dtype != DType::Int64) {
    return Tensor::view(values.data(), shape, DType::Float64).clone().to(dtype);
  }
  const std::vector<int64_t> whole(values.begin(), values.end());
  return Tensor::view(whole.data(), shape, DType::Int64).clone().to(dtype);
}

}  // namespace

std::function<void()>& fault_hook() {
  thread_local std::function<void()> hook;
  return hook;
}

void pass_fault_point() {
  if (fault_hook()) fault_hook()();
}

void on_ranks(int count, const std::function<void()>& body) {
  set_num_threads(1);
  std::vector<Mailbox> boxes(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    threads.emplace_back([&, rank] {
      dist::World world(std::make_unique<ThreadCommunicator>(boxes, rank));
      dist::set_thread_world(&world);
      try {
        body();
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
      }
      fault_hook() = {};
      world.leave(0);
      dist::set_thread_world(nullptr);
    });
  }
}

void on_mesh(const Shape& shape, const std::function<void(const ProcessMesh&)>& body) {
  int count = 1;
  for (const int64_t size : shape) count *= static_cast<int>(size);
  on_ranks(count, [&] { body(ProcessMesh(shape)); });
}

Tensor sixteenths(const Shape& shape, unsigned seed, DType dtype) {
  std::vector<double> values = values_of(random_integers(shape, -16, 16, seed));
  for (double& value : values) value /= 16;
  return from_values(values, shape, dtype);
}

Tensor random_ids(const Shape& shape, int experts, unsigned seed) {
  return random_integers(shape, -1, experts - 1, seed);
}

std::vector<double> values_of(const Tensor& tensor) {
  const Tensor wide = tensor.to(DType::Float64).contiguous();
  return {wide.data<double>(), wide.data<double>() + wide.numel()};
}

double relative_error(const Tensor& got, const Tensor& expected) {
  if (got.shape() != expected.shape() || got.dtype() != expected.dtype()) return INFINITY;
  const std::vector<double> left = values_of(got);
  const std::vector<double> right = values_of(expected);
  double difference = 0;
  double scale = 1e-30;
  for (size_t index = 0; index < left.size(); ++index) {
    if (!std::isfinite(left[index])) return INFINITY;
    difference = std::max(difference, std::abs(left[index] - right[index]));
    scale = std::max(scale, std::abs(right[index]));
  }
  return difference / scale;
}

std::vector<Placements> all_placements(int tensor_ndim, int mesh_ndim) {
  if (mesh_ndim == 0) return {{}};
  Placements choices{Replicate(), Partial()};
  for (int dim = 0; dim < tensor_ndim; ++dim) choices.push_back(Shard(dim));
  std::vector<Placements> all;
  for (const Placements& outer : all_placements(tensor_ndim, mesh_ndim - 1)) {
    for (const Placement& choice : choices) all.emplace_back(outer).push_back(choice);
  }
  return all;
}

Tensor expected_piece(Tensor whole, const ProcessMesh& mesh, const Placements& placements) {
  const Shape at = mesh.coordinate(rank()).value_or(Shape{});
  for (int mesh_dim = 0; mesh_dim < mesh.ndim(); ++mesh_dim) {
    const Placement& placement = placements[mesh_dim];
    if (!placement.is_shard()) continue;
    // Deals the units out like cards, and counts each rank's.
    const int64_t size = whole.size(placement.dim);
    Shape lengths(mesh.shape()[mesh_dim]);
    for (int64_t unit = 0; unit * placement.granule < size; ++unit) {
      lengths[unit % std::ssize(lengths)] += placement.granule;
    }
    int64_t begin = 0;
    for (int64_t before = 0; before < at[mesh_dim]; ++before) begin += lengths[before];
    whole = whole.slice(placement.dim, std::min(begin, size),
                        std::min(begin + lengths[at[mesh_dim]], size));
  }
  return whole;
}

DistTensor spread(const Tensor& whole, const ProcessMesh& mesh, const Placements& placements) {
  const std::optional<Shape> at = mesh.coordinate(rank());
  if (!at) return shard_tensor(whole, mesh, placements);
  int64_t terms = 1;
  int64_t own = 0;
  for (int mesh_dim = 0; mesh_dim < mesh.ndim(); ++mesh_dim) {
    if (!placements[mesh_dim].is_partial()) continue;
    terms *= mesh.shape()[mesh_dim];
    own = own * mesh.shape()[mesh_dim] + (*at)[mesh_dim];
  }
  Tensor term = whole;
  if (terms > 1) {
    // Term 0 is the value less all the others, which are noise.
    std::vector<double> values = values_of(whole);
    for (int64_t other = 1; other < terms; ++other) {
      const std::vector<double> noise = values_of(random_integers(whole.shape(), -2, 2, other));
      if (other == own) values = noise;
      for (size_t index = 0; own == 0 && index < values.size(); ++index)
        values[index] -= noise[index];
    }
    term = from_values(values, whole.shape(), whole.dtype());
  }
  return from_local(expected_piece(term, mesh, placements), mesh, placements, whole.shape());
}

int64_t bytes_under(const Trace& trace, const std::string& name) {
  int64_t bytes = 0;
  for (const TraceEvent& event : trace.events()) {
    for (const CollectiveEvent& collective : event.collectives) {
      if (collective.name == name) bytes += collective.bytes_sent;
    }
  }
  return bytes;
}

}  // namespace moemesh::test
