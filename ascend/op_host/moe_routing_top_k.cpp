// MoemeshRoute, and MoeRoutingTopK, which takes less.
#include "moe_op_common.h"

namespace moe_ascend {
namespace {

enum RoutingInput : uint8_t { kLogitBias = 2, kSelectBias };
enum RoutingAttribute : uint8_t {
  kTopK,
  kScore,
  kRenormalize,
  kScale,
  kEpsilon,
  kTransposeGate,
  kWeightsDtype,  // MoeRoutingTopK's last
  kGroups = kWeightsDtype,
  kTopGroups,
  kGroupScore
};

void infer_routing_shapes(gert::InferShapeContext* context) {
  const Shape chosen = {input_dim(context, 0, 0), attribute<int64_t>(context, kTopK)};
  set_output_shape(context, 0, chosen);
  set_output_shape(context, 1, chosen);
}

void infer_route_types(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, kI32);
  context->SetOutputDataType(1, kF32);
}

void infer_top_k_types(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, kI32);
  set_output_type(context, 1, kWeightsDtype);
}

// Adds the attributes that both operators have to `options`.
Plan<MoeRoutingTilingData> plan_choice(const gert::TilingContext* context, RoutingOptions options) {
  options.top_k = attribute<int64_t>(context, kTopK);
  options.score = choice(context, kScore, "score", Score::kSqrtSoftplus);
  options.renormalize = attribute<bool>(context, kRenormalize);
  options.scale = attribute<float>(context, kScale);
  options.epsilon = attribute<float>(context, kEpsilon);
  options.transpose_gate = attribute<bool>(context, kTransposeGate);
  auto plan = plan_routing(platform_of(context), dims_of(context->GetInputShape(0)),
                           dims_of(context->GetInputShape(1)), options);
  const Shape chosen = {plan.tiling.tokens, plan.tiling.top_k};
  require_shape("expert_ids", dims_of(context->GetOutputShape(0)), chosen);
  require_shape("weights", dims_of(context->GetOutputShape(1)), chosen);
  plan.tiling.weights_type = element_of(context->GetOutputDesc(1));
  return plan;
}

void tile_route(gert::TilingContext* context) {
  RoutingOptions options;
  options.groups = attribute<int64_t>(context, kGroups);
  options.top_groups = attribute<int64_t>(context, kTopGroups);
  options.group_score = choice(context, kGroupScore, "group_score", GroupScore::kMax);
  auto plan = plan_choice(context, options);
  MoeRoutingTilingData& t = plan.tiling;
  t.has_logit_bias = has_input(context, kLogitBias, "logit_bias", {t.experts});
  t.has_select_bias = has_input(context, kSelectBias, "select_bias", {t.experts});
  submit(context, plan);
}

void tile_top_k(gert::TilingContext* context) {
  submit(context, plan_choice(context, RoutingOptions()));
}

void describe_choice(ops::OpDef& op) {
  op.Attr("top_k").AttrType(ops::OPTIONAL).Int(2);
  op.Attr("score").AttrType(ops::OPTIONAL).Int(0);
  op.Attr("renormalize").AttrType(ops::OPTIONAL).Bool(true);
  op.Attr("scale").AttrType(ops::OPTIONAL).Float(1.0f);
  op.Attr("epsilon").AttrType(ops::OPTIONAL).Float(0.0f);
  op.Attr("transpose_gate").AttrType(ops::OPTIONAL).Bool(false);
}

}  // namespace
}  // namespace moe_ascend

namespace ops {

class MoemeshRoute : public OpDef {
 public:
  explicit MoemeshRoute(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    describe_input(Input("x"), {kF16, kBf16});
    describe_input(Input("w_gate"), {kF16, kBf16});
    describe_input(Input("logit_bias"), {kF32, kF32}, OPTIONAL);
    describe_input(Input("select_bias"), {kF32, kF32}, OPTIONAL);
    describe(Output("expert_ids"), {kI32, kI32});
    describe(Output("weights"), {kF32, kF32});
    describe_choice(*this);
    Attr("groups").AttrType(OPTIONAL).Int(1);
    Attr("top_groups").AttrType(OPTIONAL).Int(1);
    Attr("group_score").AttrType(OPTIONAL).Int(0);
    set_steps<infer_routing_shapes, infer_route_types, tile_route>(*this);
  }
};

OP_ADD(MoemeshRoute);

class MoeRoutingTopK : public OpDef {
 public:
  explicit MoeRoutingTopK(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    const Types x = {kF16, kF16, kBf16, kBf16};
    describe_input(Input("x"), x);
    describe_input(Input("w_gate"), x);
    describe(Output("expert_ids"), all_of(kI32, x));
    describe(Output("weights"), {kF16, kF32, kBf16, kF32});
    describe_choice(*this);
    Attr("weights_dtype").AttrType(OPTIONAL).Int(kLikeInput);
    set_steps<infer_routing_shapes, infer_top_k_types, tile_top_k>(*this);
  }
};

OP_ADD(MoeRoutingTopK);

}  // namespace ops
