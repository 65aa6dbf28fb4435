#include "moe_op_common.h"

namespace moe_ascend {
namespace {

enum FfnAttribute : uint8_t { kWeightInput, kFfnOutDtype };

void infer_ffn_shapes(gert::InferShapeContext* context) {
  set_output_shape(context, 0,
                   {input_dim(context, 0, 0), input_dim(context, 1, 1), input_dim(context, 0, 1)});
}

void infer_ffn_types(gert::InferDataTypeContext* context) {
  set_output_type(context, 0, kFfnOutDtype);
}

void tile_ffn(gert::TilingContext* context) {
  const Shape x = dims_of(context->GetInputShape(0));
  const auto plan =
      plan_expert_ffn(platform_of(context), x, dims_of(context->GetInputShape(1)),
                      dims_of(context->GetInputShape(2)), dims_of(context->GetInputShape(3)),
                      attribute<bool>(context, kWeightInput));
  require_shape("MoeExpertFfn", "expert_out", dims_of(context->GetOutputShape(0)),
                {x[0], plan.tiling.top_k, plan.tiling.hidden});
  submit(context, plan);
  // All cores must start together, or two streams could each hold some and wait in SyncAll.
  context->SetScheduleMode(1);
}

}  // namespace
}  // namespace moe_ascend

namespace ops {

class MoeExpertFfn : public OpDef {
 public:
  explicit MoeExpertFfn(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    const ge::DataType f16 = ge::DT_FLOAT16, bf16 = ge::DT_BF16, f32 = ge::DT_FLOAT;
    describe_input(Input("x"), {f16, f16, f16, bf16, bf16, bf16});
    describe_input(Input("expert_ids"), std::vector<ge::DataType>(6, ge::DT_INT32));
    describe_input(Input("weights"), {f16, f32, f32, bf16, f32, f32});
    describe_input(Input("expert_weights"), {f16, f16, f16, bf16, bf16, bf16});
    describe(Output("expert_out"), {f16, f16, f32, bf16, bf16, f32});
    Attr("weight_input").AttrType(OPTIONAL).Bool(false);
    Attr("out_dtype").AttrType(OPTIONAL).Int(kLikeInput);
    SetInferShape(guarded<gert::InferShapeContext, infer_ffn_shapes>);
    SetInferDataType(guarded<gert::InferDataTypeContext, infer_ffn_types>);
    AICore().SetTiling(guarded<gert::TilingContext, tile_ffn>);
    AICore().AddConfig("ascend910b");
  }
};

OP_ADD(MoeExpertFfn);

}  // namespace ops
