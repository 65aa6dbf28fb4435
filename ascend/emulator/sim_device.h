// The operators on the emulator. Device memory is host memory, and every call is synchronous.
#pragma once

#include "emulator/launch.h"
#include "host/device.h"

namespace ascend_sim {

class SimDevice final : public moe_ascend::Device {
 public:
  explicit SimDevice(Soc soc, LaunchOptions options = {})
      : soc_(std::move(soc)), options_(std::move(options)) {}

  const Soc& soc() const { return soc_; }
  void set_options(LaunchOptions options) { options_ = std::move(options); }
  void set_schedule(moe_ascend::Schedule schedule) { schedule_ = schedule; }
  const Report& last_report() const { return last_report_; }

  void* allocate(size_t bytes) override;
  void release(void* data) noexcept override;
  void upload(void* target, const void* source, size_t bytes, moe_ascend::Stream stream) override;
  void download(void* target, const void* source, size_t bytes, moe_ascend::Stream stream) override;
  void route(const moe_ascend::RoutingCall& call, moe_ascend::Stream stream) override;
  void expert_ffn(const moe_ascend::FfnCall& call, moe_ascend::Stream stream) override;
  void combine(const moe_ascend::CombineCall& call, moe_ascend::Stream stream) override;
  void synchronize(moe_ascend::Stream /*stream*/) override {}

 private:
  template <typename TilingData, typename Entry>
  void launch(const moe_ascend::Plan<TilingData>& plan, std::vector<TensorArgument> tensors,
              Entry entry);

  Soc soc_;
  LaunchOptions options_;
  moe_ascend::Schedule schedule_ = moe_ascend::Schedule::kBlocks;
  Report last_report_;
};

}  // namespace ascend_sim
