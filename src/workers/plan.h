// What a CPU kernel makes of its arguments' shapes: stages of tasks, and the memory between them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "core/context.h"
#include "core/indirect.h"
#include "workers/region.h"

namespace moemesh::workers {

/// A range of rows, columns or other items.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
};

/// Cuts `count` items that each touch `values` values into ranges worth waking a thread for, and
/// short enough for an interrupt to be heard between them.
class Chunks {
 public:
  Chunks(int64_t count, int64_t values, int threads)
      : count_(count),
        size_(std::min({count, std::max(4 * int64_t{threads}, count * values / kMostValues),
                        1 + count * values / kLeastValues})),
        is_brief_(count * values < kLeastValues) {}

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] Tasks tasks() const { return {size_, is_brief_}; }
  Range operator[](int64_t index) const {
    if (size_ == 1) return {0, count_};
    return {index * count_ / size_, (index + 1) * count_ / size_};
  }

 private:
  static constexpr int64_t kLeastValues = 16 << 10;
  static constexpr int64_t kMostValues = 16 << 20;

  int64_t count_;
  int64_t size_;
  bool is_brief_;
};

/// One op's plan. Its tensors have no data yet, and the arguments themselves end with the planning:
/// a task captures copies, or refers to what the plan keeps.
class Plan {
 public:
  /// What is taken from the plan while a frame lives may serve later stages for something else.
  class Frame {
   public:
    explicit Frame(Plan& plan) : plan_(plan), taken_(plan.taken_) {}
    Frame(const Frame&) = delete;
    Frame& operator=(const Frame&) = delete;
    ~Frame() { plan_.taken_ = taken_; }

   private:
    Plan& plan_;
    int64_t taken_;
  };

  /// `workspace` will be given bytes() of memory.
  Plan(Arithmetic arithmetic, int threads, const Slot& workspace)
      : arithmetic_(arithmetic), threads_(threads), workspace_(workspace) {}

  [[nodiscard]] Arithmetic arithmetic() const { return arithmetic_; }
  [[nodiscard]] int threads() const { return threads_; }

  /// An object that lives as long as the stages. A run may write to it.
  template <class T, class... Args>
  T& keep(Args&&... args) {
    const auto object = std::make_shared<T>(std::forward<Args>(args)...);
    kept_.push_back(object);
    return *object;
  }

  /// Memory that all tasks share. It is uninitialised in each run, and aligned to a cache line.
  template <class T = std::byte>
  Address<T> take(int64_t count) {
    return {&workspace_, take_bytes(count * static_cast<int64_t>(sizeof(T)))};
  }
  Tensor tensor(const Dims& shape, DType dtype);

  /// Adds a stage, which starts when the one before it has ended.
  void stage(Tasks tasks, decltype(Stage::run) run, decltype(Stage::weights_of) weights_of = {});
  /// A stage of one brief task, which runs body().
  template <class Body>
  void step(Body body) {
    stage({1, true}, [body](int64_t, Worker&) { body(); });
  }
  /// A stage that runs body(range, scratch) over Chunks of `count` items.
  template <class Body>
  void chunks(int64_t count, int64_t values, Body body) {
    const Chunks all(count, values, threads_);
    stage(all.tasks(),
          [all, body](int64_t task, Worker& worker) { body(all[task], worker.scratch()); });
  }

  /// A stage that does Tensor::copy_from.
  void copy(const Tensor& target, const Tensor& source);
  /// A row-major copy that a stage makes.
  Tensor clone(const Tensor& source);

  // For the schedule.
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] std::vector<Stage>& stages() { return stages_; }
  [[nodiscard]] std::vector<std::shared_ptr<void>>& kept() { return kept_; }

 private:
  int64_t take_bytes(int64_t bytes);

  Arithmetic arithmetic_;
  int threads_;
  const Slot& workspace_;
  int64_t taken_ = 0;
  int64_t bytes_ = 0;
  std::vector<Stage> stages_;
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace moemesh::workers
