#include <moemesh/moemesh.h>

#include <chrono>

#include "contender.h"

namespace bench {
namespace {

using moemesh::DType;
using moemesh::Tensor;

moemesh::Context context_for(const Problem& problem) {
  return moemesh::Context({.exact_activations = problem.options.contains("exact")});
}

class Moemesh : public Contender {
 public:
  explicit Moemesh(const Problem& problem)
      : problem_(problem),
        scope_(context_for(problem)),
        format_(moemesh::parse_dtype(problem.format)),
        // The peers round activations to bfloat16 for bfloat16 weights too.
        x_dtype_(format_ == DType::BFloat16 ? DType::BFloat16 : DType::Float32) {
    moemesh::set_num_threads(problem.threads);
    router_ = prepared(
        Tensor::view(problem.router.data(), {problem.experts, problem.hidden}, DType::Float32));
    gate_ = load(problem.gate);
    up_ = load(problem.up);
    down_ = load(problem.down);
  }

  Facts describe() override {
    Facts facts = {{"version", moemesh::version()}};
    for (const auto& kernel : moemesh::cpu_info().kernels) {
      if (kernel.format == format_) facts["features"] = kernel.isa;
    }
    if (problem_.repack) {
      facts["pack_bytes_per_second"] = std::to_string(packed_bytes_ / pack_time_.count());
    }
    return facts;
  }

  Facts roofline() override {
    const moemesh::Roofline limits = moemesh::measure_roofline(format_, x_dtype_);
    return {{"bytes_per_second", std::to_string(limits.bytes_per_second)},
            {"ops_per_second", std::to_string(limits.ops_per_second)}};
  }

  void set_input(const float* x, int64_t tokens) override {
    x_ = Tensor::view(x, {tokens, problem_.hidden}, DType::Float32).to(x_dtype_).clone();
    y_ = {};
  }

  void run() override {
    const auto [ids, weights] = moemesh::moe_routing_topk(x_, router_, problem_.top_k);
    y_ = moemesh::moe_experts(x_, ids, weights, gate_, up_, down_);
  }

  void get_output(float* y) override { Tensor::view(y, y_.shape(), DType::Float32).copy_from(y_); }

 private:
  Tensor load(const PooledWeight& weight) {
    const auto memory = weight.expand();
    return prepared(Tensor::view(memory.get(), {problem_.experts, weight.rows, weight.cols},
                                 format_, {}, memory));
  }

  Tensor prepared(const Tensor& weight) {
    if (!problem_.repack) return weight;
    const auto start = std::chrono::steady_clock::now();
    const auto layout =
        problem_.options.contains("fast") ? moemesh::Layout::Fast : moemesh::Layout::Packed;
    Tensor packed = moemesh::pack(weight, {.layout = layout});
    pack_time_ += std::chrono::steady_clock::now() - start;
    packed_bytes_ += static_cast<double>(weight.nbytes());
    return packed;
  }

  const Problem& problem_;
  moemesh::ContextScope scope_;
  DType format_;
  DType x_dtype_;
  std::chrono::duration<double> pack_time_{};
  double packed_bytes_ = 0;
  Tensor router_, gate_, up_, down_, x_, y_;
};

}  // namespace

std::unique_ptr<Contender> make_contender(const Problem& problem) {
  return std::make_unique<Moemesh>(problem);
}

}  // namespace bench
