// MoemeshFfn, and MoeExpertFfn, whose experts are one [E, 3I, H] array.
#include "moe_op_common.h"

namespace moe_ascend {
namespace {

// Each projection's row scales, bias and scale follow, gate's first.
enum FfnInput : uint8_t { kX, kExpertIds, kUp, kDown, kGate, kInputWeights, kFirstVector };
enum FfnAttribute : uint8_t {
  kExpertCount,
  kWidth,
  kStrides,
  kActivation,
  kAlpha,
  kClamp,
  kUpOffset,
  kFfnOutDtype
};
enum StackInput : uint8_t { kStackWeights = 2, kStack };
enum StackAttribute : uint8_t { kWeightInput, kStackOutDtype };

void infer_ffn_shapes(gert::InferShapeContext* context) {
  set_output_shape(
      context, 0,
      {input_dim(context, kX, 0), input_dim(context, kExpertIds, 1), input_dim(context, kX, 1)});
}

template <size_t out_dtype>
void infer_ffn_types(gert::InferDataTypeContext* context) {
  set_output_type(context, 0, out_dtype);
}

int64_t hidden_size(const gert::TilingContext* context) {
  const Shape x = dims_of(context->GetInputShape(kX));
  require_rank("x", x, 2);
  return x[1];
}

Plan<MoeExpertFfnTilingData> plan_experts(gert::TilingContext* context, const Experts& experts,
                                          const FfnOptions& options) {
  const Shape x = dims_of(context->GetInputShape(kX));
  auto plan = plan_expert_ffn(platform_of(context), x, dims_of(context->GetInputShape(kExpertIds)),
                              experts, options);
  MoeExpertFfnTilingData& t = plan.tiling;
  require_shape("expert_out", dims_of(context->GetOutputShape(0)), {x[0], t.top_k, t.hidden});
  t.x_type = element_of(context->GetInputDesc(kX));
  t.out_type = element_of(context->GetOutputDesc(0));
  t.id_words = words_of_id(context->GetInputDesc(kExpertIds));
  // All cores must start together, or two streams could each hold some and wait in SyncAll.
  context->SetScheduleMode(1);
  return plan;
}

// A strided array arrives as the flat run of memory that it spans. Returns whether it is given.
bool has_span(const gert::StorageShape* given, const std::string& name, const Matrices& array) {
  if (given == nullptr) return false;
  const Shape shape = dims_of(given);
  if (shape.size() != 1 || shape[0] < array.span()) {
    require_shape((name + ", for its strides,").c_str(), shape, {array.span()});
  }
  return true;
}

// The projections, in the order of their vectors and strides.
class Projection {
 public:
  Projection(const gert::TilingContext* context, size_t number, int64_t out, int64_t in)
      : context_(context), first_vector_(kFirstVector + 3 * number) {
    constexpr int64_t kLargestStride = int64_t(1) << 40;
    constexpr const char* kNames[] = {"gate", "up", "down"};
    name_ = kNames[number];
    const gert::TypedContinuousVector<int64_t>* all = context->GetAttrs()->GetListInt(kStrides);
    if (all == nullptr) throw std::invalid_argument("strides is missing");
    require_shape("strides", {static_cast<int64_t>(all->GetSize())},
                  {int64_t(3) * kStridesOfProjection});
    strides_ = all->GetData() + number * kStridesOfProjection;
    for (size_t i = 0; i < kStridesOfProjection; ++i) {
      in_range("a stride", strides_[i], 0, kLargestStride);
    }
    matrices_ = {attribute<int64_t>(context, kExpertCount),
                 out,
                 in,
                 strides_[kExpertStride],
                 strides_[kOutStride],
                 strides_[kInStride]};
  }

  const Matrices& matrices() const { return matrices_; }

  void complete(ProjectionTiling& tiling, const gert::StorageShape* given, Element type) const {
    const bool exists = has_span(given, name_, matrices_);
    tiling.row_scales_stride = strides_[kRowScalesStride];
    tiling.bias_stride = strides_[kBiasStride];
    tiling.has_bias = has_vectors(1, "_bias", tiling.bias_stride);
    tiling.has_scale =
        has_input(context_, first_vector_ + 2, (name_ + "_scale").c_str(), {matrices_.experts});
    if (has_vectors(0, "_row_scales", tiling.row_scales_stride) !=
        (exists && type == Element::kInt8)) {
      throw std::invalid_argument(name_ + "_row_scales must be given for int8, and only for that");
    }
    if (!exists && (tiling.has_bias || tiling.has_scale)) {
      throw std::invalid_argument("a bias or scale of gate needs a gate");
    }
  }

 private:
  bool has_vectors(size_t index, const char* suffix, int64_t stride) const {
    return has_span(context_->GetOptionalInputShape(first_vector_ + index), name_ + suffix,
                    {matrices_.experts, matrices_.out, 1, stride, 1, 0});
  }

  const gert::TilingContext* context_;
  size_t first_vector_;
  std::string name_;
  const int64_t* strides_;
  Matrices matrices_;
};

void tile_ffn(gert::TilingContext* context) {
  const int64_t hidden = hidden_size(context);
  const auto width = attribute<int64_t>(context, kWidth);
  const Projection gate(context, 0, width, hidden);
  const Projection up(context, 1, width, hidden);
  const Projection down(context, 2, hidden, width);
  const gert::StorageShape* gate_span = context->GetOptionalInputShape(kGate);
  const Element type = element_of(context->GetInputDesc(kUp));
  FfnOptions options;
  options.activation = choice(context, kActivation, "activation", Activation::kSitu);
  options.alpha = attribute<float>(context, kAlpha);
  options.clamp = attribute<float>(context, kClamp);
  options.up_offset = attribute<float>(context, kUpOffset);

  auto plan = plan_experts(
      context, {gate.matrices(), up.matrices(), down.matrices(), gate_span != nullptr, type},
      options);
  MoeExpertFfnTilingData& t = plan.tiling;
  gate.complete(t.gate, gate_span, type);
  up.complete(t.up, context->GetInputShape(kUp), type);
  down.complete(t.down, context->GetInputShape(kDown), type);
  t.weight_input = has_input(context, kInputWeights, "input_weights", {t.slots / t.top_k, t.top_k});
  t.weights_type = Element::kFloat32;
  t.bad_ids = BadIds::kGiveNan;
  submit(context, plan);
}

void tile_stack(gert::TilingContext* context) {
  const Shape stack = dims_of(context->GetInputShape(kStack));
  require_rank("expert_weights", stack, 3);
  const int64_t hidden = hidden_size(context);
  const int64_t width = stack[1] / 3;
  require_shape("expert_weights", stack, {stack[0], 3 * width, hidden});
  const Matrices up = {stack[0], width, hidden, 3 * width * hidden, hidden, 1};
  const Matrices down = {stack[0], hidden, width, up.expert_stride, 1, hidden};

  auto plan = plan_experts(context, {up, up, down, true, element_of(context->GetInputDesc(kStack))},
                           FfnOptions());
  MoeExpertFfnTilingData& t = plan.tiling;
  require_shape("weights", dims_of(context->GetInputShape(kStackWeights)),
                {t.slots / t.top_k, t.top_k});
  t.up.start = width * hidden;
  t.down.start = 2 * width * hidden;
  t.weight_input = attribute<bool>(context, kWeightInput);
  t.weights_type = element_of(context->GetInputDesc(kStackWeights));
  submit(context, plan);
}

}  // namespace
}  // namespace moe_ascend

namespace ops {

class MoemeshFfn : public OpDef {
 public:
  explicit MoemeshFfn(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    const Types matrices = twice({kF16, kF16, kBf16, kBf16, kI8, kI8, kI8, kI8, kI8});
    describe_input(Input("x"), twice({kF16, kF16, kBf16, kBf16, kF16, kF16, kBf16, kBf16, kF32}));
    describe_input(Input("expert_ids"), either_ids(matrices));
    describe_input(Input("up"), matrices);
    describe_input(Input("down"), matrices);
    describe_input(Input("gate"), matrices, OPTIONAL);
    for (const char* input :
         {"input_weights", "gate_row_scales", "gate_bias", "gate_scale", "up_row_scales", "up_bias",
          "up_scale", "down_row_scales", "down_bias", "down_scale"}) {
      describe_input(Input(input), all_of(kF32, matrices), OPTIONAL);
    }
    describe(Output("expert_out"), twice({kF16, kF32, kBf16, kF32, kF16, kF32, kBf16, kF32, kF32}));
    Attr("experts").AttrType(REQUIRED).Int();
    Attr("width").AttrType(REQUIRED).Int();
    Attr("strides").AttrType(REQUIRED).ListInt();
    Attr("activation").AttrType(OPTIONAL).Int(0);
    Attr("alpha").AttrType(OPTIONAL).Float(1.0f);
    Attr("clamp").AttrType(OPTIONAL).Float(0.0f);
    Attr("up_offset").AttrType(OPTIONAL).Float(0.0f);
    Attr("out_dtype").AttrType(OPTIONAL).Int(kLikeInput);
    set_steps<infer_ffn_shapes, infer_ffn_types<kFfnOutDtype>, tile_ffn>(*this);
  }
};

OP_ADD(MoemeshFfn);

class MoeExpertFfn : public OpDef {
 public:
  explicit MoeExpertFfn(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    const Types x = {kF16, kF16, kF16, kBf16, kBf16, kBf16};
    describe_input(Input("x"), x);
    describe_input(Input("expert_ids"), all_of(kI32, x));
    describe_input(Input("weights"), {kF16, kF32, kF32, kBf16, kF32, kF32});
    describe_input(Input("expert_weights"), x);
    describe(Output("expert_out"), {kF16, kF16, kF32, kBf16, kBf16, kF32});
    Attr("weight_input").AttrType(OPTIONAL).Bool(false);
    Attr("out_dtype").AttrType(OPTIONAL).Int(kLikeInput);
    set_steps<infer_ffn_shapes, infer_ffn_types<kStackOutDtype>, tile_stack>(*this);
  }
};

OP_ADD(MoeExpertFfn);

}  // namespace ops
