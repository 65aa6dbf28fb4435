#include "core/context.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/topology.h"
#include "moemesh/runtime.h"

namespace moemesh {

struct Context::State {
  static constexpr int kInherited = -1;

  std::atomic<int> threads{kInherited};
  std::optional<bool> exact_activations;
  std::optional<bool> batch_invariant;
  Executor executor;
  std::shared_ptr<ResourceSlot> thread_pool = std::make_shared<ResourceSlot>();
  std::shared_ptr<Workspace> workspace = std::make_shared<Workspace>();
};

namespace {

std::atomic<int> chosen_threads{0};
std::atomic<int> default_threads{0};
std::atomic<bool> default_batch_invariant{false};
std::atomic<bool> default_exact_activations{false};

thread_local ContextScope* innermost_scope = nullptr;
thread_local const std::function<void()>* innermost_check = nullptr;

int checked_threads(const char* function, int count) {
  if (count < 0 || count > kMostThreads) {
    fail("{}: expected 1 to {} threads, or 0 for the default; got {}", function, kMostThreads,
         count);
  }
  return count;
}

int or_all_cores(int threads) {
  if (threads > 0) return threads;
  if (default_threads == 0) default_threads = std::min(topology().usable_cores(), kMostThreads);
  return default_threads;
}

/// The threads and the workspace of calls outside any context. It outlives calls made during exit.
const Context::State& process_state() {
  static const auto& state = *new Context::State();
  return state;
}

/// The innermost context for which `is_given` holds, or else the process's.
template <class IsGiven>
const Context::State& first_with(const ContextScope* scope, IsGiven is_given) {
  for (; scope != nullptr; scope = scope->enclosing()) {
    if (is_given(scope->context().state())) return scope->context().state();
  }
  return process_state();
}

bool has_threads(const Context::State& state) { return state.threads >= 0; }
bool is_any(const Context::State& /*state*/) { return true; }

}  // namespace

Settings current_settings() {
  const ContextScope* scope = innermost_scope;
  const auto inherited = [scope](auto member) -> const auto& {
    return first_with(scope, [&](const auto& state) { return bool(state.*member); }).*member;
  };
  const Context::State& threaded = first_with(scope, has_threads);
  const Executor& executor = inherited(&Context::State::executor);
  return {.threads = or_all_cores(has_threads(threaded) ? threaded.threads : chosen_threads),
          .arithmetic =
              {inherited(&Context::State::exact_activations).value_or(default_exact_activations),
               inherited(&Context::State::batch_invariant).value_or(default_batch_invariant)},
          .executor = executor ? &executor : nullptr,
          .thread_pool = threaded.thread_pool.get(),
          .workspace = first_with(scope, is_any).workspace.get()};
}

Context::Context(ContextOptions options) : state_(std::make_shared<State>()) {
  if (options.threads) set_threads(*options.threads);
  state_->exact_activations = options.exact_activations;
  state_->batch_invariant = options.batch_invariant;
  state_->executor = std::move(options.executor);
}

Context Context::current() {
  const Settings now = current_settings();
  Context context({now.threads, now.arithmetic.exact_activations, now.arithmetic.batch_invariant,
                   now.executor != nullptr ? *now.executor : Executor()});
  context.state_->thread_pool = first_with(innermost_scope, has_threads).thread_pool;
  context.state_->workspace = first_with(innermost_scope, is_any).workspace;
  return context;
}

void Context::set_threads(int count) const { state_->threads = checked_threads("Context", count); }

ContextScope::ContextScope(Context context)
    : context_(std::move(context)), enclosing_(std::exchange(innermost_scope, this)) {}

ContextScope::~ContextScope() {
  // Coroutines may end their scopes in any order.
  ContextScope** link = &innermost_scope;
  while (*link != nullptr && *link != this) link = &(*link)->enclosing_;
  if (*link == this) *link = enclosing_;
}

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)),
      enclosing_(std::exchange(innermost_check, check_ ? &check_ : nullptr)) {}

InterruptScope::~InterruptScope() { innermost_check = enclosing_; }

const std::function<void()>* interrupt_check() { return innermost_check; }

void set_default_num_threads(int count) { default_threads = std::clamp(count, 1, kMostThreads); }

void set_num_threads(int count) { chosen_threads = checked_threads("set_num_threads", count); }
int num_threads() { return current_settings().threads; }

void set_batch_invariant(bool enabled) { default_batch_invariant = enabled; }
bool batch_invariant() { return current_settings().arithmetic.batch_invariant; }

void set_exact_activations(bool enabled) { default_exact_activations = enabled; }
bool exact_activations() { return current_settings().arithmetic.exact_activations; }

const char* version() { return MOEMESH_VERSION; }

}  // namespace moemesh
