// The emulator's stand-in for the vendor's header of this name.
#pragma once

#include "op_host/moe_plan.h"

namespace platform_ascendc {

enum class CoreMemType : uint8_t { UB, L1, L0_A, L0_B, L0_C };

class PlatformAscendC {
 public:
  explicit PlatformAscendC(const moe_ascend::Platform* platform) : platform_(platform) {}
  uint32_t GetCoreNumAic() const { return static_cast<uint32_t>(platform_->cube_cores); }
  uint32_t GetCoreNumAiv() const { return static_cast<uint32_t>(platform_->vector_cores); }
  uint32_t GetLibApiWorkSpaceSize() const { return 16U << 20U; }

  void GetCoreMemSize(CoreMemType memory, uint64_t& bytes) const {
    const uint64_t sizes[] = {platform_->ub, platform_->l1, platform_->l0a, platform_->l0b,
                              platform_->l0c};
    bytes = sizes[static_cast<size_t>(memory)];
  }

 private:
  const moe_ascend::Platform* platform_;
};

}  // namespace platform_ascendc
