// MoemeshFfn; MoemeshQuantFfn, which adds arguments for weights with a scale for each group; and
// MoeExpertFfn, whose experts are one [E, 3I, H] array.
#include "moe_op_common.h"

namespace moe_ascend {
namespace {

enum FfnInput : uint8_t {
  kX,
  kExpertIds,
  kUp,
  kDown,
  kGate,
  kInputWeights,
  kFirstVector,                        // each projection's scales, bias and scale, gate's first
  kFirstQuantInput = kFirstVector + 9  // the same for zero points and orders
};
enum FfnAttribute : uint8_t {
  kExpertCount,
  kWidth,
  kStrides,
  kActivation,
  kAlpha,
  kClamp,
  kUpOffset,
  kFfnOutDtype,
  kBits,
  kGroupSizes,
  kCores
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

int64_t listed(const gert::TilingContext* context, size_t attribute, const char* name, size_t count,
               size_t index) {
  const gert::TypedContinuousVector<int64_t>* all = context->GetAttrs()->GetListInt(attribute);
  if (all == nullptr) throw std::invalid_argument(std::string(name) + " is missing");
  require_shape(name, {static_cast<int64_t>(all->GetSize())}, {static_cast<int64_t>(count)});
  return all->GetData()[index];
}

enum class Scales : uint8_t { kOfRows, kOfGroups };

// The projections, in the order of their vectors and strides.
class Projection {
 public:
  Projection(const gert::TilingContext* context, size_t number, int64_t out, int64_t in,
             Scales scales)
      : context_(context), number_(number), in_(in) {
    constexpr const char* kNames[] = {"gate", "up", "down"};
    name_ = kNames[number];
    span_ = number == 0 ? context->GetOptionalInputShape(kGate)
                        : context->GetInputShape(number == 1 ? kUp : kDown);
    if (scales == Scales::kOfGroups && exists()) {
      format_ = {listed(context, kBits, "bits", 3, number),
                 listed(context, kGroupSizes, "group_sizes", 3, number), quant_input(0) != nullptr,
                 quant_input(1) != nullptr};
      in = bytes_of_codes(name_, in, format_.bits);
    }
    const bool is_fractal =
        given_stride(kOutStride) == kFractalStride && given_stride(kInStride) == kFractalStride;
    matrices_ = {attribute<int64_t>(context, kExpertCount),
                 out,
                 in,
                 stride(kExpertStride),
                 is_fractal ? kFractalStride : stride(kOutStride),
                 is_fractal ? kFractalStride : stride(kInStride)};
  }

  bool exists() const { return span_ != nullptr; }
  const Matrices& matrices() const { return matrices_; }
  const GroupFormat& format() const { return format_; }

  void complete(ProjectionTiling& tiling, Element type, Scales scales) const {
    has_span(span_, name_, matrices_);
    tiling.scales_stride = stride(kScalesStride);
    tiling.bias_stride = stride(kBiasStride);
    tiling.has_bias = has_rows(vector_input(1), "_bias", tiling.bias_stride, 1);
    tiling.has_scale = has_input(context_, kFirstVector + 3 * number_ + 2,
                                 (name_ + "_scale").c_str(), {matrices_.experts});
    if (!exists() && (tiling.has_bias || tiling.has_scale || vector_input(0) != nullptr)) {
      throw std::invalid_argument("a bias or scale of gate needs a gate");
    }
    if (scales == Scales::kOfGroups) return check_groups(tiling.scales_stride);
    if (has_rows(vector_input(0), "_row_scales", tiling.scales_stride, 1) !=
        (exists() && type == Element::kInt8)) {
      throw std::invalid_argument(name_ + "_row_scales must be given for int8, and only for that");
    }
  }

 private:
  int64_t given_stride(Stride which) const {
    return listed(context_, kStrides, "strides", size_t(3) * kStridesOfProjection,
                  number_ * kStridesOfProjection + which);
  }

  int64_t stride(Stride which) const {
    constexpr int64_t kLargestStride = int64_t(1) << 40;
    in_range("a stride", given_stride(which), 0, kLargestStride);
    return given_stride(which);
  }

  const gert::StorageShape* vector_input(size_t index) const {
    return context_->GetOptionalInputShape(kFirstVector + 3 * number_ + index);
  }

  const gert::StorageShape* quant_input(size_t index) const {
    return context_->GetOptionalInputShape(kFirstQuantInput + 2 * number_ + index);
  }

  // With `each` values for an output.
  bool has_rows(const gert::StorageShape* given, const char* suffix, int64_t expert_stride,
                int64_t each) const {
    return has_span(given, name_ + suffix,
                    {matrices_.experts, matrices_.out, each, expert_stride, each, 1});
  }

  void check_groups(int64_t expert_stride) const {
    if (!exists()) {
      if (quant_input(0) == nullptr && quant_input(1) == nullptr) return;
      throw std::invalid_argument("zero points or an order of gate need a gate");
    }
    const int64_t groups = divide_up(in_, format_.size);
    if (!has_rows(vector_input(0), "_group_scales", expert_stride, groups)) {
      throw std::invalid_argument(name_ + "_group_scales must be given");
    }
    has_rows(quant_input(0), "_zero_points", expert_stride, groups);
    if (!format_.has_order) return;
    require_shape((name_ + "_order").c_str(), dims_of(quant_input(1)), {matrices_.experts, in_});
  }

  const gert::TilingContext* context_;
  size_t number_;
  int64_t in_;
  std::string name_;
  const gert::StorageShape* span_;
  GroupFormat format_ = GroupFormat();
  Matrices matrices_;
};

template <Scales scales>
void tile_ffn(gert::TilingContext* context) {
  const int64_t hidden = hidden_size(context);
  const auto width = attribute<int64_t>(context, kWidth);
  const Projection gate(context, 0, width, hidden, scales);
  const Projection up(context, 1, width, hidden, scales);
  const Projection down(context, 2, hidden, width, scales);
  const bool in_groups = scales == Scales::kOfGroups;
  const Element type = in_groups ? Element::kFloat16 : element_of(context->GetInputDesc(kUp));
  const Quantization quantization = {
      gate.format(), up.format(), down.format(),
      in_groups ? choice(context, kCores, "cores", Cores::kVector) : Cores::kCube};
  FfnOptions options;
  options.activation = choice(context, kActivation, "activation", Activation::kSitu);
  options.alpha = attribute<float>(context, kAlpha);
  options.clamp = attribute<float>(context, kClamp);
  options.up_offset = attribute<float>(context, kUpOffset);

  auto plan = plan_experts(context,
                           {gate.matrices(), up.matrices(), down.matrices(), gate.exists(), type,
                            in_groups ? &quantization : nullptr},
                           options);
  MoeExpertFfnTilingData& t = plan.tiling;
  gate.complete(t.gate, type, scales);
  up.complete(t.up, type, scales);
  down.complete(t.down, type, scales);
  t.weight_input = has_input(context, kInputWeights, "input_weights", {t.slots / t.top_k, t.top_k});
  t.weights_type = Element::kFloat32;
  t.bad_ids = BadIds::kGiveNan;
  submit(context, plan);
}

void describe_ffn_attributes(ops::OpDef& op) {
  op.Attr("experts").AttrType(ops::REQUIRED).Int();
  op.Attr("width").AttrType(ops::REQUIRED).Int();
  op.Attr("strides").AttrType(ops::REQUIRED).ListInt();
  op.Attr("activation").AttrType(ops::OPTIONAL).Int(0);
  op.Attr("alpha").AttrType(ops::OPTIONAL).Float(1.0f);
  op.Attr("clamp").AttrType(ops::OPTIONAL).Float(0.0f);
  op.Attr("up_offset").AttrType(ops::OPTIONAL).Float(0.0f);
  op.Attr("out_dtype").AttrType(ops::OPTIONAL).Int(kLikeInput);
}

void tile_stack(gert::TilingContext* context) {
  const Shape stack = dims_of(context->GetInputShape(kStack));
  require_rank("expert_weights", stack, 3);
  const int64_t hidden = hidden_size(context);
  const int64_t width = stack[1] / 3;
  require_shape("expert_weights", stack, {stack[0], 3 * width, hidden});
  const Matrices up = {stack[0], width, hidden, 3 * width * hidden, hidden, 1};
  const Matrices down = {stack[0], hidden, width, up.expert_stride, 1, hidden};

  auto plan = plan_experts(context,
                           {up, up, down, true, element_of(context->GetInputDesc(kStack)), nullptr},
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
    describe_ffn_attributes(*this);
    set_steps<infer_ffn_shapes, infer_ffn_types<kFfnOutDtype>, tile_ffn<Scales::kOfRows>>(*this);
  }
};

OP_ADD(MoemeshFfn);

class MoemeshQuantFfn : public OpDef {
 public:
  explicit MoemeshQuantFfn(const char* name) : OpDef(name) {
    using namespace moe_ascend;
    const Types x = twice({kF16, kF16, kBf16, kBf16, kF32});
    const auto optional = [&](const char* input, ge::DataType type) {
      describe_input(Input(input), all_of(type, x), OPTIONAL);
    };
    describe_input(Input("x"), x);
    describe_input(Input("expert_ids"), either_ids(x));
    describe_input(Input("up"), all_of(kU8, x));
    describe_input(Input("down"), all_of(kU8, x));
    optional("gate", kU8);
    optional("input_weights", kF32);
    optional("gate_group_scales", kF16);
    optional("gate_bias", kF32);
    optional("gate_scale", kF32);
    optional("up_group_scales", kF16);
    optional("up_bias", kF32);
    optional("up_scale", kF32);
    optional("down_group_scales", kF16);
    optional("down_bias", kF32);
    optional("down_scale", kF32);
    optional("gate_zero_points", kI8);
    optional("gate_order", kI32);
    optional("up_zero_points", kI8);
    optional("up_order", kI32);
    optional("down_zero_points", kI8);
    optional("down_order", kI32);
    describe(Output("expert_out"), twice({kF16, kF32, kBf16, kF32, kF32}));
    describe_ffn_attributes(*this);
    Attr("bits").AttrType(OPTIONAL).ListInt({4, 4, 4});
    Attr("group_sizes").AttrType(OPTIONAL).ListInt({32, 32, 32});
    Attr("cores").AttrType(OPTIONAL).Int(0);
    set_steps<infer_ffn_shapes, infer_ffn_types<kFfnOutDtype>, tile_ffn<Scales::kOfGroups>>(*this);
  }
};

OP_ADD(MoemeshQuantFfn);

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
