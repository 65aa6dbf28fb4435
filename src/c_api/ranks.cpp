// Experts on several ranks.
#include <algorithm>

#include "c_api/boundary.h"
#include "layer/spread.h"
#include "moemesh/runtime.h"

namespace c_api = moemesh::c_api;

namespace moemesh::c_api {
namespace {

ModelOutline outline_of(const Arguments& read, std::span<const moemesh_experts> layers,
                        const moemesh_spread_options& options) {
  ModelOutline model;
  model.top_k = read.within("top_k", options.top_k, 1, INT32_MAX);
  model.others.bytes = read.within("other_bytes", options.other_bytes, 0, INT64_MAX / 2);
  for (const auto& [gate, up, down] : layers) {
    const auto optional = [&](const char* name, const moemesh_weights* stack) {
      return stack == nullptr ? Tensor() : read.outline(name, stack);
    };
    model.experts.push_back(
        {optional("gate", gate), read.outline("up", up), optional("down", down)});
    model.hidden_size = model.experts.back().up.size(-1);
  }
  return model;
}

std::string summary_of(const ModelPlan& plan) {
  const auto mebibytes = [](int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  const auto [least, most] = std::ranges::minmax(plan.expert_bytes);
  std::string text = fmt::format("{} ranks as {}, each with {:.1f}", plan.bytes.size(), plan.name,
                                 mebibytes(least));
  if (least != most) text += fmt::format(" to {:.1f}", mebibytes(most));
  text += " MiB";
  for (const std::string& warning : plan.warnings) text += "; " + warning;
  return text;
}

std::unique_ptr<moemesh_weights> handle_of(const std::shared_ptr<layer::Spread>& stack) {
  return stack ? std::make_unique<moemesh_weights>(moemesh_weights{stack->tensor(), true, stack})
               : nullptr;
}

}  // namespace
}  // namespace moemesh::c_api

moemesh_status moemesh_lead(int32_t* ranks, int32_t* threads) {
  return c_api::run([&] {
    const int count = moemesh::layer::lead();
    if (ranks != nullptr) *ranks = count;
    if (threads != nullptr) *threads = moemesh::num_threads();
  });
}

moemesh_status moemesh_follow(moemesh_context* context) {
  return c_api::run_in(context, moemesh::layer::follow);
}

moemesh_status moemesh_experts_spread(const moemesh_experts* outlines, int64_t count,
                                      const moemesh_spread_options* options,
                                      moemesh_experts* spread) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_experts_spread");
    const auto layers = static_cast<size_t>(read.within("count", count, 1, INT32_MAX));
    const auto given = read.options(options, moemesh_spread_options_default());
    const moemesh::ModelOutline model =
        c_api::outline_of(read, {&read.required("outlines", outlines), layers}, given);
    std::fill_n(&read.required("spread", spread), layers, moemesh_experts{});
    moemesh::ModelPlanOptions asked{
        .memory = {}, .plan = &read.required("plan", given.plan), .context = 0};
    if (read.within("layout", given.layout, -1, MOEMESH_LAYOUT_FAST) >= 0) {
      asked.layout =
          given.layout == MOEMESH_LAYOUT_FAST ? moemesh::Layout::Fast : moemesh::Layout::Packed;
    }
    const auto [plan, stacks] = moemesh::layer::spread_experts(model, asked);
    if (given.summary != nullptr) {
      std::snprintf(given.summary, given.summary_bytes, "%s", c_api::summary_of(plan).c_str());
    }
    std::vector<std::array<std::unique_ptr<moemesh_weights>, 3>> handles;
    for (const auto& [gate, up, down] : stacks) {
      handles.push_back({c_api::handle_of(gate), c_api::handle_of(up), c_api::handle_of(down)});
    }
    for (auto& [gate, up, down] : handles)
      *spread++ = {gate.release(), up.release(), down.release()};
  });
}

moemesh_status moemesh_weights_keep(moemesh_weights* spread, const void* bytes, int64_t count) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_weights_keep");
    if (!read.required("spread", spread).spread) {
      moemesh::fail("moemesh_weights_keep: the weights must come from moemesh_experts_spread");
    }
    spread->spread->keep(read.byte_range<const std::byte>("bytes", bytes, count));
  });
}
