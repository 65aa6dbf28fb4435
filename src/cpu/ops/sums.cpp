// sum and mean, and their gradients.
#include <algorithm>

#include "core/registry.h"
#include "cpu/ops/evaluate.h"

namespace moemesh::cpu {
namespace {

/// A sum's result with the dims that it lacks, and how many values each of its own stands for.
struct Totals {
  Totals(const Dims& shape, const std::vector<int64_t>& axis, bool keepdim, Tensor result)
      : values(std::move(result)) {
    const int64_t ndim = std::ssize(shape);
    for (int dim = 0; dim < ndim; ++dim) {
      const auto names_dim = [&](int64_t named) { return named == dim || named + ndim == dim; };
      if (!axis.empty() && std::none_of(axis.begin(), axis.end(), names_dim)) continue;
      if (!keepdim) values = values.unsqueeze(dim);
      count *= static_cast<double>(shape[dim]);
    }
  }

  Tensor values;
  double count = 1;
};

template <bool Averages>
void plan_sum(Plan& plan, const Tensor& x, const std::vector<int64_t>& axis, bool keepdim,
              const Tensor& out) {
  const Totals totals(x.shape(), axis, keepdim, out);
  evaluate(plan, nullptr, {x}, x.shape(), totals.values, Averages ? totals.count : 1);
}

template <bool Averages>
void plan_sum_grad(Plan& plan, const Tensor& /*x*/, const Tensor& out_grad,
                   const std::vector<int64_t>& axis, bool keepdim, const Tensor& x_grad) {
  const Totals totals(x_grad.shape(), axis, keepdim, out_grad);
  evaluate(plan, nullptr, {totals.values}, x_grad.shape(), x_grad, Averages ? totals.count : 1);
}

const RegisterKernel<kernel::Sum> kSumKernel({.plan = plan_sum<false>});
const RegisterKernel<kernel::Mean> kMeanKernel({.plan = plan_sum<true>});
const RegisterKernel<kernel::SumGrad> kSumGradKernel({.plan = plan_sum_grad<false>});
const RegisterKernel<kernel::MeanGrad> kMeanGradKernel({.plan = plan_sum_grad<true>});

}  // namespace
}  // namespace moemesh::cpu
