// Small kernels with one fault each. A kernel takes `faulty`: when it is true the emulator must
// report the fault, and when it is false the same kernel must run clean.
#pragma once

#include <array>

#include "emulator/launch.h"
#include "lib/matmul_intf.h"
#include "op_kernel/moe_common.h"
#include "tests/harness.h"

namespace ascend_test {

using namespace moe_ascend;
using ascend_sim::Rule;
using ascend_sim::TaskType;

constexpr int32_t kFloats = 1024;

struct Scene {
  bool faulty;
  TPipe& pipe;
  GlobalTensor<float> input;      // kFloats zeros
  GlobalTensor<half> halves;      // the same bytes
  GlobalTensor<int8_t> codes;     // the same bytes
  GlobalTensor<float> workspace;  // kFloats, unwritten
  GlobalTensor<int32_t> sums;     // the same bytes

  template <typename T = float>
  LocalTensor<T> fresh(int32_t count = 64) const {
    TBuf<TPosition::VECCALC> buffer;
    pipe.InitBuffer(buffer, count * kSizeOf<T>);
    return buffer.Get<T>();
  }

  template <typename T = float>
  LocalTensor<T> zeros(int32_t count = 64) const {
    const LocalTensor<T> tensor = fresh<T>(count);
    Duplicate(tensor, T{}, count);
    PipeBarrier<PIPE_ALL>();
    return tensor;
  }
};

// On one vector core, or on one Cube core and two vector cores.
inline void run_scene(TaskType type, void (*kernel)(const Scene&), bool faulty) {
  std::array<float, kFloats> input{};
  ascend_sim::Launch launch;
  launch.tensors = {{"input", input.data(), sizeof input, false}};
  launch.workspace_bytes = sizeof input;
  launch.entry = [&](GM_ADDR workspace, GM_ADDR /*tiling*/) {
    KERNEL_TASK_TYPE_DEFAULT(type);
    TPipe pipe;
    auto* address = reinterpret_cast<GM_ADDR>(input.data());
    kernel({faulty, pipe, global_tensor<float>(address), global_tensor<half>(address),
            global_tensor<int8_t>(address), global_tensor<float>(GetUserWorkspace(workspace)),
            global_tensor<int32_t>(GetUserWorkspace(workspace))});
  };
  run(ascend_sim::find_soc("910B1"), launch);
}

inline void expect_fault(Rule rule, const std::string& words, const std::function<void()>& launch) {
  try {
    launch();
  } catch (const ascend_sim::Fault& fault) {
    const std::string message = fault.what();
    expect(fault.rule() == rule && message.find(words) != std::string::npos,
           "the wrong fault: " + message);
    return;
  }
  expect(false, "the fault went unnoticed");
}

}  // namespace ascend_test

#define FAULTY_KERNEL(name, type, rule, words)                                               \
  static void name##_kernel(const Scene& s);                                                 \
  TEST(name) {                                                                               \
    run_scene(TaskType::type, name##_kernel, false);                                         \
    expect_fault(Rule::rule, words, [] { run_scene(TaskType::type, name##_kernel, true); }); \
  }                                                                                          \
  static void name##_kernel(const Scene& s)

#define VECTOR_FAULT(name, rule, words) FAULTY_KERNEL(name, kVectorOnly, rule, words)
#define MIXED_FAULT(name, rule, words) FAULTY_KERNEL(name, kMixed, rule, words)
