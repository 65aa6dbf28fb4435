#include "host/device_layer.h"

#include <array>
#include <stdexcept>

#include "host/group_formats.h"
#include "op_host/moe_layout.h"

namespace moe_ascend {
namespace {

// Where a projection lies among an expert's 3 I H values, and its strides along I and along H.
struct Place {
  int64_t first, along_width, along_hidden;
};

std::array<Place, kProjections> places_in(Holding holding, int64_t width, int64_t hidden) {
  const int64_t matrix = width * hidden;
  const Place down_by_row{2 * matrix, 1, width};
  const Place down_by_column{2 * matrix, hidden, 1};
  if (holding == Holding::kFusedColumns) {
    return {{{0, 1, 2 * width}, {width, 1, 2 * width}, down_by_column}};
  }
  if (holding == Holding::kInterleaved) {
    return {{{0, 2, 2 * width}, {1, 2, 2 * width}, down_by_column}};
  }
  if (holding == Holding::kApart) return {{{matrix, hidden, 1}, {0, hidden, 1}, down_by_row}};
  return {{{0, hidden, 1}, {matrix, hidden, 1}, down_by_row}};
}

template <typename Value>
std::vector<Value> arranged(const uint16_t* stacked, const std::array<Place, kProjections>& places,
                            const Dimensions& size) {
  std::vector<Value> values(static_cast<size_t>(3 * size.width * size.hidden));
  for (const Place& place : places) {
    for (int64_t i = 0; i < size.width; ++i) {
      Value* target = values.data() + place.first + i * place.along_width;
      for (int64_t h = 0; h < size.hidden; ++h) {
        target[h * place.along_hidden] = static_cast<Value>(*stacked++);
      }
    }
  }
  return values;
}

// One expert of kFusedColumns, with each of its two matrices in strips of columns.
std::vector<uint8_t> in_fractals(const std::vector<uint8_t>& by_column, const Dimensions& size) {
  std::vector<uint8_t> strips;
  auto matrix = by_column.begin();
  for (const auto& [rows, columns] :
       {std::pair{size.hidden, 2 * size.width}, {size.width, size.hidden}}) {
    for (int64_t column = 0; column < columns; column += kStripColumns) {
      for (int64_t row = 0; row < rows; ++row) {
        const auto first = matrix + row * columns + column;
        strips.insert(strips.end(), first,
                      first + std::min<int64_t>(kStripColumns, columns - column));
      }
    }
    matrix += rows * columns;
  }
  return strips;
}

Array advanced(Array array, int64_t elements) {
  array.data =
      static_cast<uint8_t*>(array.data) + elements * static_cast<int64_t>(size_of(array.type));
  return array;
}

}  // namespace

DeviceLayer::DeviceLayer(Device& device, const Problem& problem)
    : DeviceArrays(device), weight_input_(problem.weight_input), cores_(problem.cores) {
  const auto [tokens, hidden, width, experts, top_k] = problem.size;
  const Shape router =
      problem.routing.transpose_gate ? Shape{experts, hidden} : Shape{hidden, experts};
  routing_ = {make_array(problem.type, {tokens, hidden}, problem.x.data()),
              make_array(problem.type, router, problem.w_gate.data()),
              optional_floats(problem.logit_bias),
              optional_floats(problem.select_bias),
              problem.routing,
              make_array(Type::kInt32, {tokens, top_k}),
              make_array(problem.weights_type, {tokens, top_k})};
  ffn_.x = routing_.x;
  ffn_.expert_ids = routing_.expert_ids;
  if (weight_input_) ffn_.input_weights = routing_.weights;
  ffn_.experts = experts;
  ffn_.width = width;
  ffn_.options = problem.ffn;
  ffn_.expert_out = make_array(problem.expert_out_type, {tokens, top_k, hidden});
  y_ = make_array(problem.y_type, {tokens, hidden});
  if (problem.holding == Holding::kStack) {
    stack_ = make_array(problem.type, {experts, 3 * width, hidden}, problem.expert_weights.data());
  } else if (problem.has_groups()) {
    if (problem.gated) ffn_.gate = upload_groups(problem, kGateProjection);
    ffn_.up = upload_groups(problem, kUpProjection);
    ffn_.down = upload_groups(problem, kDownProjection);
  } else {
    upload_experts(problem);
  }
}

// All three share one allocation, so each has the stride of a whole expert.
void DeviceLayer::upload_experts(const Problem& problem) {
  const Dimensions& size = problem.size;
  const int64_t each = 3 * size.width * size.hidden;
  const auto places = places_in(problem.in_fractals ? Holding::kFusedColumns : problem.holding,
                                size.width, size.hidden);
  const Array all = make_array(problem.matrix_type, {size.experts * each});
  for (int64_t expert = 0; expert < size.experts; ++expert) {
    const auto send = [&](const auto& values) {
      device_.upload(advanced(all, expert * each).data, values.data(),
                     values.size() * sizeof values[0], nullptr);
    };
    const uint16_t* stacked = problem.expert_weights.data() + expert * each;
    if (problem.in_fractals) {
      send(in_fractals(arranged<uint8_t>(stacked, places, size), size));
    } else if (all.type == Type::kInt8) {
      send(arranged<uint8_t>(stacked, places, size));
    } else {
      send(arranged<uint16_t>(stacked, places, size));
    }
  }

  ProjectionArrays<>* const projections[] = {&ffn_.gate, &ffn_.up, &ffn_.down};
  for (int i = problem.gated ? kGateProjection : kUpProjection; i < kProjections; ++i) {
    const auto [first, along_width, along_hidden] =
        problem.in_fractals ? Place{i * each / 3, kFractalStride, kFractalStride}
                            : places[static_cast<size_t>(i)];
    const Matrices m =
        i == kDownProjection
            ? Matrices{size.experts, size.hidden, size.width, each, along_hidden, along_width}
            : Matrices{size.experts, size.width, size.hidden, each, along_width, along_hidden};
    const ProjectionVectors& vectors = problem.vectors[i];
    *projections[i] = {advanced({all.data, all.type, {m.span()}}, first),
                       optional_floats(vectors.row_scales),
                       optional_floats(vectors.bias),
                       optional_floats(vectors.scale),
                       {each, m.out_stride, m.in_stride, m.out, m.out}};
  }
}

ProjectionArrays<> DeviceLayer::upload_groups(const Problem& problem, int projection) {
  const auto flat = [this](Type type, const auto& values) {
    if (values.empty()) return Array();
    return make_array(type, {static_cast<int64_t>(values.size())}, values.data());
  };
  const Groups& groups = problem.groups[projection];
  const StoredCodes codes = stored_codes(problem, projection);
  const int64_t experts = problem.size.experts;
  const int64_t outputs = problem.outputs_of(projection);
  const int64_t inputs = problem.inputs_of(projection);
  const int64_t row_bytes = inputs * groups.bits / 8;
  const auto scales = static_cast<int64_t>(groups.scales.size()) / experts;
  return {flat(Type::kUint8, codes.bytes),
          flat(Type::kFloat16, groups.scales),
          optional_floats(problem.vectors[projection].bias),
          optional_floats(problem.vectors[projection].scale),
          {outputs * row_bytes, row_bytes, 1, scales, outputs},
          flat(Type::kInt8, groups.zero_points),
          codes.order.empty() ? Array()
                              : make_array(Type::kInt32, {experts, inputs}, codes.order.data()),
          groups.bits,
          groups.size};
}

void DeviceLayer::route() {
  const RouteCall<>& c = routing_;
  const MoeRoutingTopKCall plain{c.x, c.w_gate, c.options, c.expert_ids, c.weights};
  device_.launch(stack_.defined() ? Call(plain) : Call(c), nullptr, {});
}

void DeviceLayer::expert_ffn() {
  if (ffn_.up.bits != 0) return device_.launch(QuantFfnCall<>{ffn_, cores_}, nullptr, {});
  const MoeExpertFfnCall stacked{ffn_.x, ffn_.expert_ids, routing_.weights,
                                 stack_, weight_input_,   ffn_.expert_out};
  device_.launch(stack_.defined() ? Call(stacked) : Call(ffn_), nullptr, {});
}

void DeviceLayer::combine() {
  const CombineCall<> c{ffn_.expert_out, ffn_.expert_ids, routing_.weights, {}, y_};
  const MoeCombineCall plain{c.terms, c.expert_ids, c.weights, c.y};
  device_.launch(stack_.defined() ? Call(plain) : Call(c), nullptr, {});
}

void DeviceLayer::run_all() {
  route();
  expert_ffn();
  combine();
}

Array DeviceLayer::optional_floats(const std::vector<float>& values) {
  if (values.empty()) return {};
  return make_array(Type::kFloat32, {static_cast<int64_t>(values.size())}, values.data());
}

void DeviceLayer::set_x(const std::vector<uint16_t>& x) {
  if (x.size() * sizeof x[0] != ffn_.x.bytes()) throw std::logic_error("x has another size");
  device_.upload(ffn_.x.data, x.data(), ffn_.x.bytes(), nullptr);
}

void DeviceLayer::set_ids(const std::vector<int32_t>& ids) {
  const Array& target = ffn_.expert_ids;
  if (ids.size() * sizeof ids[0] != target.bytes()) throw std::logic_error("ids has another size");
  device_.upload(target.data, ids.data(), target.bytes(), nullptr);
}

std::vector<int32_t> DeviceLayer::ids() const {
  std::vector<int32_t> ids(ffn_.expert_ids.bytes() / sizeof(int32_t));
  device_.download(ids.data(), ffn_.expert_ids.data, ffn_.expert_ids.bytes(), nullptr);
  return ids;
}

}  // namespace moe_ascend
