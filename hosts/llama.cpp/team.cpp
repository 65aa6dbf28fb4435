#include "team.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "ggml/layout_check.h"
#include "ranks.h"

namespace moemesh::llama {
namespace {

template <class Condition>
void spin_until(Condition holds) {
  for (unsigned round = 1; !holds(); ++round) {
    if (round % 64 == 0) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

}  // namespace

Team::Team() : context_(create_context(execute, this)) {}

void Team::lead(int threads, const std::function<void()>& work) {
  if (threads != threads_) {
    check(moemesh_context_set_threads(context(), threads));
    check_threads(threads_ = threads);
  }
  work();
}

void Team::help(int thread, const std::atomic<bool>& is_over) {
  for (uint64_t seen = 0;;) {
    spin_until([&] { return is_over || (job_ != nullptr && jobs_ != seen); });
    if (is_over) return;
    ++visitors_;
    // While it is counted as a visitor, no later job can start.
    if (const Job* job = job_; job != nullptr && std::exchange(seen, jobs_.load()) != jobs_) {
      if (thread < job->workers) job->work(job->argument);
    }
    --visitors_;
  }
}

void Team::execute(void* team, int32_t workers, moemesh_work work, void* argument) {
  Team& self = *static_cast<Team*>(team);
  const Job job{workers, work, argument};
  ++self.jobs_;
  self.job_ = &job;
  work(argument);
  self.job_ = nullptr;
  spin_until([&] { return self.visitors_ == 0; });
}

MixedGraph::MixedGraph(Team& team, size_t nodes, size_t turns)
    : team_(team),
      context_(ggml::make_context(turns, nodes + turns)),
      graph_(ggml::new_graph_custom(context_.get(), nodes + turns, false)) {}

void MixedGraph::add_turn(std::function<void()> work, std::function<void()> give_up) {
  constexpr int kAllThreads = -1;
  Turn& turn = turns_.emplace_back();
  turn.graph = this;
  turn.work = std::move(work);
  turn.give_up = std::move(give_up);
  Tensor* node = ggml::custom_4d(context_.get(), ggml::kFloat32, 1, 1, 1, 1, nullptr, 0, take_turn,
                                 kAllThreads, &turn);
  node->flags |= ggml::compute_flag;
  add_node(node);
}

void MixedGraph::take_turn(Tensor* /*node*/, int thread, int threads, void* turn) noexcept {
  auto& [graph, work, give_up, is_over] = *static_cast<Turn*>(turn);
  if (thread != 0) return graph->team_.help(thread, is_over);
  try {
    if (!graph->error_) graph->team_.lead(threads, work);
  } catch (...) {
    graph->error_ = std::current_exception();
  }
  if (graph->error_ && give_up) give_up();
  is_over = true;
}

int MixedGraph::run(const ggml::Compute& compute) {
  for (Turn& turn : turns_) turn.is_over.store(false, std::memory_order_relaxed);
  const int status = compute(graph_);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  if (status == ggml::kSuccess && !std::ranges::all_of(turns_, &Turn::is_over)) {
    throw std::runtime_error("its ggml skips custom nodes");
  }
  return status;
}

}  // namespace moemesh::llama
