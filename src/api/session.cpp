#include "api/session.h"

#include <algorithm>
#include <bit>

#include "dist/kept_sum.h"
#include "dist/step.h"

namespace moemesh::api {
namespace {

// Every batch size makes a schedule, so a long-lived server forgets those that it used longest ago.
constexpr size_t kMostSchedules = 1024;
// In stages, nodes and buffers, each of some hundred bytes.
constexpr int64_t kMostWeight = 64 << 10;

/// The first word of a key.
enum Origin : int64_t { kOp, kKernel, kRecorded };

Recorded record_kernel(const OpType& op, Arguments arguments, Arithmetic arithmetic) {
  Recorder recorder;
  std::vector<Tensor> placeholders;
  for (const Tensor* tensor : arguments.tensors) placeholders.push_back(recorder.argument(*tensor));
  recorder.call_kernel(op, ArgumentList(placeholders, arguments.attributes), arithmetic);
  return recorder.finish({});
}

}  // namespace

Recorded record_op(const OpType& op, Arguments arguments) {
  Recorder recorder;
  const Recorder::Scope scope(recorder);
  std::vector<Tensor> placeholders;
  for (const Tensor* tensor : arguments.tensors) {
    placeholders.push_back(recorder.argument(*tensor, /*keeps_origin=*/true));
  }
  Outputs results = recorder.call(op, ArgumentList(placeholders, arguments.attributes));
  for (size_t output = 0; output < results.size(); ++output) {
    if (placeholders[op.inputs.size() + output].defined()) results[output] = {};
  }
  return recorder.finish(results);
}

void refresh_kept_sum(std::string_view op, std::string_view argument, const Tensor& tensor) {
  if (tensor.is_distributed()) dist::in_use(op, argument, tensor);
}

size_t Session::KeyHash::operator()(const std::vector<int64_t>& key) const {
  uint64_t hash = 0;
  for (const int64_t word : key) hash = std::rotl(hash, 11) + static_cast<uint64_t>(word);
  return dist::mix(hash, key.size());
}

Session::Session()
    : settings_(current_settings()),
      lease_(settings_.workspace->schedules, std::in_place_type<Kept>) {}

Bindings& Session::fresh_bindings() {
  kept().bindings.clear();
  return kept().bindings;
}

void Session::make_room(int64_t weight) const {
  auto& entries = kept().entries;
  while (!entries.empty() &&
         (entries.size() >= kMostSchedules || kept().weight + weight > kMostWeight)) {
    // A quarter at a time, so that the search is seldom made.
    std::vector<uint64_t> uses;
    uses.reserve(entries.size());
    for (const auto& [key, entry] : entries) uses.push_back(entry->last_use);
    const auto newest_to_go = uses.begin() + std::ssize(uses) / 4;
    std::ranges::nth_element(uses, newest_to_go);
    std::erase_if(entries, [&](const auto& item) {
      const bool goes = item.second->last_use <= *newest_to_go;
      if (goes) kept().weight -= item.second->schedule.weight();
      return goes;
    });
  }
}

template <class Record>
std::shared_ptr<Session::Entry> Session::entry_for_bindings(const Record& record) {
  Kept& all = kept();
  all.bindings.key.push_back(settings_.threads);
  all.bindings.find_aliases(all.written);
  auto found = all.entries.find(all.bindings.key);
  if (found == all.entries.end()) {
    auto entry = std::make_shared<Entry>(record(), all.bindings.aliases, settings_.threads);
    make_room(entry->schedule.weight());
    found = all.entries.emplace(all.bindings.key, std::move(entry)).first;
    all.weight += found->second->schedule.weight();
  }
  found->second->last_use = ++all.uses;
  return found->second;
}

void Session::bind_op(const OpType& op, Arguments arguments, Arithmetic arithmetic,
                      bool is_kernel) {
  Bindings& bindings = fresh_bindings();
  std::vector<int64_t>& key = bindings.key;
  key.push_back(is_kernel ? kKernel : kOp);
  key.push_back(op.number * 4 + (arithmetic.exact_activations ? 2 : 0) +
                (arithmetic.batch_invariant ? 1 : 0));
  for (const int64_t word : arguments.attributes) key.push_back(word);
  for (const Tensor* input : arguments.tensors.first(op.inputs.size())) bindings.add(*input);
  const size_t first_output = bindings.leaves.size();
  for (const Tensor* out : arguments.tensors.subspan(op.inputs.size())) bindings.add(*out);
  kept().written.clear();
  for (size_t leaf = first_output; leaf < bindings.leaves.size(); ++leaf) {
    kept().written.push_back(static_cast<int>(leaf));
  }
  for (const Tensor* tensor : bindings.placed) {
    key.push_back(reinterpret_cast<intptr_t>(dist::state_of(*tensor).lineage.last_op.data()));
  }
}

void Session::run_op(const OpType& op, Arguments arguments, std::span<Tensor> results) {
  bind_op(op, arguments, settings_.arithmetic, false);
  const auto entry = entry_for_bindings([&] { return record_op(op, arguments); });
  Bindings& bindings = kept().bindings;
  for (const Tensor& constant : entry->recorded.constants) bindings.leaves.push_back(&constant);
  entry->schedule.run(*this, workers::CrewLease(settings_).crew(), bindings.leaves, bindings.placed,
                      results);
}

void Session::run_kernel(const OpType& op, Arguments arguments, Arithmetic arithmetic) {
  bind_op(op, arguments, arithmetic, true);
  const auto entry = entry_for_bindings([&] { return record_kernel(op, arguments, arithmetic); });
  entry->schedule.run(*this, kept().inner_crew, kept().bindings.leaves, {}, {});
  kept().inner_crew.trim();
}

std::shared_ptr<Session::Entry> Session::entry_for_recorded(const Recorded& recorded,
                                                            int64_t serial) {
  Bindings& bindings = kept().bindings;
  for (const Tensor& constant : recorded.constants) bindings.leaves.push_back(&constant);
  for (const Tensor& constant : recorded.placed_constants) bindings.placed.push_back(&constant);
  bindings.key = {kRecorded, serial};
  const program::Program& program = *recorded.program;
  kept().written.clear();
  for (int place = 0; place < std::ssize(program.given); ++place) {
    if (!program.buffers[program.given[place]].written_as.empty()) kept().written.push_back(place);
  }
  return entry_for_bindings([&] { return Recorded{recorded.program, {}, {}}; });
}

void Session::prepare_recorded(const Recorded& recorded, int64_t serial) {
  const auto entry = entry_for_recorded(recorded, serial);
  workers::CrewLease(settings_).crew().arenas(entry->schedule.arena_bytes());
}

void Session::run_recorded(const Recorded& recorded, int64_t serial, std::span<Tensor> results) {
  const auto entry = entry_for_recorded(recorded, serial);
  const Bindings& bindings = kept().bindings;
  entry->schedule.run(*this, workers::CrewLease(settings_).crew(), bindings.leaves, bindings.placed,
                      results);
}

}  // namespace moemesh::api
