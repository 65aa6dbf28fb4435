// What ggml and ik_llama.cpp's fork of it have in common. Each builds the graph that its own
// llama.cpp builds for a MoE block, once for each token count.
#pragma once

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <strings.h>

#include <stdexcept>

#include "contender.h"

namespace bench {

class GgmlLayer : public Contender {
 public:
  void set_input(const float* x, int64_t tokens) override {
    if (x_ == nullptr || x_->ne[1] != tokens) build_graph(tokens);
    ggml_backend_tensor_set(x_, x, 0, ggml_nbytes(x_));
  }

  void run() override {
    if (ggml_backend_graph_compute(backend_, graph_) != GGML_STATUS_SUCCESS) {
      throw std::runtime_error("the graph failed");
    }
  }

  void get_output(float* y) override { ggml_backend_tensor_get(y_, y, 0, ggml_nbytes(y_)); }

 protected:
  using Context = std::unique_ptr<ggml_context, void (*)(ggml_context*)>;

  GgmlLayer(const Problem& problem, ggml_backend_t backend) : problem_(problem), backend_(backend) {
    router_ = ggml_new_tensor_2d(weights_.get(), GGML_TYPE_F32, problem.hidden, problem.experts);
    allocate(router_, ggml_backend_cpu_buffer_type());
    ggml_backend_tensor_set(router_, problem.router.data(), 0, ggml_nbytes(router_));
  }

  static Context new_context() {
    return {ggml_init({.mem_size = 4 << 20, .mem_buffer = nullptr, .no_alloc = true}), ggml_free};
  }

  static void allocate(ggml_tensor* tensor, ggml_backend_buffer_type_t kind) {
    auto* buffer =
        ggml_backend_buft_alloc_buffer(kind, ggml_backend_buft_get_alloc_size(kind, tensor));
    if (buffer == nullptr) throw std::bad_alloc();
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
  }

  /// The weight's tensor, with no memory yet.
  ggml_tensor* declare(const PooledWeight& weight) {
    for (int id = 0; id < GGML_TYPE_COUNT; ++id) {
      const auto type = static_cast<ggml_type>(id);
      const char* name = ggml_type_name(type);
      if (name != nullptr && strcasecmp(name, problem_.format.c_str()) == 0) {
        return ggml_new_tensor_3d(weights_.get(), type, weight.cols, weight.rows, problem_.experts);
      }
    }
    throw std::runtime_error("this peer has no format " + problem_.format);
  }

  virtual ggml_tensor* top_k(ggml_context* context, ggml_tensor* scores) = 0;
  /// x [H, 1, T], ids [K, T] and weights [1, K, T] give y [H, T], in ggml's order of dims.
  virtual ggml_tensor* experts(ggml_context* context, ggml_tensor* x, ggml_tensor* ids,
                               ggml_tensor* weights) = 0;

  const Problem& problem_;
  ggml_backend_t backend_;
  ggml_cgraph* graph_ = nullptr;
  ggml_tensor* gate_ = nullptr;
  ggml_tensor* up_ = nullptr;
  ggml_tensor* down_ = nullptr;

 private:
  void build_graph(int64_t tokens) {
    activations_ = new_context();
    ggml_context* context = activations_.get();
    graph_ = ggml_new_graph(context);
    x_ = ggml_new_tensor_2d(context, GGML_TYPE_F32, problem_.hidden, tokens);
    ggml_set_input(x_);

    auto* scores = ggml_soft_max(context, ggml_mul_mat(context, router_, x_));
    auto* ids = top_k(context, scores);
    auto* weights =
        ggml_get_rows(context, ggml_reshape_3d(context, scores, 1, problem_.experts, tokens), ids);
    weights = ggml_reshape_2d(context, weights, problem_.top_k, tokens);
    weights = ggml_div(context, weights, ggml_sum_rows(context, weights));
    weights = ggml_reshape_3d(context, weights, 1, problem_.top_k, tokens);
    ggml_build_forward_expand(graph_, weights);

    y_ = experts(context, ggml_reshape_3d(context, x_, problem_.hidden, 1, tokens), ids, weights);
    ggml_set_output(y_);
    ggml_build_forward_expand(graph_, y_);
    allocator_.reset(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
    if (!ggml_gallocr_alloc_graph(allocator_.get(), graph_)) throw std::bad_alloc();
  }

  Context weights_ = new_context();
  Context activations_{nullptr, ggml_free};
  std::unique_ptr<ggml_gallocr, void (*)(ggml_gallocr_t)> allocator_{nullptr, ggml_gallocr_free};
  ggml_tensor* router_ = nullptr;
  ggml_tensor* x_ = nullptr;
  ggml_tensor* y_ = nullptr;
};

}  // namespace bench
