// A problem's arrays in a device's memory, and its run through the three operators.
#pragma once

#include "host/device_arrays.h"
#include "host/problem.h"

namespace moe_ascend {

class DeviceLayer : private DeviceArrays {
 public:
  DeviceLayer(Device& device, const Problem& problem);

  void route();
  void expert_ffn();
  void combine();
  void run_all();

  void set_x(const std::vector<uint16_t>& x);
  void set_ids(const std::vector<int32_t>& ids);
  std::vector<int32_t> ids() const;
  std::vector<double> weights() const { return values_of(routing_.weights); }
  std::vector<double> expert_out() const { return values_of(ffn_.expert_out); }
  std::vector<double> y() const { return values_of(y_); }

 private:
  Array optional_floats(const std::vector<float>& values);
  void upload_experts(const Problem& problem);
  ProjectionArrays<> upload_groups(const Problem& problem, int projection);

  bool weight_input_;
  Cores cores_;
  RouteCall<> routing_;
  FfnCall<> ffn_{};
  Array stack_;  // only for Holding::kStack
  Array y_;
};

}  // namespace moe_ascend
