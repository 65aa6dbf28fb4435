#include <ggml-cpu.h>

#include <cstdio>

#include "ggml_layer.h"

namespace bench {
namespace {

template <class Function>
Function cpu_extension(const char* name) {
  return reinterpret_cast<Function>(
      ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), name));
}

class Ggml : public GgmlLayer {
 public:
  explicit Ggml(const Problem& problem) : GgmlLayer(problem, ggml_backend_cpu_init()) {
    ggml_threadpool_params pool = ggml_threadpool_params_default(problem.threads);
    ggml_backend_cpu_set_n_threads(backend_, problem.threads);
    ggml_backend_cpu_set_threadpool(backend_, ggml_threadpool_new(&pool));
    gate_ = load(problem.gate);
    up_ = load(problem.up);
    down_ = load(problem.down);
  }

  Facts describe() override {
    std::string features;
    const auto list = cpu_extension<ggml_backend_get_features_t>("ggml_backend_get_features");
    for (auto* feature = list(ggml_backend_cpu_reg()); feature->name != nullptr; ++feature) {
      features.append(features.empty() ? "" : ",").append(feature->name);
    }
    return {{"version", ggml_version()},
            {"features", features},
            {"layout", ggml_backend_buffer_name(up_->buffer)}};
  }

 private:
  /// The first repacking buffer whose kernels take this weight, as llama.cpp chooses it.
  ggml_backend_buffer_type_t buffer_type_for(ggml_tensor* weight) {
    auto* device = ggml_backend_get_device(backend_);
    const auto list =
        cpu_extension<ggml_backend_dev_get_extra_bufts_t>("ggml_backend_dev_get_extra_bufts");
    const Context context = new_context();
    auto* x = ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, weight->ne[0], problem_.top_k, 512);
    auto* ids = ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, problem_.top_k, 512);
    auto* product = ggml_mul_mat_id(context.get(), weight, x, ids);
    for (auto* kind = list(device); problem_.repack && *kind != nullptr; ++kind) {
      weight->buffer = ggml_backend_buft_alloc_buffer(*kind, 0);
      const bool supported = ggml_backend_dev_supports_op(device, product);
      ggml_backend_buffer_free(weight->buffer);
      weight->buffer = nullptr;
      if (supported) return *kind;
    }
    return ggml_backend_cpu_buffer_type();
  }

  ggml_tensor* load(const PooledWeight& weight) {
    ggml_tensor* tensor = declare(weight);
    allocate(tensor, buffer_type_for(tensor));
    if (ggml_backend_buffer_is_host(tensor->buffer)) {
      weight.write_to(tensor->data);
    } else {
      ggml_backend_tensor_set(tensor, weight.expand().get(), 0, weight.bytes());
    }
    return tensor;
  }

  ggml_tensor* top_k(ggml_context* context, ggml_tensor* scores) override {
    return ggml_argsort_top_k(context, scores, problem_.top_k);
  }

  ggml_tensor* experts(ggml_context* context, ggml_tensor* x, ggml_tensor* ids,
                       ggml_tensor* weights) override {
    auto* inner = ggml_swiglu_split(context, ggml_mul_mat_id(context, gate_, x, ids),
                                    ggml_mul_mat_id(context, up_, x, ids));
    auto* slots = ggml_mul(context, ggml_mul_mat_id(context, down_, inner, ids), weights);
    ggml_tensor* sum = nullptr;
    for (int slot = 0; slot < problem_.top_k; ++slot) {
      auto* term = ggml_view_2d(context, slots, problem_.hidden, x->ne[2], slots->nb[2],
                                slot * slots->nb[1]);
      sum = sum == nullptr ? term : ggml_add(context, sum, term);
    }
    return sum;
  }
};

}  // namespace

std::unique_ptr<Contender> make_contender(const Problem& problem) {
  ggml_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level != GGML_LOG_LEVEL_DEBUG) std::fputs(text, stderr);
      },
      nullptr);
  return std::make_unique<Ggml>(problem);
}

}  // namespace bench
