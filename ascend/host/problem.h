// A synthetic MoE layer.
#pragma once

#include <string>
#include <vector>

#include "host/array.h"

namespace moe_ascend {

struct Dimensions {
  int64_t tokens, hidden, width, experts, top_k;
};

// "small", "base", "qwen3-30b", or five numbers "T,H,I,E,K".
Dimensions parse_dimensions(const std::string& text);

// "f16", "bf16" or "int8".
Type parse_type(const std::string& text);

// How the device holds the experts.
enum class Holding : uint8_t {
  kStack,         // one [E, 3I, H] array, for MoeExpertFfn and the two operators beside it
  kApart,         // [E, I, H] twice, and [E, H, I]
  kFusedRows,     // [E, 2I, H] and [E, H, I], as in transformers
  kFusedColumns,  // [E, H, 2I] and [E, I, H], as in vllm-ascend
  kInterleaved,   // the same with gate and up in alternate columns, as in gpt-oss
};

enum Projection : uint8_t { kGateProjection, kUpProjection, kDownProjection, kProjections };

// Each is empty where the layer lacks it.
struct ProjectionVectors {
  std::vector<float> row_scales, bias;  // [E, out]
  std::vector<float> scale;             // [E]
};

// A weight is (code - zero point) * scale. Codes of 4 bits are unsigned, and 8 is their zero point
// unless they have their own.
struct Groups {
  int64_t bits = 0, size = 0;
  std::vector<uint16_t> scales;     // float16 [E, out, groups]
  std::vector<int8_t> zero_points;  // the same, or empty
  std::vector<int32_t> of_inputs;   // [E, in]: each one's group, or empty if they follow each other
};

struct Problem {
  Dimensions size{};
  Holding holding = Holding::kStack;
  Type type = Type::kFloat16;         // of x and the router
  Type matrix_type = Type::kFloat16;  // kUint8 for codes with Groups
  std::string format = "float16";     // its name, for reports
  bool in_fractals = false;           // kFusedColumns in the format NZ, whatever the holding
  Cores cores = Cores::kByTokens;
  Type weights_type = Type::kFloat16;
  Type expert_out_type = Type::kFloat16;
  Type y_type = Type::kFloat16;
  RoutingOptions routing;
  FfnOptions ffn;
  bool gated = true;
  bool weight_input = false;
  std::vector<uint16_t> x, w_gate;
  // [E, 3I, H] whatever the holding: gate, up and an [I, H] down. A code is the low byte.
  std::vector<uint16_t> expert_weights;
  std::vector<float> logit_bias, select_bias;
  ProjectionVectors vectors[kProjections];
  Groups groups[kProjections];

  bool has_groups() const { return matrix_type == Type::kUint8; }
  int64_t inputs_of(int projection) const {
    return projection == kDownProjection ? size.width : size.hidden;
  }
  double weight_deviation(int projection) const;
  int64_t outputs_of(int projection) const {
    return projection == kDownProjection ? size.hidden : size.width;
  }
};

// Seeded values, scaled so that the logits and y are of order 1. int8 goes with bfloat16 tokens.
Problem make_problem(const Dimensions& size, Type matrix_type, uint64_t seed = 1);

// A type's name, "int8-nz", or a format with groups. That goes with float16 tokens, and "-cube" or
// "-vector" after it chooses the cores.
Problem make_problem(const Dimensions& size, const std::string& format);

// Any holding but kStack runs on the operators that take float32 routing weights only.
void hold(Problem& problem, Holding holding);

// Seeded values from centre - reach to centre + reach.
std::vector<float> random_floats(int64_t count, float centre, float reach, uint64_t seed = 1);

// "plain" changes nothing; "deepseek" and "gpt-oss" give those models' options and holding.
void apply_style(Problem& problem, const std::string& style);

// The size of the experts that these ids name.
int64_t touched_weight_bytes(const Problem& problem, const std::vector<int32_t>& ids);

}  // namespace moe_ascend
