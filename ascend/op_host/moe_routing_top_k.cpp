#include "moe_op_common.h"

namespace moe_ascend {
namespace {

enum RoutingAttribute : uint8_t {
  kTopK,
  kScore,
  kRenormalize,
  kScale,
  kEpsilon,
  kTransposeGate,
  kWeightsDtype
};

void infer_routing_shapes(gert::InferShapeContext* context) {
  const Shape chosen = {input_dim(context, 0, 0), attribute<int64_t>(context, kTopK)};
  set_output_shape(context, 0, chosen);
  set_output_shape(context, 1, chosen);
}

void infer_routing_types(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, ge::DT_INT32);
  set_output_type(context, 1, kWeightsDtype);
}

void tile_routing(gert::TilingContext* context) {
  const auto score = attribute<int64_t>(context, kScore);
  if (score != 0 && score != 1) {
    throw std::invalid_argument("MoeRoutingTopK: score must be 0 (softmax) or 1 (sigmoid), got " +
                                std::to_string(score));
  }
  RoutingOptions options;
  options.top_k = attribute<int64_t>(context, kTopK);
  options.score = static_cast<Score>(score);
  options.renormalize = attribute<bool>(context, kRenormalize);
  options.scale = attribute<float>(context, kScale);
  options.epsilon = attribute<float>(context, kEpsilon);
  options.transpose_gate = attribute<bool>(context, kTransposeGate);
  const auto plan = plan_routing(platform_of(context), dims_of(context->GetInputShape(0)),
                                 dims_of(context->GetInputShape(1)), options);
  const Shape chosen = {plan.tiling.tokens, plan.tiling.top_k};
  require_shape("MoeRoutingTopK", "expert_ids", dims_of(context->GetOutputShape(0)), chosen);
  require_shape("MoeRoutingTopK", "weights", dims_of(context->GetOutputShape(1)), chosen);
  submit(context, plan);
}

}  // namespace
}  // namespace moe_ascend

namespace ops {

class MoeRoutingTopK : public OpDef {
 public:
  explicit MoeRoutingTopK(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    const ge::DataType f16 = ge::DT_FLOAT16, bf16 = ge::DT_BF16, f32 = ge::DT_FLOAT;
    describe_input(Input("x"), {f16, f16, bf16, bf16});
    describe_input(Input("w_gate"), {f16, f16, bf16, bf16});
    describe(Output("expert_ids"), std::vector<ge::DataType>(4, ge::DT_INT32));
    describe(Output("weights"), {f16, f32, bf16, f32});
    Attr("top_k").AttrType(OPTIONAL).Int(2);
    Attr("score").AttrType(OPTIONAL).Int(0);
    Attr("renormalize").AttrType(OPTIONAL).Bool(true);
    Attr("scale").AttrType(OPTIONAL).Float(1.0f);
    Attr("epsilon").AttrType(OPTIONAL).Float(0.0f);
    Attr("transpose_gate").AttrType(OPTIONAL).Bool(false);
    Attr("weights_dtype").AttrType(OPTIONAL).Int(kLikeInput);
    SetInferShape(guarded<gert::InferShapeContext, infer_routing_shapes>);
    SetInferDataType(guarded<gert::InferDataTypeContext, infer_routing_types>);
    AICore().SetTiling(guarded<gert::TilingContext, tile_routing>);
    AICore().AddConfig("ascend910b");
  }
};

OP_ADD(MoeRoutingTopK);

}  // namespace ops
