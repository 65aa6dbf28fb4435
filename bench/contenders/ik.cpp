#include "ggml_layer.h"

// The library exports this, but its header is not installed.
extern "C" void iqk_repack_tensor(ggml_tensor* tensor);

namespace bench {
namespace {

class IkLlama : public GgmlLayer {
 public:
  explicit IkLlama(const Problem& problem) : GgmlLayer(problem, ggml_backend_cpu_init()) {
    ggml_backend_cpu_set_n_threads(backend_, problem.threads);
    gate_ = load(problem.gate);
    up_ = load(problem.up);
    down_ = load(problem.down);
  }

  Facts describe() override {
    const std::map<std::string, int> built_with = {{"AVX2", ggml_cpu_has_avx2()},
                                                   {"FMA", ggml_cpu_has_fma()},
                                                   {"F16C", ggml_cpu_has_f16c()},
                                                   {"AVX_VNNI", ggml_cpu_has_avx_vnni()},
                                                   {"AVX512", ggml_cpu_has_avx512()},
                                                   {"AVX512_VNNI", ggml_cpu_has_avx512_vnni()},
                                                   {"AVX512_BF16", ggml_cpu_has_avx512_bf16()},
                                                   {"NEON", ggml_cpu_has_neon()},
                                                   {"MATMUL_INT8", ggml_cpu_has_matmul_int8()}};
    std::string features;
    for (const auto& [name, present] : built_with) {
      if (present != 0) features.append(features.empty() ? "" : ",").append(name);
    }
    return {{"version", "unknown"}, {"features", features}, {"layout", ggml_type_name(up_->type)}};
  }

 private:
  ggml_tensor* load(const PooledWeight& weight) {
    ggml_tensor* tensor = declare(weight);
    allocate(tensor, ggml_backend_cpu_buffer_type());
    weight.write_to(tensor->data);
    // Its only repacking of f16 rounds the values to bf16, which would be another problem.
    if (problem_.repack && tensor->type != GGML_TYPE_F16) iqk_repack_tensor(tensor);
    return tensor;
  }

  ggml_tensor* top_k(ggml_context* context, ggml_tensor* scores) override {
    return ggml_top_k(context, scores, problem_.top_k);
  }

  ggml_tensor* experts(ggml_context* context, ggml_tensor* x, ggml_tensor* ids,
                       ggml_tensor* weights) override {
    auto* inner = ggml_moe_up_gate(context, up_, gate_, x, ids, GGML_UNARY_OP_SILU);
    return ggml_mul_multi_add(context, ggml_mul_mat_id(context, down_, inner, ids), weights);
  }
};

}  // namespace

std::unique_ptr<Contender> make_contender(const Problem& problem) {
  return std::make_unique<IkLlama>(problem);
}

}  // namespace bench
