#include "emulator/sim_device.h"

#include <new>

namespace ascend_sim {

using moe_ascend::Stream;

constexpr std::align_val_t kAsOnACard{64};

void* SimDevice::allocate(size_t bytes) { return ::operator new(bytes, kAsOnACard); }

void SimDevice::release(void* data) noexcept { ::operator delete(data, kAsOnACard); }

void SimDevice::upload(void* target, const void* source, size_t bytes, Stream stream) {
  copy(target, source, bytes, stream);
}

void SimDevice::download(void* target, const void* source, size_t bytes, Stream stream) {
  copy(target, source, bytes, stream);
}

void SimDevice::copy(void* target, const void* source, size_t bytes, Stream /*stream*/) {
  if (bytes > 0) std::memcpy(target, source, bytes);
}

void SimDevice::launch(const moe_ascend::Call& call, Stream /*stream*/,
                       const moe_ascend::LendWorkspace& lend) {
  moe_ascend::spell_out(call, [this](const char* op, const auto&... arguments) {
    last_ = prepare(soc_, op, {Argument(arguments)...});
  });
  const bool is_ffn = std::holds_alternative<moe_ascend::FfnCall<>>(call) ||
                      std::holds_alternative<moe_ascend::QuantFfnCall<>>(call) ||
                      std::holds_alternative<moe_ascend::MoeExpertFfnCall>(call);
  if (is_ffn && schedule_ == Schedule::kTaskPerExpert) {
    auto tiling = last_tiling<MoeExpertFfnTilingData>();
    tiling.task_per_expert = true;
    tiling.tile_rows = 16;
    std::memcpy(last_.tiling.data(), &tiling, sizeof tiling);
  }
  last_report_ = execute(soc_, last_, lend ? lend(last_.workspace_bytes) : nullptr, options_);
}

}  // namespace ascend_sim
