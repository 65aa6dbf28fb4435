// A whole model as `moemesh llama` serves it: its memory, its speed, and the best mesh for both.
#include "layer/model_plan.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/cache_formats.h"
#include "core/check.h"
#include "core/formats.h"
#include "layer/cost.h"
#include "spmd/layout.h"

namespace moemesh {
namespace layer {
namespace {

constexpr int64_t kMegabyte = 1'000'000;

double cell_bytes(const ModelOutline::Cache& cache, DType format) {
  return static_cast<double>(cache.values) * format_of(format).block_bytes /
         format_of(format).block_values;
}

int64_t share_bytes(const ExpertWeights& experts, const Shape& mesh, int64_t rank, Layout layout) {
  const auto [inner, down] = ffn_placements(experts, serving_roles());
  int64_t bytes = 0;
  for (const Tensor* stack : {&experts.gate, &experts.up, &experts.down}) {
    if (!stack->defined()) continue;
    const Shape piece =
        spmd::box_shape(spmd::box_at(stack->shape(), mesh, stack == &experts.down ? down : inner,
                                     spmd::coordinate_at(mesh, rank)));
    const Storage storage = stack->storage().in(layout);
    bytes += storage.value_bytes(piece) + storage.side_bytes(piece);
  }
  return bytes;
}

/// What llama.cpp allocates: whole pages of cells for each slot, and room for a batch in a window.
int64_t cache_bytes(const ModelOutline& model, const ModelPlanOptions& options) {
  constexpr int64_t kPage = 256;
  const int64_t length = round_up(ceil_div(options.context, options.slots), kPage);
  double bytes = 4 * static_cast<double>(model.state_values);
  for (const ModelOutline::Cache& cache : model.caches) {
    const int64_t kept =
        cache.window > 0 ? std::min(length, cache.window + ModelPlan::kPromptTokens) : length;
    bytes += static_cast<double>(round_up(kept / cache.stride, kPage)) *
             cell_bytes(cache, options.cache);
  }
  return std::llround(std::min(bytes * static_cast<double>(options.slots), 1e18));
}

/// All but the weights and the cache, while a prompt is read. The constants are measured; see
/// docs/serving.md.
int64_t workspace_bytes(const ModelOutline& model, const Shape& mesh, int64_t rank,
                        int64_t context) {
  constexpr int64_t kProcessBytes = 20 * kMegabyte;
  constexpr int64_t kMostScratch = 160 << 20;
  const int64_t ranks = spmd::mesh_size(mesh);
  const int64_t batch = ModelPlan::kPromptTokens * model.hidden_size * 4;
  const int64_t width = model.experts.empty() ? 0 : model.experts.front().up.size(1);
  const int64_t slot = 4 * model.hidden_size + width / mesh[1] * 5 / 4;
  const int64_t scratch =
      std::min(ModelPlan::kPromptTokens * model.top_k * slot, kMostScratch) / mesh[0];
  if (rank > 0) return kProcessBytes + kLoadingBytes + scratch + 2 * batch;
  // llama.cpp's own: the program, the tokenizer, a few batches of activations, and a mask.
  const int64_t host =
      10 * kMegabyte + 250 * model.vocabulary + 2 * context * ModelPlan::kPromptTokens + 8 * batch;
  return kProcessBytes + host + scratch + (ranks > 1 ? (ranks + 1) * batch : 0);
}

/// `tokens` of each of some conversations, after `depth` earlier ones.
struct Batch {
  int64_t tokens = 1;
  int64_t conversations = 1;
  int64_t depth = 0;
  DType cache = DType::Float16;
};

Estimate context_cost(const ModelOutline& model, const Batch& batch, const Machine& machine) {
  // Attention multiplies 16-bit numbers, at this share of the products' rate.
  constexpr double kAttentionShare = 0.6;
  const auto conversations = static_cast<double>(batch.conversations);
  const double tokens = conversations * static_cast<double>(batch.tokens);
  const auto states = static_cast<double>(model.state_values);
  Estimate time =
      work_cost(4 * tokens * states / kAttentionShare, 8 * conversations * states, machine);
  for (const ModelOutline::Cache& cache : model.caches) {
    const int64_t seen = batch.depth + batch.tokens / 2;
    const auto cells = static_cast<double>(
        ceil_div(cache.window > 0 ? std::min(seen, cache.window) : seen, cache.stride));
    time += work_cost(2 * tokens * cells * static_cast<double>(cache.work) / kAttentionShare,
                      conversations * cells * cell_bytes(cache, batch.cache), machine);
  }
  return time;
}

Estimate batch_cost(const ModelOutline& model, const Shape& mesh, const Batch& work,
                    const Machine& machine) {
  const int64_t tokens = work.tokens * work.conversations;
  // ggml's small nodes, and the turns between it and us.
  constexpr double kHostSecondsPerLayer = 50e-6;
  // How often a layer's other nodes read or write a batch of activations.
  constexpr double kHostPasses = 24;
  const auto count = static_cast<double>(tokens);
  const auto product = [&](const ModelOutline::Weights& weights, double rows) {
    return work_cost(2 * rows * static_cast<double>(weights.values),
                     static_cast<double>(weights.bytes), machine);
  };
  Estimate time{.compute = kHostSecondsPerLayer * static_cast<double>(model.layers)};
  const double batch = 4 * count * static_cast<double>(model.hidden_size);
  time += work_cost(0, kHostPasses * batch * static_cast<double>(model.layers), machine);
  time += product(model.others, count);
  time += product(model.head, static_cast<double>(work.conversations));
  time += context_cost(model, work, machine);
  const auto others = static_cast<double>(spmd::mesh_size(mesh) - 1);
  for (const ExpertWeights& experts : model.experts) {
    time += experts_cost(experts, model.top_k, tokens, mesh, serving_roles(), machine);
    // The tokens go out and the sums come back, all through rank 0's link.
    const double bytes = 8 * count * static_cast<double>(experts.up.size(2) + model.top_k);
    if (others == 0) continue;
    time += traffic_cost(others * bytes, 2 * others, 2, machine);
    // Rank 0 copies the tokens and the result, and adds up the answers.
    time += work_cost(0, (4 + 3 * others) * batch, machine);
  }
  return time;
}

/// The largest share of its memory that a rank needs.
double fullness(const Shape& bytes, const Shape& memory) {
  double most = 0;
  for (size_t rank = 0; rank < bytes.size(); ++rank) {
    most = std::max(most, static_cast<double>(bytes[rank]) / static_cast<double>(memory[rank]));
  }
  return most;
}

void count_bytes(const ModelOutline& model, const ModelPlanOptions& options, ModelPlan& plan) {
  const int64_t ranks = std::ssize(options.memory);
  plan.expert_bytes.assign(ranks, 0);
  Shape shares(ranks);
  for (size_t layer = 0; layer < model.experts.size(); ++layer) {
    const ExpertWeights& experts = model.experts[layer];
    const auto is_as_before = [&](Tensor ExpertWeights::*stack) {
      const Tensor& before = model.experts[layer - 1].*stack;
      return before.shape() == (experts.*stack).shape() &&
             before.storage() == (experts.*stack).storage();
    };
    const bool repeats = layer > 0 && is_as_before(&ExpertWeights::gate) &&
                         is_as_before(&ExpertWeights::up) && is_as_before(&ExpertWeights::down);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      if (!repeats) shares[rank] = share_bytes(experts, plan.mesh, rank, plan.layout);
      plan.expert_bytes[rank] += shares[rank];
    }
  }
  plan.bytes = plan.expert_bytes;
  plan.cache_bytes = cache_bytes(model, options);
  plan.bytes[0] += plan.cache_bytes + model.embedding.bytes + model.head.bytes + model.others.bytes;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    plan.bytes[rank] += workspace_bytes(model, plan.mesh, rank, options.context);
  }
  plan.fits = fullness(plan.bytes, options.memory) <= 1;
}

/// Nothing if every rank gets some experts.
std::string note_on_empty_ranks(const ModelOutline& model, const ModelPlan& plan) {
  const int64_t empty = std::ranges::count(plan.expert_bytes, 0);
  if (empty == 0 || model.experts.empty()) return {};
  const ExpertWeights& experts = model.experts.front();
  const int64_t granule = ffn_placements(experts, serving_roles()).first.back().granule;
  const std::string cause =
      plan.mesh[0] > experts.up.size(0) || !experts.down.defined()
          ? fmt::format("there are only {} experts", experts.up.size(0))
          : fmt::format("I = {} in {} can only be cut at multiples of {}", experts.up.size(1),
                        dtype_name(experts.down.dtype()), granule);
  const bool is_mixed = plan.name.find('=') != std::string::npos;
  return fmt::format("{} leaves {} rank{} empty: {}",
                     is_mixed ? plan.name : fmt::format("{}={}", plan.name, plan.bytes.size()),
                     empty, empty == 1 ? "" : "s", cause);
}

ModelPlan plan_on(const ModelOutline& model, const ModelPlanOptions& options, const Shape& mesh) {
  ModelPlan plan;
  plan.mesh = mesh;
  plan.name = mesh[1] == 1 ? "ep" : mesh[0] == 1 ? "tp" : mesh_text({mesh, {"ep", "tp"}});
  plan.layout = options.layout.value_or(Layout::Fast);
  count_bytes(model, options, plan);
  if (!options.layout && fullness(plan.bytes, options.memory) > 2.0 / 3) {
    plan.layout = Layout::Packed;
    count_bytes(model, options, plan);
  }
  const auto speed_at = [&](int64_t depth) {
    constexpr int64_t kPrompt = ModelPlan::kPromptTokens;
    const Batch prompt{kPrompt, 1, std::max<int64_t>(depth - kPrompt, 0), options.cache};
    return ModelPlan::Speed{
        batch_cost(model, mesh, {1, options.slots, depth, options.cache}, options.machine),
        batch_cost(model, mesh, prompt, options.machine)};
  };
  plan.empty = speed_at(0);
  plan.full = speed_at(options.context / options.slots);
  if (std::string note = note_on_empty_ranks(model, plan); !note.empty()) {
    plan.warnings.push_back(std::move(note));
  }
  return plan;
}

/// The numbers of ranks that a user might try instead.
std::set<int64_t> other_counts(int64_t ranks) {
  std::set<int64_t> counts = {ranks + 1, 2 * ranks};
  for (int64_t count = 1; count < ranks; count += count < 8 ? 1 : count) counts.insert(count);
  return counts;
}

int64_t least_ranks(const ModelOutline& model, ModelPlanOptions options) {
  constexpr int64_t kMostTried = 1024;
  const int64_t memory = options.memory.back();
  for (int64_t count = 1; count <= kMostTried; count += count < 32 ? 1 : count / 2) {
    options.memory.resize(count, memory);
    if (best_plan(model, options).fits) return count;
  }
  return 0;
}

void compare_with_other_counts(const ModelOutline& model, ModelPlanOptions options,
                               ModelPlan& plan) {
  const int64_t ranks = std::ssize(options.memory);
  int64_t fastest = ranks;
  double least_seconds = plan.full.token.seconds();
  bool more_is_faster = false;
  for (const int64_t count : other_counts(ranks)) {
    options.memory.resize(count, options.memory.back());
    const ModelPlan other = best_plan(model, options);
    more_is_faster |= count > ranks && other.full.token.seconds() < plan.full.token.seconds();
    if (count > ranks || !other.fits || other.full.token.seconds() >= least_seconds) continue;
    fastest = count;
    least_seconds = other.full.token.seconds();
  }
  if (fastest != ranks) {
    plan.warnings.push_back(fmt::format(
        "more ranks are slower here: the model also fits on {}, at about {:.3g} tokens a second",
        fastest, static_cast<double>(options.slots) / least_seconds));
  } else if (!more_is_faster) {
    plan.warnings.emplace_back("more ranks would be slower, and add only memory");
  }
}

}  // namespace

ModelPlan best_plan(const ModelOutline& model, const ModelPlanOptions& options) {
  if (options.plan != "auto" && options.plan != "ep" && options.plan != "tp") {
    fail("plan must be 'auto', 'ep' or 'tp'; got '{}'", options.plan);
  }
  const int64_t ranks = std::ssize(options.memory);
  const auto badness = [&](const ModelPlan& plan) {
    // A token of prompt counts as much as a generated one. Every mesh sends the same bytes, so the
    // usual machine will do, and `moemesh plan` then names the mesh that `moemesh llama` takes.
    const double seconds = batch_cost(model, plan.mesh, {}, {}).seconds() +
                           batch_cost(model, plan.mesh, {ModelPlan::kPromptTokens}, {}).seconds() /
                               ModelPlan::kPromptTokens;
    return std::tuple(std::max(fullness(plan.bytes, options.memory), 1.0), seconds);
  };
  std::vector<ModelPlan> plans;
  for (int64_t tp = 1; tp <= ranks; ++tp) {
    const bool is_asked = options.plan == "auto" || tp == (options.plan == "tp" ? ranks : 1);
    if (is_asked && ranks % tp == 0) plans.push_back(plan_on(model, options, {ranks / tp, tp}));
  }
  return *std::ranges::min_element(plans, {}, badness);
}

}  // namespace layer

ModelPlan plan_model(const ModelOutline& model, const ModelPlanOptions& options) {
  constexpr int64_t kMostRanks = 1 << 14;
  const int64_t ranks = std::ssize(options.memory);
  if (ranks < 1 || ranks > kMostRanks || *std::ranges::min_element(options.memory) < 1) {
    fail("plan_model: expected 1 to {} ranks, each with some memory; got {}", kMostRanks, ranks);
  }
  if (options.context < 0 || options.context > INT32_MAX) {
    fail("plan_model: context must be from 0 to {}; got {}", INT32_MAX, options.context);
  }
  if (options.slots < 1 || options.slots > 256) {
    fail("plan_model: slots must be from 1 to 256; got {}", options.slots);
  }
  if (std::ranges::count(kCacheFormats, options.cache) == 0) {
    fail("plan_model: a cache cannot hold {}", dtype_name(options.cache));
  }
  layer::check_machine("plan_model", options.machine);
  ModelPlan plan = layer::best_plan(model, options);
  if (options.plan == "auto" && plan.mesh[0] > 1) {
    const ModelPlan by_width = layer::plan_on(model, options, {1, ranks});
    for (const std::string& note : by_width.warnings)
      plan.warnings.push_back("not chosen: " + note);
  }
  layer::compare_with_other_counts(model, options, plan);
  plan.least_ranks = layer::least_ranks(model, options);
  plan.warnings.insert(plan.warnings.end(), model.warnings.begin(), model.warnings.end());
  return plan;
}

}  // namespace moemesh
