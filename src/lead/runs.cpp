#include "lead/runs.h"

#include <algorithm>

#include "api/program_state.h"
#include "api/session.h"
#include "core/check.h"
#include "core/tracing.h"
#include "lead/held.h"
#include "lead/wire.h"

namespace moemesh::lead {

/// Rank 0's part of a program, of which the other ranks know theirs by its number.
class SlicedProgram {
 public:
  SlicedProgram(Job& job, Slicing slicing, std::span<const program::Alias> aliases,
                const Shape& dropped)
      : summary(std::move(slicing.summary)), world_(job.world), number_(++job.last_number) {
    for (int rank = 1; rank < job.ranks(); ++rank) {
      Shape pieces;
      for (const Spread::Piece* piece : slicing.ranks[rank].pieces)
        pieces.push_back(static_cast<int64_t>(piece->number));
      dist::Order order(*world_, "define");
      write_dims(order, dropped);
      write_dims(order << number_, pieces);
      write_program(order, slicing.ranks[rank].program);
      order.run_on(rank);
    }
    for (const Spread::Piece* piece : slicing.ranks[0].pieces) pieces_.push_back(piece->tensor);
    const Settings settings = current_settings();
    schedule_ = std::make_unique<api::Schedule>(
        std::make_shared<program::Program>(std::move(slicing.ranks[0].program)), aliases,
        settings.threads, world_ != nullptr ? &world_->link() : nullptr);
    workers::CrewLease(settings).crew().arenas(schedule_->arena_bytes());
  }

  [[nodiscard]] int64_t number() const { return static_cast<int64_t>(number_); }

  void run(std::vector<const Tensor*>& leaves) {
    const std::lock_guard lock(running_);
    for (const Tensor& piece : pieces_) leaves.push_back(&piece);
    if (world_ == nullptr) {
      run_part(*schedule_, leaves, nullptr);
    } else {
      (dist::Order(*world_, "run") << number_).run_beside([&] {
        run_part(*schedule_, leaves, &world_->link());
      });
    }
    if (TraceEvent* event = tracing::current_event()) {
      event->collectives.insert(event->collectives.end(), summary.reductions, {"all_reduce"});
      event->collectives.push_back({"slices", summary.bytes_sent});
    }
  }

  const Summary summary;
  uint64_t last_use = 0;

 private:
  dist::World* world_;
  uint64_t number_;
  std::vector<Tensor> pieces_;
  std::unique_ptr<api::Schedule> schedule_;
  std::mutex running_;
};

namespace {

/// One run's arguments. The key of `bindings` says which program it is.
class Invocation {
 public:
  Invocation(Job& job, api::Bindings& bindings, std::vector<int> written)
      : job_(job), bindings_(bindings), written_(std::move(written)), lock_(job.mutex) {}

  [[nodiscard]] bool concerns_slices() const {
    return std::ranges::any_of(bindings_.leaves, [&](const Tensor* leaf) {
      const Spread* spread = job_.spread_at(leaf->bytes());
      return spread != nullptr &&
             (spread->holds_weights() ||
              (spread->options().role == MOEMESH_ROLE_STATE && !spread->pieces().empty()));
    });
  }

  template <class Record>
  std::shared_ptr<SlicedProgram> find_or_slice(const Record& record) {
    // A server has a few sizes of batch, and leaves those of shorter contexts behind.
    constexpr size_t kLeastKept = 24;
    auto& programs = job_.programs;
    auto found = programs.find(key());
    if (found == programs.end()) {
      api::Bindings all;
      all.leaves = bindings_.leaves;
      all.find_aliases(written_);
      Slicing slicing = slice_program(*record(), all.leaves, all.aliases, job_);
      Shape dropped;
      // A graph that ggml's own nodes break up has many small programs.
      const size_t most = std::max(kLeastKept, 32 * job_.spreads.size() / all.leaves.size());
      while (programs.size() >= most) {
        const auto oldest = std::ranges::min_element(
            programs, {}, [](const auto& item) { return item.second->last_use; });
        dropped.push_back(oldest->second->number());
        programs.erase(oldest);
      }
      auto made = std::make_shared<SlicedProgram>(job_, std::move(slicing), all.aliases, dropped);
      found = programs.insert_or_assign(key(), std::move(made)).first;
    }
    found->second->last_use = ++job_.last_number;
    return found->second;
  }

  void run(SlicedProgram& sliced) {
    // One process's slices can serve several contexts at once.
    if (job_.world == nullptr) lock_.unlock();
    sliced.run(bindings_.leaves);
  }

 private:
  /// Also where in spread memory each argument lies, and how the others overlap.
  [[nodiscard]] const std::vector<int64_t>& key() const {
    thread_local api::Bindings others;
    thread_local std::vector<int> written;
    others.clear();
    written.clear();
    others.key = bindings_.key;
    others.key.push_back(current_settings().threads);
    for (int place = 0; place < std::ssize(bindings_.leaves); ++place) {
      const Tensor* leaf = bindings_.leaves[place];
      if (const Spread* spread = job_.spread_at(leaf->bytes())) {
        others.key.insert(others.key.end(), {static_cast<int64_t>(spread->version()),
                                             leaf->bytes() - spread->whole().bytes()});
        continue;
      }
      if (std::ranges::binary_search(written_, place))
        written.push_back(static_cast<int>(others.leaves.size()));
      others.leaves.push_back(leaf);
      others.key.push_back(0);
    }
    others.find_aliases(written);
    return others.key;
  }

  Job& job_;
  api::Bindings& bindings_;
  std::vector<int> written_;
  std::unique_lock<std::recursive_mutex> lock_;
};

template <class Use>
bool with_sliced(const Program& program, std::span<const Tensor> arguments, const Use& use) {
  if (!Job::has_ever_spread) return false;
  const std::shared_ptr<Job> job = Job::current();
  const Program::State& state = program.state();
  const program::Program& whole = *state.recorded.program;
  thread_local api::Bindings bindings;
  bindings.clear();
  state.bind(arguments, bindings);
  for (const Tensor& constant : state.recorded.constants) bindings.leaves.push_back(&constant);
  bindings.key = {~state.serial};
  std::vector<int> written;
  for (int place = 0; place < std::ssize(whole.given); ++place) {
    if (!whole.buffers[whole.given[place]].written_as.empty()) written.push_back(place);
  }
  Invocation invocation(*job, bindings, std::move(written));
  if (!invocation.concerns_slices()) return false;
  use(invocation, *invocation.find_or_slice([&] { return state.recorded.program; }));
  return true;
}

}  // namespace

bool run(const Program& program, std::span<const Tensor> arguments) {
  return with_sliced(program, arguments, [](Invocation& invocation, SlicedProgram& sliced) {
    const tracing::Scope trace("program");
    invocation.run(sliced);
    trace.commit();
  });
}

std::optional<Summary> prepare(const Program& program, std::span<const Tensor> arguments) {
  std::optional<Summary> summary;
  with_sliced(program, arguments,
              [&](Invocation&, const SlicedProgram& sliced) { summary = sliced.summary; });
  return summary;
}

void call(int op_number, api::Arguments arguments) {
  const api::OpType& op = api::op_types()[op_number];
  try {
    const tracing::Scope trace(op.name);
    const Arithmetic arithmetic = current_settings().arithmetic;
    api::Bindings bindings;
    bindings.key = {op_number, arithmetic.exact_activations ? 1 : 0,
                    arithmetic.batch_invariant ? 1 : 0};
    bindings.key.insert(bindings.key.end(), arguments.attributes.begin(),
                        arguments.attributes.end());
    std::vector<int> written;
    for (size_t operand = 0; operand < arguments.tensors.size(); ++operand) {
      if (operand >= op.inputs.size()) written.push_back(static_cast<int>(bindings.leaves.size()));
      bindings.add(*arguments.tensors[operand]);
    }
    const std::shared_ptr<Job> job = Job::current();
    Invocation invocation(*job, bindings, std::move(written));
    invocation.run(
        *invocation.find_or_slice([&] { return api::record_op(op, arguments).program; }));
    trace.commit();
  } catch (const std::exception&) {
    rethrow_naming(op.name);
  }
}

}  // namespace moemesh::lead
