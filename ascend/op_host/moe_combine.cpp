// MoemeshCombine, and MoeCombine, which takes less.
#include "moe_op_common.h"

namespace moe_ascend {
namespace {

enum CombineInput : uint8_t { kTerms, kTermIds, kTermWeights, kAddend };
enum CombineAttribute : uint8_t { kCombineOutDtype };

void infer_combine_shapes(gert::InferShapeContext* context) {
  set_output_shape(context, 0, {input_dim(context, kTerms, 0), input_dim(context, kTerms, 2)});
}

void infer_combine_types(gert::InferDataTypeContext* context) {
  set_output_type(context, 0, kCombineOutDtype);
}

Plan<MoeCombineTilingData> plan_terms(const gert::TilingContext* context) {
  auto plan = plan_combine(platform_of(context), dims_of(context->GetInputShape(kTerms)));
  MoeCombineTilingData& t = plan.tiling;
  require_shape("y", dims_of(context->GetOutputShape(0)), {t.tokens, t.hidden});
  t.terms_type = element_of(context->GetInputDesc(kTerms));
  t.y_type = element_of(context->GetOutputDesc(0));
  return plan;
}

void tile_moemesh_combine(gert::TilingContext* context) {
  auto plan = plan_terms(context);
  MoeCombineTilingData& t = plan.tiling;
  if (has_input(context, kTermIds, "expert_ids", {t.tokens, t.top_k})) {
    t.id_words = words_of_id(context->GetOptionalInputDesc(kTermIds));
  }
  t.has_weights = has_input(context, kTermWeights, "weights", {t.tokens, t.top_k});
  t.has_addend = has_input(context, kAddend, "addend", {t.tokens, t.hidden});
  t.weights_type = Element::kFloat32;
  t.bad_ids = BadIds::kGiveNan;
  submit(context, plan);
}

void tile_moe_combine(gert::TilingContext* context) {
  auto plan = plan_terms(context);
  MoeCombineTilingData& t = plan.tiling;
  require_shape("expert_ids", dims_of(context->GetInputShape(kTermIds)), {t.tokens, t.top_k});
  require_shape("weights", dims_of(context->GetInputShape(kTermWeights)), {t.tokens, t.top_k});
  t.id_words = 1;
  t.has_weights = true;
  t.weights_type = element_of(context->GetInputDesc(kTermWeights));
  submit(context, plan);
}

}  // namespace
}  // namespace moe_ascend

namespace ops {

class MoemeshCombine : public OpDef {
 public:
  explicit MoemeshCombine(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    const Types terms = twice({kF16, kF16, kF16, kBf16, kBf16, kBf16, kF32, kF32, kF32});
    describe_input(Input("terms"), terms);
    describe_input(Input("expert_ids"), either_ids(terms), OPTIONAL);
    describe_input(Input("weights"), all_of(kF32, terms), OPTIONAL);
    describe_input(Input("addend"), terms, OPTIONAL);
    describe(Output("y"), twice({kF16, kBf16, kF32, kF16, kBf16, kF32, kF16, kBf16, kF32}));
    Attr("out_dtype").AttrType(OPTIONAL).Int(kLikeInput);
    set_steps<infer_combine_shapes, infer_combine_types, tile_moemesh_combine>(*this);
  }
};

OP_ADD(MoemeshCombine);

class MoeCombine : public OpDef {
 public:
  explicit MoeCombine(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    const Types terms = {kF16, kF16, kF32, kBf16, kBf16, kF32, kF32};
    describe_input(Input("expert_out"), terms);
    describe_input(Input("expert_ids"), all_of(kI32, terms));
    describe_input(Input("weights"), {kF16, kF32, kF32, kBf16, kF32, kF32, kF32});
    describe(Output("y"), {kF16, kF16, kF16, kBf16, kBf16, kBf16, kF32});
    Attr("out_dtype").AttrType(OPTIONAL).Int(kLikeInput);
    set_steps<infer_combine_shapes, infer_combine_types, tile_moe_combine>(*this);
  }
};

OP_ADD(MoeCombine);

}  // namespace ops
