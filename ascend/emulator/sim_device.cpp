#include "emulator/sim_device.h"

#include "emulator/kernels.h"

namespace ascend_sim {
namespace {

using moe_ascend::Array;
using moe_ascend::require_shape;
using moe_ascend::Stream;

uint8_t* start_of(const Array& array) { return static_cast<uint8_t*>(array.data); }

TensorArgument input(const char* name, const Array& array) {
  return {name, array.data, array.bytes(), false};
}

TensorArgument output(const char* name, const Array& array) {
  return {name, array.data, array.bytes(), true};
}

template <typename Matches>
KernelVariant find_variant(const char* op, std::initializer_list<const Array*> arrays,
                           Matches matches) {
  for (const KernelVariant& variant : kernel_variants()) {
    if (matches(variant)) return variant;
  }
  std::string types;
  for (const Array* array : arrays) {
    types += std::string(types.empty() ? "" : ", ") + name_of(array->type);
  }
  throw std::invalid_argument(std::string(op) + ": no kernel takes " + types);
}

}  // namespace

void* SimDevice::allocate(size_t bytes) { return ::operator new(bytes); }

void SimDevice::release(void* data) noexcept { ::operator delete(data); }

void SimDevice::upload(void* target, const void* source, size_t bytes, Stream /*stream*/) {
  if (bytes > 0) std::memcpy(target, source, bytes);
}

void SimDevice::download(void* target, const void* source, size_t bytes, Stream stream) {
  upload(target, source, bytes, stream);
}

template <typename TilingData, typename Entry>
void SimDevice::launch(const moe_ascend::Plan<TilingData>& plan,
                       std::vector<TensorArgument> tensors, Entry entry) {
  last_report_ = run(soc_,
                     {entry, std::move(tensors), plan.block_dim, plan.workspace_bytes, &plan.tiling,
                      sizeof plan.tiling},
                     options_);
}

void SimDevice::route(const moe_ascend::RoutingCall& c, Stream /*stream*/) {
  const char* op = "MoeRoutingTopK";
  const auto plan = plan_routing(soc_.platform, c.x.shape, c.w_gate.shape, c.options);
  require_shape(op, "expert_ids", c.expert_ids.shape, {plan.tiling.tokens, plan.tiling.top_k});
  require_shape(op, "weights", c.weights.shape, c.expert_ids.shape);
  const auto variant =
      find_variant(op, {&c.x, &c.w_gate, &c.expert_ids, &c.weights}, [&c](const KernelVariant& v) {
        return c.x.type == v.x && c.w_gate.type == v.x && c.expert_ids.type == Type::kInt32 &&
               c.weights.type == v.weights;
      });
  launch(plan,
         {input("x", c.x), input("w_gate", c.w_gate), output("expert_ids", c.expert_ids),
          output("weights", c.weights)},
         [&](uint8_t* workspace, uint8_t* tiling) {
           variant.routing(start_of(c.x), start_of(c.w_gate), start_of(c.expert_ids),
                           start_of(c.weights), workspace, tiling);
         });
}

void SimDevice::expert_ffn(const moe_ascend::FfnCall& c, Stream /*stream*/) {
  const char* op = "MoeExpertFfn";
  const auto plan = plan_expert_ffn(soc_.platform, c.x.shape, c.expert_ids.shape, c.weights.shape,
                                    c.expert_weights.shape, c.weight_input, schedule_);
  require_shape(op, "expert_out", c.expert_out.shape,
                {c.x.shape[0], plan.tiling.top_k, plan.tiling.hidden});
  const auto variant =
      find_variant(op, {&c.x, &c.expert_ids, &c.weights, &c.expert_weights, &c.expert_out},
                   [&c](const KernelVariant& v) {
                     return c.x.type == v.x && c.expert_ids.type == Type::kInt32 &&
                            c.weights.type == v.weights && c.expert_weights.type == v.x &&
                            c.expert_out.type == v.expert_out;
                   });
  launch(plan,
         {input("x", c.x), input("expert_ids", c.expert_ids), input("weights", c.weights),
          input("expert_weights", c.expert_weights), output("expert_out", c.expert_out)},
         [&](uint8_t* workspace, uint8_t* tiling) {
           variant.expert_ffn(start_of(c.x), start_of(c.expert_ids), start_of(c.weights),
                              start_of(c.expert_weights), start_of(c.expert_out), workspace,
                              tiling);
         });
}

void SimDevice::combine(const moe_ascend::CombineCall& c, Stream /*stream*/) {
  const char* op = "MoeCombine";
  const auto plan =
      plan_combine(soc_.platform, c.expert_out.shape, c.expert_ids.shape, c.weights.shape);
  require_shape(op, "y", c.y.shape, {plan.tiling.tokens, plan.tiling.hidden});
  const auto variant = find_variant(
      op, {&c.expert_out, &c.expert_ids, &c.weights, &c.y}, [&c](const KernelVariant& v) {
        return c.expert_out.type == v.expert_out && c.expert_ids.type == Type::kInt32 &&
               c.weights.type == v.weights && c.y.type == v.y;
      });
  launch(plan,
         {input("expert_out", c.expert_out), input("expert_ids", c.expert_ids),
          input("weights", c.weights), output("y", c.y)},
         [&](uint8_t* workspace, uint8_t* tiling) {
           variant.combine(start_of(c.expert_out), start_of(c.expert_ids), start_of(c.weights),
                           start_of(c.y), workspace, tiling);
         });
}

}  // namespace ascend_sim
