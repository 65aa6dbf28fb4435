// The packed copies of the host's weights, by the address of the originals.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "memory_budget.h"
#include "packed.h"

namespace moemesh::llama {

/// What another than we does with weights.
enum class Access { Read, GpuRead, Write };

/// Where packing happens.
struct PackingSite {
  moemesh_context* context;
  int64_t reserved_bytes;  ///< What the graph will still touch.
  bool is_beside_gpu;
};

/// llama.cpp loads weights into its own buffers, as without us. Before we first multiply by one, we
/// pack it and release the original's pages. The copy is a cache: whenever the host wants the
/// original or the memory, it gets it back. Any thread may call anything.
class WeightStore {
 public:
  /// While it is held, no weights move. Its holder may call only the const functions.
  [[nodiscard]] std::shared_lock<std::shared_mutex> use() const { return std::shared_lock(use_); }
  /// Changes whenever weights have moved.
  [[nodiscard]] int64_t version() const { return version_; }

  struct State {
    const Packed* packed = nullptr;  ///< Null for weights in place.
    bool lacks_room = false;
    bool is_read_by_gpu = false;
  };
  [[nodiscard]] State state_of(const Tensor& weights) const;

  /// Copies the original bytes of any tensor that the CPU reaches.
  void read(const Tensor& tensor, size_t offset, void* bytes, size_t count) const;

  /// Call it before that access to the tensor, which may be any. It holds from then on.
  void note(const Tensor& tensor, Access access);

  [[nodiscard]] bool is_settled(const Tensor& weights) const;
  /// Packs the weights, or decides that they stay in place.
  void settle(Tensor& weights, const PackingSite& site);

  /// Spares the slices a copy, in each run, of a model's tensor that is no matrix of a product.
  void hold_array(const Tensor& array);

  /// Gives memory back, if the host would be short of it after taking `bytes`.
  void make_room(int64_t bytes);
  /// Follows the memory that others take and free. It looks once a second.
  void watch_memory();

  void add_spread(const Tensor& weights, std::unique_ptr<Packed> packed);
  void write_spread(const Tensor& weights, size_t offset, const void* bytes, size_t count);
  /// Throws if any weights have not reached their ranks.
  void require_intact() const;

  /// The buffer is about to be freed or cleared.
  void forget(ggml::Buffer* buffer);

 private:
  struct Entry {
    Tensor tensor;  // A copy, since the host's may be freed before its memory.
    std::unique_ptr<Packed> packed = {};
    OwnedWeights as_array = {};
    int64_t added_bytes = 0;
    bool is_settled = false;
    bool lacks_room = false;
    bool is_read = false;
    bool is_written = false;
    bool is_read_by_gpu = false;
    bool has_original = true;
    bool is_locked = false;
  };

  [[nodiscard]] const Entry* find(const Tensor& weights) const;
  Entry& entry_for(const Tensor& weights);
  void pack(Entry& entry, Tensor& weights, const PackingSite& site);
  void restore(Entry& entry);
  void drop(Entry& entry);

  mutable std::shared_mutex use_;  // taken first
  mutable std::mutex table_;
  std::map<const void*, Entry> entries_;
  MemoryBudget budget_;
  std::atomic<int64_t> version_{0};
  std::atomic<std::chrono::steady_clock::time_point> next_look_;
};

WeightStore& weight_store();

}  // namespace moemesh::llama
