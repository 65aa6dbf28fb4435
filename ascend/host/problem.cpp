#include "host/problem.h"

#include <cmath>
#include <set>
#include <sstream>
#include <stdexcept>

namespace moe_ascend {
namespace {

// Uniform values of the given standard deviation.
void fill_random(uint16_t* values, int64_t count, Type type, double deviation, uint64_t& state) {
  constexpr size_t kLevels = 4096;
  std::vector<uint16_t> levels(kLevels);
  for (size_t i = 0; i < kLevels; ++i) {
    const double unit = (2 * static_cast<double>(i) + 1) / kLevels - 1;
    levels[i] =
        static_cast<uint16_t>(encode(type, static_cast<float>(unit * deviation * std::sqrt(3))));
  }
  uint64_t next = state;
  for (int64_t i = 0; i < count; ++i) {
    next = next * 6364136223846793005U + 1442695040888963407U;
    values[i] = levels[next >> 52U];
  }
  state = next;
}

}  // namespace

Dimensions parse_dimensions(const std::string& text) {
  if (text == "small") return {8, 64, 256, 4, 2};
  if (text == "base") return {128, 2048, 8192, 16, 2};
  if (text == "qwen3-30b") return {128, 2048, 768, 128, 8};
  Dimensions size{};
  std::istringstream fields(text + ",");
  bool valid = true;
  for (int64_t* value : {&size.tokens, &size.hidden, &size.width, &size.experts, &size.top_k}) {
    valid = valid && fields >> *value && fields.get() == ',' && *value > 0 && *value <= 65535;
  }
  if (valid && fields.peek() == EOF) return size;
  throw std::invalid_argument(
      "a shape is small, base, qwen3-30b or T,H,I,E,K with each from 1 to 65535; got '" + text +
      "'");
}

Type parse_type(const std::string& text) {
  if (text == "f16") return Type::kFloat16;
  if (text == "bf16") return Type::kBfloat16;
  throw std::invalid_argument("the dtype is f16 or bf16; got '" + text + "'");
}

int64_t touched_weight_bytes(const Dimensions& size, const std::vector<int32_t>& ids) {
  std::set<int32_t> touched(ids.begin(), ids.end());
  touched.erase(-1);
  return static_cast<int64_t>(touched.size() * sizeof(uint16_t)) * 3 * size.width * size.hidden;
}

Problem make_problem(const Dimensions& size, Type type, uint64_t seed) {
  constexpr double kDownGain = 2.0;  // SwiGLU and the weighted mean each shrink their input
  Problem problem;
  problem.size = size;
  problem.type = problem.weights_type = problem.expert_out_type = problem.y_type = type;
  problem.routing.top_k = size.top_k;
  const int64_t matrix = size.width * size.hidden;
  problem.x.resize(static_cast<size_t>(size.tokens * size.hidden));
  problem.w_gate.resize(static_cast<size_t>(size.hidden * size.experts));
  problem.expert_weights.resize(static_cast<size_t>(size.experts * 3 * matrix));

  const double per_input = 1 / std::sqrt(size.hidden);
  fill_random(problem.x.data(), size.tokens * size.hidden, type, 1, seed);
  fill_random(problem.w_gate.data(), size.hidden * size.experts, type, per_input, seed);
  for (int64_t expert = 0; expert < size.experts; ++expert) {
    uint16_t* gate = problem.expert_weights.data() + expert * 3 * matrix;
    fill_random(gate, 2 * matrix, type, per_input, seed);
    fill_random(gate + 2 * matrix, matrix, type, kDownGain / std::sqrt(size.width), seed);
  }
  return problem;
}

DeviceLayer::DeviceLayer(Device& device, const Problem& problem)
    : device_(device), routing_(problem.routing), weight_input_(problem.weight_input) {
  const auto [tokens, hidden, width, experts, top_k] = problem.size;
  x_ = make_array(problem.type, {tokens, hidden}, problem.x.data());
  w_gate_ = make_array(problem.type,
                       routing_.transpose_gate ? Shape{experts, hidden} : Shape{hidden, experts},
                       problem.w_gate.data());
  expert_weights_ =
      make_array(problem.type, {experts, 3 * width, hidden}, problem.expert_weights.data());
  ids_ = make_array(Type::kInt32, {tokens, top_k});
  weights_ = make_array(problem.weights_type, {tokens, top_k});
  expert_out_ = make_array(problem.expert_out_type, {tokens, top_k, hidden});
  y_ = make_array(problem.y_type, {tokens, hidden});
}

Array DeviceLayer::make_array(Type type, const Shape& shape, const void* values) {
  Array array{nullptr, type, shape};
  array.data = device_.allocate(array.bytes());
  memory_.emplace_back(array.data, [&device = device_](void* data) { device.release(data); });
  if (values != nullptr) device_.upload(array.data, values, array.bytes(), nullptr);
  return array;
}

void DeviceLayer::set_ids(const std::vector<int32_t>& ids) {
  require_shape("set_ids", "ids", {static_cast<int64_t>(ids.size())},
                {ids_.shape[0] * ids_.shape[1]});
  device_.upload(ids_.data, ids.data(), ids_.bytes(), nullptr);
}

std::vector<int32_t> DeviceLayer::ids() const {
  std::vector<int32_t> ids(ids_.bytes() / sizeof(int32_t));
  device_.download(ids.data(), ids_.data, ids_.bytes(), nullptr);
  return ids;
}

std::vector<double> DeviceLayer::values_of(const Array& array) const {
  const size_t size = size_of(array.type);
  std::vector<uint8_t> bytes(array.bytes());
  device_.download(bytes.data(), array.data, bytes.size(), nullptr);
  std::vector<double> values(bytes.size() / size);
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits = 0;  // hosts of these cards are little-endian
    std::memcpy(&bits, &bytes[i * size], size);
    values[i] = decode(array.type, bits);
  }
  return values;
}

}  // namespace moe_ascend
