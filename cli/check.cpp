#include "check.h"

#include <fmt/core.h>
#include <moemesh/runtime.h>

#include <algorithm>
#include <cmath>

#include "progress.h"
#include "reference.h"
#include "synthetic.h"

namespace moemesh::cli {

namespace {

double rounding_error(DType dtype) {
  return dtype == DType::Float32 ? 2e-5 : dtype == DType::Float16 ? 1e-3 : 8e-3;
}

// A layer on a device has float16 scales for groups, whose weights it rounds to float16, and
// float32 scales for W8A8.
bool is_expanded(const Tensor& weight) {
  return weight.device() != Device{} && weight.storage().scale_dtype == DType::Float16;
}

}  // namespace

double promised_error(const LayerSpec& spec, DType x_dtype) {
  for (const Tensor& weight :
       {spec.experts.gate, spec.experts.up, spec.experts.down, spec.shared.gate, spec.shared.up,
        spec.shared.down, spec.latent_in, spec.latent_out}) {
    const bool is_fp8 = weight.dtype() == DType::FP8_E4M3 || weight.dtype() == DType::F8_E4M3;
    const bool meets_int8 = !is_float_format(weight.dtype()) && !is_fp8 && !is_expanded(weight);
    // Rounding to int8 costs 1 to 2% on Gaussian input, and twice that with outlying channels.
    if (meets_int8 && !exact_activations()) return 5e-2;
  }
  // A device computes in the dtype of its weights, whatever that of x.
  const Tensor& up = spec.experts.up;
  return std::max(
      rounding_error(x_dtype),
      up.device() == Device{} ? 0 : rounding_error(is_expanded(up) ? DType::Float16 : up.dtype()));
}

Check check_result(const LayerSpec& spec, const Tensor& x, const Tensor& ids, const Tensor& y,
                   double tolerance) {
  Check check;
  check.tolerance = tolerance;
  const Stopwatch clock;
  const int64_t hidden = spec.hidden_size();
  const std::vector<double> expected =
      reference_layer(spec, x.reshaped({x.numel() / hidden, hidden}), ids);
  check.reference_seconds = clock.seconds();

  const Tensor actual = y.to(DType::Float64).contiguous();
  double error_squares = 0;
  double expected_squares = 0;
  double actual_squares = 0;
  double products = 0;
  for (size_t at = 0; at < expected.size(); ++at) {
    const double value = actual.data<double>()[at];
    const double error = std::abs(value - expected[at]);
    if (error > check.max_error || std::isnan(error)) check.max_error = error;
    check.mean_error += error / static_cast<double>(expected.size());
    error_squares += error * error;
    expected_squares += expected[at] * expected[at];
    actual_squares += value * value;
    products += value * expected[at];
  }
  if (error_squares != 0) {
    check.relative_error = std::sqrt(error_squares / expected_squares);
    check.cosine = products / std::sqrt(expected_squares * actual_squares);
  }
  return check;
}

Json check_json(const Check& check) {
  return {{"passed", check.passed()},
          {"max_error", check.max_error},
          {"mean_error", check.mean_error},
          {"relative_error", check.relative_error},
          {"cosine", check.cosine},
          {"tolerance", check.tolerance},
          {"reference_ms", 1e3 * check.reference_seconds}};
}

void print_check(const Check& check) {
  print_field("reference", fmt::format("{:.3f} ms", 1e3 * check.reference_seconds));
  print_field("error", fmt::format("max {:.2e}, mean {:.2e}, cosine similarity {:.6f}",
                                   check.max_error, check.mean_error, check.cosine));
  print_field("check", fmt::format("{}: relative L2 error {:.2e}, tolerance {:.2g}",
                                   check.passed() ? "passed" : "FAILED", check.relative_error,
                                   check.tolerance));
}

}  // namespace moemesh::cli
