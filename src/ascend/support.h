// Which calls the Ascend operators can serve. Each function gives the reason for sending a call to
// the CPU, or nothing.
#pragma once

#include <string>

#include "moemesh/op_options.h"
#include "moemesh/tensor.h"

namespace moemesh::ascend {

std::string decline_routing(const Tensor& x, const Tensor& router, int64_t top_k,
                            const RoutingOptions& options);

std::string decline_ffn(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
                        const Tensor& down, const ExpertOptions& options);

std::string decline_combine(const Tensor& expert_out, const Tensor& ids, const Tensor& weights);

std::string decline_experts(const Tensor& x, const Tensor& ids, const Tensor& weights,
                            const Tensor& gate, const Tensor& up, const Tensor& down,
                            const ExpertOptions& options, bool weight_input);

std::string decline_matmul(const Tensor& x, const Tensor& y, bool transpose_x, bool transpose_y);

std::string decline_add(const Tensor& x, const Tensor& y);

}  // namespace moemesh::ascend
