// llama.cpp's threads, working for us inside one of ggml's graphs.
#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "library.h"

namespace moemesh::llama {

/// In a turn, ggml's first thread makes the library's calls, and the others serve as its executor.
class Team {
 public:
  Team();

  /// Its calls get the threads only during a turn.
  [[nodiscard]] moemesh_context* context() const { return context_.get(); }

  void lead(int threads, const std::function<void()>& work);
  void help(int thread, const std::atomic<bool>& is_over);

 private:
  struct Job {
    int32_t workers;
    moemesh_work work;
    void* argument;
  };

  static void execute(void* team, int32_t workers, moemesh_work work, void* argument);

  OwnedContext context_;
  int threads_ = 1;
  alignas(64) std::atomic<const Job*> job_{nullptr};
  std::atomic<uint64_t> jobs_{0};
  alignas(64) std::atomic<int> visitors_{0};  // helpers that may hold job_
};

/// A graph of the host's own nodes and our turns. ggml runs it all in one parallel region.
class MixedGraph {
 public:
  MixedGraph(Team& team, size_t nodes, size_t turns);

  void add_node(Tensor* node) { ggml::graph_add_node(graph_, node); }
  /// If work() throws, ggml cannot be stopped. So this turn and all later ones call give_up().
  void add_turn(std::function<void()> work, std::function<void()> give_up = {});

  [[nodiscard]] bool has_turns() const { return !turns_.empty(); }

  /// Returns ggml's status, or throws what a turn has thrown.
  int run(const ggml::Compute& compute);

 private:
  struct Turn {
    MixedGraph* graph;
    std::function<void()> work;
    std::function<void()> give_up;
    alignas(64) std::atomic<bool> is_over{false};
  };

  static void take_turn(Tensor* node, int thread, int threads, void* turn) noexcept;

  Team& team_;
  ggml::OwnedContext context_;
  ggml::Graph* graph_;
  std::deque<Turn> turns_;
  std::exception_ptr error_;
};

}  // namespace moemesh::llama
