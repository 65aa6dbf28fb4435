// Memory on slices, and the ranks that have them.
#include <algorithm>

#include "c_api/boundary.h"
#include "dist/orders.h"
#include "layer/spread_experts.h"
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

std::optional<Layout> layout_of(const Arguments& read, int64_t number) {
  if (read.within("layout", number, -1, MOEMESH_LAYOUT_FAST) < 0) return std::nullopt;
  return number == MOEMESH_LAYOUT_FAST ? Layout::Fast : Layout::Packed;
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

std::unique_ptr<moemesh_weights> handle_of(const std::shared_ptr<lead::Spread>& stack) {
  return stack ? std::make_unique<moemesh_weights>(moemesh_weights{stack->whole(), true, stack})
               : nullptr;
}

}  // namespace
}  // namespace moemesh::c_api

moemesh_status moemesh_lead(int32_t* ranks, int32_t* threads) {
  return c_api::run([&] {
    const int count = moemesh::lead::lead()->ranks();
    if (ranks != nullptr) *ranks = count;
    if (threads != nullptr) *threads = moemesh::num_threads();
  });
}

moemesh_status moemesh_follow(moemesh_context* context) {
  return c_api::run_in(context, moemesh::dist::Order::follow);
}

moemesh_status moemesh_ranks_watch(void (*on_stall)(const char* message)) {
  return c_api::run([&] {
    moemesh::dist::World* world = moemesh::lead::lead()->world;
    if (world == nullptr) return;
    moemesh::dist::Order::watch(*world, [on_stall](const std::string& message) {
      if (on_stall != nullptr) on_stall(message.c_str());
    });
  });
}

moemesh_status moemesh_ranks_lend(int32_t connection) {
  return c_api::run([&] {
    moemesh::lead::lead();
    moemesh::dist::Order::relay(moemesh::dist::world(), connection);
  });
}

moemesh_status moemesh_lead_through(int32_t connection) {
  moemesh::dist::join_through(connection);
  return moemesh_lead(nullptr, nullptr);
}

moemesh_status moemesh_slices_describe(moemesh_slices* slices) {
  return c_api::run([&] {
    const auto job = moemesh::lead::Job::current();
    c_api::Arguments("moemesh_slices_describe").required("slices", slices) = {
        std::ssize(job->slices), job->ranks(), std::ranges::min(job->memory_of_ranks())};
  });
}

moemesh_status moemesh_memory_spread(const moemesh_array* memory,
                                     const moemesh_memory_options* options,
                                     moemesh_weights** spread) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_memory_spread");
    moemesh_weights*& made = read.result("spread", spread);
    const auto given = read.options(options, moemesh_memory_options_default());
    moemesh::lead::SpreadOptions asked{
        .role = static_cast<moemesh_role>(read.within("role", given.role, 0, MOEMESH_ROLE_FIXED)),
        .layout = c_api::layout_of(read, given.layout).value_or(moemesh::Layout::Strided),
        .whole_experts = moemesh::layer::has_whole_experts(&read.required("plan", given.plan)),
        .is_locked = read.boolean("locked", given.locked)};
    if (given.on_move != nullptr) asked.on_move = std::bind_front(given.on_move, given.user);
    made =
        c_api::handle_of(std::make_shared<moemesh::lead::Spread>(
                             moemesh::lead::Job::current(), read.tensor("memory", memory), asked))
            .release();
  });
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
    asked.layout = c_api::layout_of(read, given.layout);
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
    const auto range = read.byte_range<const std::byte>("bytes", bytes, count);
    const auto job = moemesh::lead::Job::current();
    const std::lock_guard lock(job->mutex);
    if (range.empty() || job->spread_at(range.data()) != nullptr) return;
    spread->kept.push_back(std::make_shared<moemesh::lead::Spread>(
        job, moemesh::Tensor::view(bytes, {count}, moemesh::DType::UInt8),
        moemesh::lead::SpreadOptions{.role = MOEMESH_ROLE_CONSTANT}));
  });
}
