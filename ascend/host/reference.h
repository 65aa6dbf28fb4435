// The layer in plain float64 loops, and the distance of a result from it.
#pragma once

#include "host/problem.h"

namespace moe_ascend {

// How many tokens did not get their best experts, distinct and best first. Logits closer than
// float32 can tell apart may come in either order.
int64_t count_misrouted(const Problem& problem, const std::vector<int32_t>& ids);

// The routing weights of these ids.
std::vector<double> reference_weights(const Problem& problem, const std::vector<int32_t>& ids);

std::vector<double> reference_expert_out(const Problem& problem, const std::vector<int32_t>& ids,
                                         const std::vector<double>& weights);

std::vector<double> reference_y(const Problem& problem, const std::vector<double>& expert_out,
                                const std::vector<double>& weights);

struct Reference {
  std::vector<double> weights, expert_out, y;
};

// The three steps above in turn.
Reference reference_layer(const Problem& problem, const std::vector<int32_t>& ids);

struct Accuracy {
  double max_error;
  double mean_error;
  double cosine;
  double rms;  // of the reference

  // The bounds suit values of order 1. NaN fails them.
  bool passes() const { return max_error < 0.05 && mean_error < 0.01 && cosine > 0.999; }
  std::string text() const;
};

Accuracy measure_accuracy(const std::vector<double>& result, const std::vector<double>& reference);

// These print a line of a report, and return whether the check passed.
bool print_routing_check(const Problem& problem, const std::vector<int32_t>& ids);
bool print_accuracy(const char* name, const std::vector<double>& result,
                    const std::vector<double>& reference);

}  // namespace moe_ascend
