// The dist_kernels of mean and its gradient. A dense kernel divides by the count of its own piece,
// so each rank's part is weighted by its share of the whole count.
#include <algorithm>

#include "api/dist_kernels.h"

namespace moemesh::api::dist_kernel {
namespace {

double share_of_count(const Tensor& piece, const Dims& whole, const std::vector<int64_t>& axis) {
  double share = 1;
  for (int dim = 0; dim < std::ssize(whole); ++dim) {
    const auto names_dim = [&](int64_t named) {
      return named == dim || named + std::ssize(whole) == dim;
    };
    if (!axis.empty() && std::none_of(axis.begin(), axis.end(), names_dim)) continue;
    if (whole[dim] == 0) return 1;
    share *= static_cast<double>(piece.size(dim)) / static_cast<double>(whole[dim]);
  }
  return share;
}

/// `values` is contiguous float32. Those of an empty share are NaN, and become 0.
void weigh(const Tensor& values, double share) {
  auto* first = values.data<float>();
  std::transform(first, first + values.numel(), first, [share](float value) {
    return share == 0 ? 0.0F : static_cast<float>(value * share);
  });
}

}  // namespace

void mean(const DistCall& call, const Tensor& x, const std::vector<int64_t>& axis, bool keepdim,
          const Tensor& out) {
  call.run(x, axis, keepdim, out);
  // A share below 1 makes the result Partial, whose terms are float32.
  if (const double share = share_of_count(x, call.whole_shape("x"), axis); share != 1)
    weigh(out, share);
}

void mean_grad(const DistCall& call, const Tensor& x, const Tensor& out_grad,
               const std::vector<int64_t>& axis, bool keepdim, const Tensor& x_grad) {
  const Tensor weighted = Tensor::empty(out_grad.shape(), DType::Float32);
  weighted.copy_from(out_grad);
  weigh(weighted, share_of_count(x_grad, call.whole_shape("x"), axis));
  call.run(x, weighted, axis, keepdim, x_grad);
}

}  // namespace moemesh::api::dist_kernel
