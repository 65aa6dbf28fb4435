// `run --check`: how far a result lies from the reference's.
#pragma once

#include <moemesh/layer.h>

#include "report.h"

namespace moemesh::cli {

struct Check {
  double max_error = 0;
  double mean_error = 0;
  double relative_error = 0;
  double cosine = 1;
  double tolerance = 0;
  double reference_seconds = 0;

  /// A NaN on either side fails.
  [[nodiscard]] bool passed() const { return relative_error <= tolerance; }
};

/// The relative L2 error that the dtypes allow. `spec` is a loaded layer's, as its device holds it.
double promised_error(const LayerSpec& spec, DType x_dtype);

/// Checks y, and the ids chosen on the way to it, against `spec` as its file holds it. All are on
/// the CPU.
Check check_result(const LayerSpec& spec, const Tensor& x, const Tensor& ids, const Tensor& y,
                   double tolerance);

Json check_json(const Check& check);
void print_check(const Check& check);

}  // namespace moemesh::cli
