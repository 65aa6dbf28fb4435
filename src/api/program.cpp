#include "moemesh/program.h"

#include <algorithm>
#include <atomic>
#include <list>

#include "api/program_builder.h"
#include "api/program_state.h"
#include "api/session.h"
#include "core/brief_lock.h"
#include "core/check.h"
#include "core/tracing.h"
#include "dist/step.h"

namespace moemesh {

namespace {

constexpr std::string_view kProgram = "program";

/// Runs work() as one step of each mesh, so that an error on one rank reaches all.
template <class Work>
void in_steps(std::span<const ProcessMesh> meshes, const Work& work) {
  if (meshes.empty()) return work();
  dist::in_step(meshes[0].ranks(), kProgram, [&] { in_steps(meshes.subspan(1), work); });
}

std::string describe_layout(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_list() || tensor.is_distributed())
    return dist::describe_placed(tensor);
  return fmt::format("{} with byte strides {} on {}", describe(tensor),
                     shape_text(tensor.byte_strides()), device_name(tensor.device()));
}

/// Calls use(the words of a signature), without allocating once this thread has seen one as long.
template <class Use>
auto with_signature(std::span<const Tensor> arguments, const Use& use) {
  thread_local api::Bindings bindings;
  bindings.clear();
  const Arithmetic arithmetic = current_settings().arithmetic;
  bindings.key = {arithmetic.exact_activations ? 1 : 0, arithmetic.batch_invariant ? 1 : 0};
  for (const Tensor& argument : arguments) bindings.add(argument);
  return use(bindings.key);
}

}  // namespace

void Program::State::bind(std::span<const Tensor> given, api::Bindings& bindings) const {
  if (given.size() != arguments.size()) {
    fail("{}: expected {} arguments; got {}", kProgram, arguments.size(), given.size());
  }
  for (const Tensor& argument : given) api::refresh_kept_sum(kProgram, "argument", argument);
  for (size_t index = 0; index < given.size(); ++index) {
    const auto begin = std::ssize(bindings.key);
    bindings.add(given[index]);
    if (bindings.key.size() == arguments[index].key_end &&
        std::equal(bindings.key.begin() + begin, bindings.key.end(), key.begin() + begin)) {
      continue;
    }
    fail("{}: argument {} must be as it was recorded, {}; got {}", kProgram, index,
         arguments[index].text, describe_layout(given[index]));
  }
}

Tensor api::ProgramBuilder::argument(const Tensor& example) {
  examples_.push_back(example);
  return recorder_.argument(example);
}

Program api::ProgramBuilder::finish(std::span<const Tensor> results) {
  static std::atomic<int64_t> serial{0};
  Program::State state{recorder_.finish(results), ++serial};
  const program::Program& program = *state.recorded.program;
  const auto is_written = [&](int buffer) { return !program.buffers[buffer].written_as.empty(); };
  Bindings bindings;
  for (const Tensor& example : examples_) {
    const auto first = program.given.begin() + std::ssize(bindings.leaves);
    bindings.add(example);
    state.arguments.push_back(
        {describe_layout(example), bindings.key.size(),
         std::any_of(first, program.given.begin() + std::ssize(bindings.leaves), is_written)});
  }
  state.key = std::move(bindings.key);
  return Program(std::make_shared<const Program::State>(std::move(state)));
}

Program Program::record(const Block& block, std::span<const Tensor> examples) {
  if (is_recording()) fail("{}: another is being recorded; call the block itself there", kProgram);
  api::ProgramBuilder builder;
  try {
    const api::Recorder::Scope scope(builder.recorder());
    std::vector<Tensor> placeholders;
    for (const Tensor& example : examples) placeholders.push_back(builder.argument(example));
    return builder.finish(block(placeholders));
  } catch (...) {
    // The other ranks go on to run it, and must hear of this there.
    in_steps(builder.recorder().meshes(), [] { throw; });
    throw;
  }
}

bool Program::is_recording() { return Recording::current() != nullptr; }

std::string Program::signature_of(std::span<const Tensor> arguments) {
  return with_signature(arguments, [](const std::vector<int64_t>& words) {
    return std::string(reinterpret_cast<const char*>(words.data()), words.size() * sizeof words[0]);
  });
}

std::vector<Tensor> Program::operator()(std::span<const Tensor> arguments) const {
  if (is_recording()) fail("{}: another is being recorded; call the block itself there", kProgram);
  const program::Program& program = *state_->recorded.program;
  const tracing::Scope trace(kProgram);
  std::vector<Tensor> results;
  in_steps(program.meshes, [&] {
    results.resize(program.results.size());
    api::Session session;
    state_->bind(arguments, session.fresh_bindings());
    session.run_recorded(state_->recorded, state_->serial, results);
  });
  trace.commit();
  return results;
}

void Program::prepare(std::span<const Tensor> arguments) const {
  api::Session session;
  state_->bind(arguments, session.fresh_bindings());
  session.prepare_recorded(state_->recorded, state_->serial);
}

bool Program::writes(size_t argument) const { return state_->arguments.at(argument).is_written; }

struct Compiled::State {
  struct Known {
    std::vector<int64_t> signature;
    Program program;
  };

  Block block;
  std::list<Known> programs = {};  // the latest first, under brief_lock()
};

Compiled::Compiled(Block block) : state_(std::make_shared<State>(State{std::move(block)})) {}

std::vector<Tensor> Compiled::operator()(std::span<const Tensor> arguments) const {
  constexpr size_t kMostPrograms = 64;
  if (Program::is_recording()) return state_->block(arguments);
  std::list<State::Known>& programs = state_->programs;
  std::vector<int64_t> unknown;
  std::optional<Program> program =
      with_signature(arguments, [&](const std::vector<int64_t>& words) {
        const auto lock = brief_lock();
        const auto found = std::ranges::find(programs, words, &State::Known::signature);
        if (found == programs.end()) {
          unknown = words;
          return std::optional<Program>();
        }
        programs.splice(programs.begin(), programs, found);
        return std::optional(found->program);
      });
  if (!program) {
    program = Program::record(state_->block, arguments);
    // Whatever is dropped goes outside the lock, since its constants may belong to the host.
    std::list<State::Known> moved{{std::move(unknown), *program}};
    const auto lock = brief_lock();
    programs.splice(programs.begin(), moved);
    if (programs.size() > kMostPrograms) moved.splice(moved.end(), programs, --programs.end());
  }
  return (*program)(arguments);
}

}  // namespace moemesh
