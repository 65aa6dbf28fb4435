#pragma once

#include <string_view>

#include "moemesh/export.h"

namespace moemesh {

/// What estimates assume of each rank, and of its link to the others.
struct Machine {
  double flops = 1e11;      ///< That the kernels sustain in a second; a multiply-add counts 2.
  double bandwidth = 2e10;  ///< Bytes that it can read from memory in a second.
  double link = 5e9;        ///< Bytes that it can send in a second.
  double latency = 0;       ///< Seconds for a message, one way.
};

/// Seconds, by what they are spent waiting for.
struct MOEMESH_API Estimate {
  double compute = 0;
  double memory = 0;
  double link = 0;
  double latency = 0;

  [[nodiscard]] double seconds() const { return compute + memory + link + latency; }
  /// The name of the largest part.
  [[nodiscard]] std::string_view bound() const;
  Estimate& operator+=(const Estimate& other);
  Estimate operator*(double times) const {
    return {times * compute, times * memory, times * link, times * latency};
  }
};

}  // namespace moemesh
