#include "ranks.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>

#include "moemesh/gguf_names.h"

namespace moemesh::llama {
namespace {

std::atomic<int64_t> experts_per_token{1};
std::atomic<int32_t> own_cores{0};

/// The launcher leaves a file for the ranks. Of the processes that its program may start, the one
/// that removes it has them.
const char* claim_file() { return std::getenv("MOEMESH_LLAMA_RANKS"); }

/// Returns `is_there`.
bool found_ranks(bool is_there) {
  if (!is_there)
    std::fputs("moemesh: another process has the ranks, so this one runs alone\n", stderr);
  return is_there;
}

bool take_ranks() {
  static const bool is_leader = [] {
    if (!has_ranks() || !found_ranks(unlink(claim_file()) == 0)) return false;
    int32_t cores = 0;
    check(moemesh_lead(nullptr, &cores));
    own_cores = std::max(cores, 1);
    return true;
  }();
  return is_leader;
}

/// Other stacks of floats are activations, in a program without llama.cpp's loader.
bool is_stack_of_experts(const ggml_tensor& tensor) {
  return tensor.data == nullptr && can_be_weights(tensor) && tensor.ne[2] > 1 &&
         (tensor.type != GGML_TYPE_F32 || gguf::Name::read(tensor.name).is_of_experts());
}

/// The tensors that are cut alike. `gate` is `up` where they are fused.
struct Stacks {
  ggml_tensor* gate = nullptr;
  ggml_tensor* up = nullptr;
  ggml_tensor* down = nullptr;
};

/// The stacks that llama.cpp's names put beside `down`, if their shapes agree.
std::optional<Stacks> network_of(ggml_tensor* down, std::span<ggml_tensor* const> stacks) {
  const gguf::Name down_name = gguf::Name::read(down->name);
  const gguf::FfnStems* stems = down_name.stacked_network();
  if (stems == nullptr || down_name.stem != stems->down) return std::nullopt;
  const auto beside = [&](std::string_view stem, int64_t halves) -> ggml_tensor* {
    const std::string name = down_name.with(stem).text();
    const auto found = std::ranges::find_if(stacks, [&](const ggml_tensor* stack) {
      return stack->name == name && stack->ne[0] == down->ne[1] &&
             stack->ne[1] == halves * down->ne[0] && stack->ne[2] == down->ne[2];
    });
    return found == stacks.end() ? nullptr : *found;
  };
  if (ggml_tensor* both = beside(stems->gate_up, 2)) return Stacks{both, both, down};
  ggml_tensor* up = beside(stems->up, 1);
  return up == nullptr ? std::nullopt : std::optional(Stacks{beside(stems->gate, 1), up, down});
}

std::vector<Stacks> group_stacks(std::vector<ggml_tensor*> stacks) {
  std::vector<Stacks> groups;
  for (ggml_tensor* stack : stacks) {
    if (const auto network = network_of(stack, stacks)) groups.push_back(*network);
  }
  for (const Stacks& group : groups) {
    for (ggml_tensor* stack : {group.gate, group.up, group.down}) std::erase(stacks, stack);
  }
  for (ggml_tensor* stack : stacks) groups.push_back({.up = stack});
  return groups;
}

std::vector<moemesh_experts> reserve_on_ranks(std::span<const Stacks> groups, int64_t other_bytes) {
  std::vector<OwnedWeights> owned;
  std::vector<moemesh_experts> outlines;
  for (const auto& [gate, up, down] : groups) {
    const auto outline = [&](const ggml_tensor* stack, bool is_half) -> moemesh_weights* {
      if (stack == nullptr) return nullptr;
      ggml_tensor shape = *stack;
      if (is_half) shape.ne[1] /= 2;
      return owned.emplace_back(borrow(shape)).get();
    };
    outlines.push_back({outline(gate, gate == up), outline(up, gate == up), outline(down, false)});
  }
  char summary[512] = "";
  moemesh_spread_options options = moemesh_spread_options_default();
  if (const char* plan = std::getenv("MOEMESH_PLAN")) options.plan = plan;
  options.top_k = experts_per_token;
  options.other_bytes = other_bytes;
  if (packing() == Packing::Auto) options.layout = -1;
  if (packing() == Packing::Fast) options.layout = MOEMESH_LAYOUT_FAST;
  options.summary = summary;
  options.summary_bytes = sizeof summary;
  std::vector<moemesh_experts> spread(groups.size());
  check(moemesh_experts_spread(outlines.data(), std::ssize(outlines), &options, spread.data()));
  std::fprintf(stderr, "moemesh: experts on %s\n", summary);
  return spread;
}

}  // namespace

bool has_ranks() {
  // It must not change while a model is placed, so only the first answer is the file's.
  static const bool may_lead =
      claim_file() != nullptr && found_ranks(access(claim_file(), F_OK) == 0);
  return may_lead;
}

void note_experts_per_token(int64_t count) { experts_per_token = std::max<int64_t>(count, 1); }

std::vector<ggml_tensor*> spread_experts(std::vector<ggml_tensor*>& tensors,
                                         std::list<Packed>& packed) {
  if (!take_ranks()) return {};
  const std::vector<ggml_tensor*> all = tensors;
  const auto others =
      std::stable_partition(tensors.begin(), tensors.end(), [&](const ggml_tensor* tensor) {
        return is_stack_of_experts(*tensor) &&
               std::ranges::count(all, tensor, &ggml_tensor::view_src) == 0;
      });
  const std::vector<Stacks> groups = group_stacks({tensors.begin(), others});
  tensors.erase(tensors.begin(), others);
  if (groups.empty()) return {};
  int64_t other_bytes = 0;
  for (const ggml_tensor* tensor : tensors)
    other_bytes += static_cast<int64_t>(ggml_nbytes(tensor));

  std::vector<ggml_tensor*> spread;
  auto group = groups.begin();
  for (const moemesh_experts& handles : reserve_on_ranks(groups, other_bytes)) {
    const Stacks& stacks = *group++;
    const auto add = [&](ggml_tensor* stack, moemesh_weights* first, moemesh_weights* second) {
      packed.emplace_back(*spread.emplace_back(stack), OwnedWeights(first), OwnedWeights(second),
                          stacks.down);
    };
    const bool is_fused = stacks.gate == stacks.up;
    if (stacks.gate != nullptr) add(stacks.gate, handles.gate, is_fused ? handles.up : nullptr);
    if (!is_fused) add(stacks.up, handles.up, nullptr);
    if (stacks.down != nullptr) add(stacks.down, handles.down, nullptr);
  }
  return spread;
}

void check_threads(int threads) {
  if (own_cores == 0 || threads <= own_cores) return;
  const int cores = own_cores.exchange(0);
  std::fprintf(
      stderr,
      "moemesh: llama.cpp runs %d threads, but the ranks leave this one %d core%s. Give it "
      "-t %d, or bind the ranks as docs/serving.md shows\n",
      threads, cores, cores == 1 ? "" : "s", cores);
}

}  // namespace moemesh::llama
