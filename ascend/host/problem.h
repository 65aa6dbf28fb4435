// A synthetic MoE layer, and its run through the three operators of a device.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "host/device.h"

namespace moe_ascend {

struct Dimensions {
  int64_t tokens, hidden, width, experts, top_k;
};

// "small", "base", "qwen3-30b", or five numbers "T,H,I,E,K".
Dimensions parse_dimensions(const std::string& text);

// "f16" or "bf16".
Type parse_type(const std::string& text);

// The size of the experts that these ids name.
int64_t touched_weight_bytes(const Dimensions& size, const std::vector<int32_t>& ids);

struct Problem {
  Dimensions size{};
  Type type = Type::kFloat16;  // of x and the matrices
  Type weights_type = Type::kFloat16;
  Type expert_out_type = Type::kFloat16;
  Type y_type = Type::kFloat16;
  RoutingOptions routing;
  bool weight_input = false;
  std::vector<uint16_t> x, w_gate, expert_weights;
};

// Seeded values, scaled so that the logits and y are of order 1.
Problem make_problem(const Dimensions& size, Type type, uint64_t seed = 1);

// The problem's arrays in a device's memory.
class DeviceLayer {
 public:
  DeviceLayer(Device& device, const Problem& problem);

  void route() { device_.route({x_, w_gate_, ids_, weights_, routing_}, nullptr); }
  void expert_ffn() {
    device_.expert_ffn({x_, ids_, weights_, expert_weights_, expert_out_, weight_input_}, nullptr);
  }
  void combine() { device_.combine({expert_out_, ids_, weights_, y_}, nullptr); }

  void set_ids(const std::vector<int32_t>& ids);
  std::vector<int32_t> ids() const;
  std::vector<double> weights() const { return values_of(weights_); }
  std::vector<double> expert_out() const { return values_of(expert_out_); }
  std::vector<double> y() const { return values_of(y_); }

 private:
  Array make_array(Type type, const Shape& shape, const void* values = nullptr);
  std::vector<double> values_of(const Array& array) const;

  Device& device_;
  RoutingOptions routing_;
  bool weight_input_;
  std::vector<std::shared_ptr<void>> memory_;
  Array x_, w_gate_, expert_weights_, ids_, weights_, expert_out_, y_;
};

}  // namespace moe_ascend
