// A whole model as `moemesh llama` serves it: each rank's memory, and the speed.
#include "layer/model_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/cache_formats.h"
#include "core/check.h"
#include "core/formats.h"
#include "layer/cost.h"
#include "spmd/layout.h"

namespace moemesh {
namespace layer {
namespace {

constexpr int64_t kMegabyte = 1'000'000;
constexpr std::array kStacks = {&ExpertWeights::gate, &ExpertWeights::up, &ExpertWeights::down};

double cell_bytes(const ModelOutline::Cache& cache, DType format) {
  return static_cast<double>(cache.values) * format_of(format).block_bytes /
         format_of(format).block_values;
}

/// Of equal parts, such as heads, the most that one of the ranks gets.
double busiest_share(int64_t parts, int64_t ranks) {
  return static_cast<double>(ceil_div(parts, ranks)) / static_cast<double>(parts);
}

ModelOutline::Weights dense_share(const ModelOutline& model, int64_t ranks) {
  const auto& [values, bytes] = model.repeated;
  return {values + (model.others.values - values) / ranks,
          bytes + (model.others.bytes - bytes) / ranks};
}

bool are_alike(const ExpertWeights& one, const ExpertWeights& other) {
  return std::ranges::all_of(kStacks, [&](Tensor ExpertWeights::*stack) {
    return (one.*stack).shape() == (other.*stack).shape() &&
           (one.*stack).storage() == (other.*stack).storage();
  });
}

/// Calls visit(experts, layers) for each row of layers that are alike.
template <class Visit>
void for_each_kind(const ModelOutline& model, const Visit& visit) {
  for (auto first = model.experts.begin(); first != model.experts.end();) {
    const auto end =
        std::find_if_not(first, model.experts.end(), std::bind_front(are_alike, *first));
    visit(*first, end - first);
    first = end;
  }
}

/// What llama.cpp allocates: whole pages of cells for each slot, and room for a batch in a window.
int64_t cache_bytes(const ModelOutline& model, const ModelPlanOptions& options, int64_t ranks) {
  constexpr int64_t kPage = 256;
  const int64_t length = round_up(ceil_div(options.context, options.slots), kPage);
  double bytes = 4 * static_cast<double>(model.state_values) / static_cast<double>(ranks);
  for (const ModelOutline::Cache& cache : model.caches) {
    const int64_t kept =
        cache.window > 0 ? std::min(length, cache.window + ModelPlan::kPromptTokens) : length;
    bytes += static_cast<double>(round_up(kept / cache.stride, kPage)) *
             cell_bytes(cache, options.cache) * busiest_share(cache.heads, ranks);
  }
  return std::llround(std::min(bytes * static_cast<double>(options.slots), 1e18));
}

/// All but the weights and the cache, while a prompt is read. The constants are measured on
/// Granite.
int64_t workspace_bytes(const ModelOutline& model, int64_t rank, int64_t ranks, int64_t context) {
  constexpr int64_t kProcessBytes = 20 * kMegabyte;
  constexpr int64_t kMostScratch = 160 << 20;
  const int64_t batch = ModelPlan::kPromptTokens * model.hidden_size * 4;
  const int64_t width = model.experts.empty() ? 0 : model.experts.front().up.size(1);
  const int64_t slot = 4 * model.hidden_size + width / ranks * 5 / 4;
  const int64_t scratch = std::min(ModelPlan::kPromptTokens * model.top_k * slot, kMostScratch);
  const int64_t mask = 2 * context * ModelPlan::kPromptTokens;
  const int64_t everywhere = kProcessBytes + scratch + mask + 8 * batch;
  // Rank 0 has llama.cpp's program and its tokenizer.
  return everywhere + (rank > 0 ? lead::kLoadingBytes : 10 * kMegabyte + 250 * model.vocabulary);
}

/// `tokens` of each of some conversations, after `depth` earlier ones.
struct Batch {
  int64_t tokens = 1;
  int64_t conversations = 1;
  int64_t depth = 0;
  DType cache = DType::Float16;
};

Estimate context_cost(const ModelOutline& model, const Batch& batch, int64_t ranks,
                      const Machine& machine) {
  // Attention multiplies 16-bit numbers, at this share of the products' rate.
  constexpr double kAttentionShare = 0.6;
  const auto conversations = static_cast<double>(batch.conversations);
  const double tokens = conversations * static_cast<double>(batch.tokens);
  const double share = 1 / static_cast<double>(ranks);
  const double states = share * static_cast<double>(model.state_values);
  Estimate time =
      work_cost(4 * tokens * states / kAttentionShare, 8 * conversations * states, machine);
  for (const ModelOutline::Cache& cache : model.caches) {
    const int64_t seen = batch.depth + batch.tokens / 2;
    const auto cells = static_cast<double>(
        ceil_div(cache.window > 0 ? std::min(seen, cache.window) : seen, cache.stride));
    // With more ranks than heads of keys, several read one, each for its own heads of queries.
    const double own_heads = busiest_share(cache.heads, ranks);
    const double own_work = ranks > cache.heads ? share : own_heads;
    time +=
        work_cost(2 * tokens * cells * own_work * static_cast<double>(cache.work) / kAttentionShare,
                  conversations * cells * own_heads * cell_bytes(cache, batch.cache), machine);
  }
  return time;
}

/// A rank has some width of every expert, and one block more of some.
Estimate routed_cost(const ModelOutline& model, const ExpertWeights& experts, double tokens,
                     const ModelPlanOptions& options) {
  const std::vector<double> portions(options.memory.size(), 1);
  const std::vector<lead::Share> shares =
      cut_stack(experts, &ExpertWeights::up, has_whole_experts(options.plan), portions);
  std::map<int64_t, int64_t, std::greater<>> experts_by_width;
  for (const auto& [slice, box] : shares) {
    if (slice == shares[0].slice) experts_by_width[box[1].size()] += box[0].size();
  }
  Estimate time;
  int64_t count = 0;
  for (auto own = experts_by_width.begin(); own != experts_by_width.end(); ++own) {
    const int64_t narrower = std::next(own) == experts_by_width.end() ? 0 : std::next(own)->first;
    time += share_cost(experts, model.top_k, tokens, count += own->second, own->first - narrower,
                       options.machine);
  }
  return time;
}

/// As lead::Parts::reduce makes it.
Estimate reduction_cost(double bytes, double ranks, const Machine& machine) {
  const bool scatters = ranks > 2 && bytes >= 4 * lead::kLeastScatteredValues;
  const double rounds = scatters ? 2 : 1;
  const double each = scatters ? bytes / ranks : bytes;
  Estimate time =
      traffic_cost(rounds * (ranks - 1) * each, 2 * rounds * (ranks - 1), rounds, machine);
  return time += work_cost(0, (ranks + 1) * each, machine);
}

Estimate batch_cost(const ModelOutline& model, const ModelPlanOptions& options, const Batch& work) {
  // The waits between a layer's stages.
  constexpr double kSecondsPerLayer = 50e-6;
  // How often a layer's other nodes read or write a batch of activations.
  constexpr double kPasses = 24;
  const Machine& machine = options.machine;
  const int64_t ranks = std::ssize(options.memory);
  const auto layers = static_cast<double>(model.layers);
  const auto conversations = static_cast<double>(work.conversations);
  const double tokens = conversations * static_cast<double>(work.tokens);
  const auto product = [&](const ModelOutline::Weights& weights, double rows) {
    return work_cost(2 * rows * static_cast<double>(weights.values),
                     static_cast<double>(weights.bytes), machine);
  };
  const double batch = 4 * tokens * static_cast<double>(model.hidden_size);
  Estimate time{.compute = kSecondsPerLayer * layers};
  time += work_cost(0, kPasses * batch * layers, machine);
  time += product(dense_share(model, ranks), tokens);
  time += product({model.head.values / ranks, model.head.bytes / ranks}, conversations);
  time += context_cost(model, work, ranks, machine);
  int64_t seen = 0;
  for_each_kind(model, [&](const ExpertWeights& experts, int64_t count) {
    const bool has_last = (seen += count) == std::ssize(model.experts);
    time += routed_cost(model, experts, tokens, options) *
            static_cast<double>(has_last ? count - 1 : count);
  });
  // The last layer's experts serve only the tokens whose logits are wanted.
  if (seen > 0) time += routed_cost(model, model.experts.back(), conversations, options);
  if (ranks == 1) return time;
  const auto others = static_cast<double>(ranks - 1);
  time += reduction_cost(batch, others + 1, machine) * (2 * layers);
  // The inputs and the mask go out, and the logits come back.
  const double inputs = batch + 2 * tokens * static_cast<double>(work.depth + work.tokens);
  const double logits = 4 * conversations * static_cast<double>(model.vocabulary) / (others + 1);
  return time += traffic_cost(others * (inputs + logits), 4 * others, 2, machine);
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
  const std::vector<double> portions(ranks, 1);
  plan.expert_bytes.assign(ranks, 0);
  for_each_kind(model, [&](const ExpertWeights& experts, int64_t layers) {
    for (const auto stack : kStacks) {
      if (!(experts.*stack).defined()) continue;
      const Storage storage = (experts.*stack).storage().in(plan.layout);
      for (const auto& [rank, box] : cut_stack(experts, stack, plan.name == "ep", portions)) {
        const Shape piece = spmd::box_shape(box);
        plan.expert_bytes[rank] +=
            layers * (storage.value_bytes(piece) + storage.side_bytes(piece));
      }
    }
  });
  plan.cache_bytes = cache_bytes(model, options, 1);
  const int64_t each = cache_bytes(model, options, ranks) + model.head.bytes / ranks +
                       dense_share(model, ranks).bytes;
  plan.bytes = plan.expert_bytes;
  plan.bytes[0] += model.embedding.bytes;
  for (int64_t rank = 0; rank < ranks; ++rank)
    plan.bytes[rank] += each + workspace_bytes(model, rank, ranks, options.context);
  plan.fits = fullness(plan.bytes, options.memory) <= 1;
}

ModelPlan::Speed speed_at(int64_t depth, const ModelOutline& model,
                          const ModelPlanOptions& options) {
  constexpr int64_t kPrompt = ModelPlan::kPromptTokens;
  return {batch_cost(model, options, {1, options.slots, depth, options.cache}),
          batch_cost(model, options,
                     {kPrompt, 1, std::max<int64_t>(depth - kPrompt, 0), options.cache})};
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
    if (plan_shares(model, options).fits) return count;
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
    const double seconds =
        speed_at(options.context / options.slots, model, options).token.seconds();
    more_is_faster |= count > ranks && seconds < plan.full.token.seconds();
    if (count > ranks || seconds >= least_seconds || !plan_shares(model, options).fits) continue;
    fastest = count;
    least_seconds = seconds;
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

bool has_whole_experts(std::string_view plan) {
  if (plan != "auto" && plan != "ep" && plan != "tp")
    fail("plan must be 'auto', 'ep' or 'tp'; got '{}'", plan);
  return plan == "ep";
}

std::vector<lead::Share> cut_stack(const ExpertWeights& experts, Tensor ExpertWeights::*stack,
                                   bool whole_experts, std::span<const double> portions) {
  const bool stands_alone = !experts.down.defined();
  return lead::cut_experts((experts.*stack).shape(), stack == &ExpertWeights::down ? 2 : 1,
                           stands_alone ? 1 : lead::width_granule(experts.down),
                           whole_experts || stands_alone, portions);
}

ModelPlan plan_shares(const ModelOutline& model, const ModelPlanOptions& options) {
  ModelPlan plan;
  plan.name = has_whole_experts(options.plan) ? "ep" : "tp";
  plan.layout = options.layout.value_or(Layout::Fast);
  count_bytes(model, options, plan);
  if (!options.layout && fullness(plan.bytes, options.memory) > 2.0 / 3) {
    plan.layout = Layout::Packed;
    count_bytes(model, options, plan);
  }
  if (const int64_t empty = std::ranges::count(plan.expert_bytes, 0);
      empty > 0 && !model.experts.empty()) {
    plan.warnings.push_back(
        fmt::format("{} leaves {} rank{} without experts, of which there are only {}", plan.name,
                    empty, empty == 1 ? "" : "s", model.experts.front().up.size(0)));
  }
  return plan;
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
  ModelPlan plan = layer::plan_shares(model, options);
  plan.empty = layer::speed_at(0, model, options);
  plan.full = layer::speed_at(options.context / options.slots, model, options);
  layer::compare_with_other_counts(model, options, plan);
  plan.least_ranks = layer::least_ranks(model, options);
  plan.warnings.insert(plan.warnings.end(), model.warnings.begin(), model.warnings.end());
  return plan;
}

}  // namespace moemesh
