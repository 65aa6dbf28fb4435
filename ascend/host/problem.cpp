#include "host/problem.h"

#include <cmath>
#include <numeric>
#include <set>
#include <sstream>
#include <stdexcept>

#include "host/group_formats.h"

namespace moe_ascend {
namespace {

constexpr size_t kLevels = 4096;
constexpr double kCodeDeviation = 73;  // of codes that are uniform from -127 to 127

size_t next_level(uint64_t& state) {
  state = state * 6364136223846793005U + 1442695040888963407U;
  return state >> 52U;
}

// From -1 to 1.
double unit_of(size_t level) { return (2 * static_cast<double>(level) + 1) / kLevels - 1; }

// Uniform values of the given standard deviation, or int8 codes.
void fill_random(uint16_t* values, int64_t count, Type type, double deviation, uint64_t& state) {
  std::vector<uint16_t> levels(kLevels);
  for (size_t i = 0; i < kLevels; ++i) {
    const auto value = static_cast<float>(unit_of(i) * deviation * std::sqrt(3));
    levels[i] = static_cast<uint16_t>(type == Type::kInt8 ? std::lrint(127 * unit_of(i))
                                                          : encode(type, value));
  }
  uint64_t next = state;
  for (int64_t i = 0; i < count; ++i) values[i] = levels[next_level(next)];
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
  if (text == "int8") return Type::kInt8;
  throw std::invalid_argument("there is no dtype '" + text + "' here");
}

double Problem::weight_deviation(int projection) const {
  constexpr double kDownGain = 2.0;  // SwiGLU and the weighted mean each shrink their input
  return (projection == kDownProjection ? kDownGain : 1) / std::sqrt(inputs_of(projection));
}

Problem make_problem(const Dimensions& size, Type matrix_type, uint64_t seed) {
  const Type type = matrix_type == Type::kInt8 ? Type::kBfloat16 : matrix_type;
  Problem problem;
  problem.size = size;
  problem.matrix_type = matrix_type;
  problem.format = name_of(matrix_type);
  problem.type = problem.weights_type = problem.expert_out_type = problem.y_type = type;
  problem.routing.top_k = size.top_k;
  const int64_t matrix = size.width * size.hidden;
  problem.x.resize(static_cast<size_t>(size.tokens * size.hidden));
  problem.w_gate.resize(static_cast<size_t>(size.hidden * size.experts));
  problem.expert_weights.resize(static_cast<size_t>(size.experts * 3 * matrix));

  const double per_input = problem.weight_deviation(kUpProjection);
  const double per_activation = problem.weight_deviation(kDownProjection);
  fill_random(problem.x.data(), size.tokens * size.hidden, type, 1, seed);
  fill_random(problem.w_gate.data(), size.hidden * size.experts, type, per_input, seed);
  for (int64_t expert = 0; expert < size.experts; ++expert) {
    uint16_t* gate = problem.expert_weights.data() + expert * 3 * matrix;
    fill_random(gate, 2 * matrix, matrix_type, per_input, seed);
    fill_random(gate + 2 * matrix, matrix, matrix_type, per_activation, seed);
  }
  if (matrix_type != Type::kInt8) return problem;

  hold(problem, Holding::kFusedRows);
  for (int i = 0; i < kProjections; ++i) {
    const auto usual = static_cast<float>(problem.weight_deviation(i) / kCodeDeviation);
    problem.vectors[i].row_scales =
        random_floats(size.experts * problem.outputs_of(i), usual, usual / 2, seed + i);
  }
  return problem;
}

Problem make_problem(const Dimensions& size, const std::string& format) {
  for (const auto& [suffix, cores] :
       {std::pair{"", Cores::kByTokens}, {"-cube", Cores::kCube}, {"-vector", Cores::kVector}}) {
    for (const char* name : kGroupFormats) {
      if (format != std::string(name) + suffix) continue;
      Problem problem = make_problem(size, Type::kFloat16);
      problem.format = format;
      problem.matrix_type = Type::kUint8;
      problem.cores = cores;
      hold(problem, Holding::kApart);
      for (int i = 0; i < kProjections; ++i) fill_groups(problem, i, name);
      return problem;
    }
  }
  if (format != "int8-nz") return make_problem(size, parse_type(format));
  Problem problem = make_problem(size, Type::kInt8);
  problem.format = format;
  problem.in_fractals = true;
  return problem;
}

void hold(Problem& problem, Holding holding) {
  problem.holding = holding;
  if (holding != Holding::kStack) problem.weights_type = Type::kFloat32;
}

std::vector<float> random_floats(int64_t count, float centre, float reach, uint64_t seed) {
  std::vector<float> values(static_cast<size_t>(count));
  for (float& value : values)
    value = centre + reach * static_cast<float>(unit_of(next_level(seed)));
  return values;
}

void apply_style(Problem& problem, const std::string& style) {
  const int64_t experts = problem.size.experts;
  RoutingOptions& routing = problem.routing;
  if (style == "deepseek") {
    hold(problem, Holding::kFusedColumns);
    routing.score = Score::kSigmoid;
    routing.scale = 2.5f;
    routing.groups = experts % 2 == 0 ? std::gcd(experts / 2, int64_t{8}) : 1;
    const int64_t group_size = experts / routing.groups;
    routing.top_groups = std::max(routing.groups / 2, (routing.top_k - 1) / group_size + 1);
    problem.select_bias = random_floats(experts, 0, 0.2f);
  } else if (style == "gpt-oss") {
    hold(problem, Holding::kInterleaved);
    problem.ffn = {Activation::kSilu, 1.702f, 2, 1};  // the real clamp of 7 would never act here
    problem.logit_bias = random_floats(experts, 0, 0.5f);
    for (int i = 0; i < kProjections; ++i) {
      problem.vectors[i].bias = random_floats(experts * problem.outputs_of(i), 0, 0.5f, 2 + i);
    }
  } else if (style != "plain") {
    throw std::invalid_argument("the layer is plain, deepseek or gpt-oss; got '" + style + "'");
  }
}

int64_t touched_weight_bytes(const Problem& problem, const std::vector<int32_t>& ids) {
  std::set<int32_t> touched(ids.begin(), ids.end());
  touched.erase(-1);
  int64_t each = 0;
  for (int i = problem.gated ? kGateProjection : kUpProjection; i < kProjections; ++i) {
    const Groups& groups = problem.groups[i];
    const auto bits =
        problem.has_groups() ? groups.bits : static_cast<int64_t>(8 * size_of(problem.matrix_type));
    each += problem.size.width * problem.size.hidden * bits / 8 +
            static_cast<int64_t>(2 * groups.scales.size() + groups.zero_points.size()) /
                problem.size.experts;
  }
  return static_cast<int64_t>(touched.size()) * each;
}

}  // namespace moe_ascend
