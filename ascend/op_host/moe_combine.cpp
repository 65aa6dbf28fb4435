#include "moe_op_common.h"

namespace moe_ascend {
namespace {

enum CombineAttribute : uint8_t { kCombineOutDtype };

void infer_combine_shapes(gert::InferShapeContext* context) {
  set_output_shape(context, 0, {input_dim(context, 0, 0), input_dim(context, 0, 2)});
}

void infer_combine_types(gert::InferDataTypeContext* context) {
  set_output_type(context, 0, kCombineOutDtype);
}

void tile_combine(gert::TilingContext* context) {
  const auto plan =
      plan_combine(platform_of(context), dims_of(context->GetInputShape(0)),
                   dims_of(context->GetInputShape(1)), dims_of(context->GetInputShape(2)));
  require_shape("MoeCombine", "y", dims_of(context->GetOutputShape(0)),
                {plan.tiling.tokens, plan.tiling.hidden});
  submit(context, plan);
}

}  // namespace
}  // namespace moe_ascend

namespace ops {

class MoeCombine : public OpDef {
 public:
  explicit MoeCombine(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    const ge::DataType f16 = ge::DT_FLOAT16, bf16 = ge::DT_BF16, f32 = ge::DT_FLOAT;
    describe_input(Input("expert_out"), {f16, f16, f32, bf16, bf16, f32, f32});
    describe_input(Input("expert_ids"), std::vector<ge::DataType>(7, ge::DT_INT32));
    describe_input(Input("weights"), {f16, f32, f32, bf16, f32, f32, f32});
    describe(Output("y"), {f16, f16, f16, bf16, bf16, bf16, f32});
    Attr("out_dtype").AttrType(OPTIONAL).Int(kLikeInput);
    SetInferShape(guarded<gert::InferShapeContext, infer_combine_shapes>);
    SetInferDataType(guarded<gert::InferDataTypeContext, infer_combine_types>);
    AICore().SetTiling(guarded<gert::TilingContext, tile_combine>);
    AICore().AddConfig("ascend910b");
  }
};

OP_ADD(MoeCombine);

}  // namespace ops
