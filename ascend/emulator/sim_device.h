// The operators on the emulator. Device memory is host memory, and every call is synchronous.
#pragma once

#include "emulator/framework.h"
#include "host/device.h"

namespace ascend_sim {

enum class Schedule : uint8_t {
  kBlocks,
  kTaskPerExpert,  // with 16-token tiles: the baseline that the FFN is compared against
};

class SimDevice final : public moe_ascend::Device {
 public:
  explicit SimDevice(Soc soc, LaunchOptions options = {})
      : soc_(std::move(soc)), options_(std::move(options)) {}

  const Soc& soc() const { return soc_; }
  void set_options(LaunchOptions options) { options_ = std::move(options); }
  void set_schedule(Schedule schedule) { schedule_ = schedule; }
  const Report& last_report() const { return last_report_; }
  size_t last_workspace_bytes() const { return last_.workspace_bytes - last_.system_bytes; }

  template <typename TilingData>
  TilingData last_tiling() const {
    TilingData tiling{};
    std::memcpy(&tiling, last_.tiling.data(), std::min(sizeof tiling, last_.tiling.size()));
    return tiling;
  }

  void* allocate(size_t bytes) override;
  void release(void* data) noexcept override;
  void upload(void* target, const void* source, size_t bytes, moe_ascend::Stream stream) override;
  void download(void* target, const void* source, size_t bytes, moe_ascend::Stream stream) override;
  void copy(void* target, const void* source, size_t bytes, moe_ascend::Stream stream) override;
  void launch(const moe_ascend::Call& call, moe_ascend::Stream stream,
              const moe_ascend::LendWorkspace& lend) override;
  void synchronize(moe_ascend::Stream /*stream*/) override {}

 private:
  Soc soc_;
  LaunchOptions options_;
  Schedule schedule_ = Schedule::kBlocks;
  PreparedCall last_{};
  Report last_report_;
};

}  // namespace ascend_sim
