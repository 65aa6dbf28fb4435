#include "moe_op_common.h"

namespace moe_ascend {
namespace {

enum MatmulAttribute : uint8_t { kTransposeW };

void infer_matmul_shapes(gert::InferShapeContext* context) {
  const size_t columns = attribute<bool>(context, kTransposeW) ? 0 : 1;
  set_output_shape(context, 0, {input_dim(context, 0, 0), input_dim(context, 1, columns)});
}

void infer_matmul_types(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, kF32);
}

void tile_matmul(gert::TilingContext* context) {
  const auto plan =
      plan_matmul(platform_of(context), dims_of(context->GetInputShape(0)),
                  dims_of(context->GetInputShape(1)), attribute<bool>(context, kTransposeW));
  require_shape("y", dims_of(context->GetOutputShape(0)), {plan.tiling.rows, plan.tiling.columns});
  submit(context, plan);
}

}  // namespace
}  // namespace moe_ascend

namespace ops {

class MoemeshMatmul : public OpDef {
 public:
  explicit MoemeshMatmul(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    describe_input(Input("x"), {kF16, kBf16});
    describe_input(Input("w"), {kF16, kBf16});
    describe(Output("y"), {kF32, kF32});
    Attr("transpose_w").AttrType(OPTIONAL).Bool(true);
    set_steps<infer_matmul_shapes, infer_matmul_types, tile_matmul>(*this);
  }
};

OP_ADD(MoemeshMatmul);

}  // namespace ops
