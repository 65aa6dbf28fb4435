// Ways to edit a problem and to check its run, shared by the tests of the operators.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "emulator/sim_device.h"
#include "host/reference.h"
#include "tests/harness.h"

namespace ascend_test {

using namespace moe_ascend;
using ascend_sim::SimDevice;

inline constexpr Type kHalves[] = {Type::kFloat16, Type::kBfloat16};
inline constexpr Activation kActivations[] = {Activation::kSilu, Activation::kGeluTanh,
                                              Activation::kRelu2, Activation::kCappedSilu,
                                              Activation::kSitu};
inline constexpr Type kMatrixTypes[] = {Type::kFloat16, Type::kBfloat16, Type::kInt8};

// A 910B1 with fewer cores, so that a small problem gives each of them many blocks.
inline ascend_sim::Soc soc_with(int cube_cores) {
  ascend_sim::Soc soc = ascend_sim::find_soc("910B1");
  soc.platform.cube_cores = cube_cores;
  soc.platform.vector_cores = 2 * cube_cores;
  return soc;
}

inline void fill(const Problem& problem, std::vector<uint16_t>& values, int64_t first,
                 int64_t count, float value) {
  std::fill_n(values.begin() + first, count, static_cast<uint16_t>(encode(problem.type, value)));
}

inline void scale(const Problem& problem, std::vector<uint16_t>& values, int64_t first,
                  int64_t count, float factor) {
  std::for_each(values.begin() + first, values.begin() + first + count, [&](uint16_t& value) {
    value = static_cast<uint16_t>(encode(problem.type, factor * decode(problem.type, value)));
  });
}

inline Problem problem_held(Holding holding, const Dimensions& size, Type type, uint64_t seed = 1) {
  Problem problem = make_problem(size, type, seed);
  hold(problem, holding);
  return problem;
}

inline Problem problem_like(const std::string& style, const Dimensions& size, Type type) {
  Problem problem = make_problem(size, type);
  apply_style(problem, style);
  return problem;
}

inline void add_expert_scales(Problem& problem) {
  for (int i = 0; i < kProjections; ++i) {
    problem.vectors[i].scale = random_floats(problem.size.experts, 1, 0.5f, 7 + i);
  }
}

inline std::string text_of(const Problem& p) {
  std::string text = p.format;
  for (const int64_t n :
       {p.size.tokens, p.size.hidden, p.size.width, p.size.experts, p.size.top_k}) {
    text += " " + std::to_string(n);
  }
  return text + ", holding " + std::to_string(static_cast<int>(p.holding)) + ", cores " +
         std::to_string(static_cast<int>(p.cores));
}

// An operator's definition can give its reason only on stderr.
inline void expect_refusal(const std::string& words, const std::function<void()>& call) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  const int original = dup(STDERR_FILENO);
  std::string message;
  {
    const std::shared_ptr<void> restore(nullptr, [original](void* /*none*/) {
      dup2(original, STDERR_FILENO);
      close(original);
    });
    dup2(fileno(file.get()), STDERR_FILENO);
    message = rejection_of(call);
  }
  std::rewind(file.get());
  for (int letter = 0; (letter = std::fgetc(file.get())) != EOF;)
    message += static_cast<char>(letter);
  expect(message.find(words) != std::string::npos, "'" + message + "' lacks '" + words + "'");
}

inline void expect_close(const std::string& what, const std::vector<double>& result,
                         const Expected& expected) {
  const Accuracy accuracy = measure_accuracy(result, expected);
  expect(accuracy.passes(), what + ": " + accuracy.text());
}

inline void check_routing(DeviceLayer& layer, const Problem& problem) {
  layer.route();
  expect(count_misrouted(problem, layer.ids()) == 0, "misrouted: " + text_of(problem));
  expect_close("weights: " + text_of(problem), layer.weights(),
               reference_weights(problem, layer.ids()));
}

// `ids`, if any, replace the router's.
inline void check_layer(const ascend_sim::Soc& soc, const Problem& problem,
                        const std::vector<int32_t>& ids = {}) {
  SimDevice device(soc);
  DeviceLayer layer(device, problem);
  check_routing(layer, problem);
  if (!ids.empty()) layer.set_ids(ids);
  layer.expert_ffn();
  layer.combine();
  expect_close("expert_out: " + text_of(problem), layer.expert_out(),
               reference_expert_out(problem, layer.ids(), layer.weights()));
  expect_close("y: " + text_of(problem), layer.y(),
               reference_y(problem, layer.expert_out(), layer.weights()));
}

inline std::vector<double> run_layer(const ascend_sim::Soc& soc, const Problem& problem,
                                     int threads = 1) {
  ascend_sim::LaunchOptions options;
  options.threads = threads;
  SimDevice device(soc, options);
  DeviceLayer layer(device, problem);
  layer.run_all();
  return layer.y();
}

}  // namespace ascend_test
