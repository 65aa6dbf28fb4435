// Builds expert layers from ggml's ops, in forms that llama.cpp's own test models lack, and prints
// a line of results for each. It knows nothing of moemesh.
//
//   graphs 'WORD...'...
#include <ggml-cpp.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iterator>
#include <random>
#include <set>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr int kHidden = 64, kExperts = 5, kTokens = 7;

std::set<std::string> words;
bool has(const char* word) { return words.contains(word); }

class Layer {
 public:
  Layer()
      : slots_(has("one-slot") ? 1 : 3),
        width_(has("odd-width") ? 40 : 96),
        x_(input(GGML_TYPE_F32, kHidden, 1, kTokens)),
        ranking_(input(GGML_TYPE_I32, kExperts, kTokens, 1)),
        routing_(input(GGML_TYPE_F32, 1, slots_, kTokens)),
        ids_(ggml_view_2d(ops(), ranking_, slots_, kTokens, ranking_->nb[1], 0)) {
    // The inputs are results, as in a model, so that ggml may reuse their memory.
    ggml_tensor* weights = expand(ggml_scale(ops(), routing_, 0.5F));
    ggml_tensor* node = expand(ggml_scale(ops(), x_, 2));
    node = ggml_reshape_3d(ops(), has("mixers") ? mix_tokens(node) : node, kHidden, 1, kTokens);
    if (has("weight-input")) {
      node = ggml_mul(ops(), ggml_repeat_4d(ops(), node, kHidden, slots_, kTokens, 1), weights);
    }
    ggml_tensor* hidden = activation(node);
    node = project("down", hidden, kHidden);
    // Only the altered hosts know these.
    if (has("new-source")) last_product_->src[8] = routing_;
    if (has("new-parameter")) last_product_->op_params[9] = 1;
    if (has("new-flag")) last_product_->flags |= 1 << 20;
    if (has("late-weights")) {
      expand(node);
      weights = ggml_sqr(ops(), weights);
    }
    if (has("norm")) node = ggml_rms_norm(ops(), node, 1e-6F);
    if (!has("weight-input")) node = ggml_mul(ops(), node, weights);
    outputs_ = {sum(expand(node))};
    if (has("second-reader")) outputs_.push_back(expand(ggml_cont(ops(), hidden)));
    if (has("inner-output")) outputs_.push_back(hidden);
    for (ggml_tensor* output : outputs_) ggml_set_output(output);
  }

  /// Returns whether the graph succeeded.
  bool run(ggml_backend_t cpu) {
    // As llama.cpp does, it offers the stacks to the CPU's extra types first.
    const ggml_backend_buffer_ptr buffers[] = {
        allocate(stacks_.get(), type_for_stacks(cpu)),
        allocate(weights_.get(), ggml_backend_cpu_buffer_type())};
    const ggml_backend_sched_ptr scheduler(
        ggml_backend_sched_new(&cpu, nullptr, 1, GGML_DEFAULT_GRAPH_SIZE, false, true));
    ggml_backend_sched_alloc_graph(scheduler.get(), graph_);
    fill_all(weights_.get(), 1);
    fill_all(stacks_.get(), 0.3F);
    if (!compute(scheduler.get())) return false;
    if (has("read-back")) print_stack(ggml_get_first_tensor(stacks_.get()));
    if (has("rewritten")) fill_all(stacks_.get(), 0.2F);
    return !has("rewritten") || compute(scheduler.get());
  }

 private:
  static ggml_context* make_context() { return ggml_init({size_t{1} << 20, nullptr, true}); }
  ggml_context* ops() { return ops_.get(); }

  static ggml_backend_buffer_ptr allocate(ggml_context* tensors, ggml_backend_buffer_type_t type) {
    ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors_from_buft(tensors, type));
    if (buffer) ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    return buffer;
  }

  ggml_backend_buffer_type_t type_for_stacks(ggml_backend_t cpu) {
    ggml_backend_dev_t device = ggml_backend_get_device(cpu);
    const auto extra_types =
        reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts"));
    for (ggml_backend_buffer_type_t* type = extra_types(device); *type != nullptr; ++type) {
      const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(*type, 0));
      last_product_->src[0]->buffer = empty.get();
      const bool is_accepted = ggml_backend_dev_supports_op(device, last_product_);
      last_product_->src[0]->buffer = nullptr;
      if (is_accepted) return *type;
    }
    return ggml_backend_cpu_buffer_type();
  }

  bool compute(ggml_backend_sched_t scheduler) {
    fill(x_, 1);
    fill(routing_, 1);
    std::vector<int32_t> ids(kExperts * kTokens);
    for (int32_t& id : ids) id = random_() % kExperts;
    if (has("skipped-slot")) ids[kExperts] = -1;
    if (has("bad-id")) ids[0] = kExperts;
    ggml_backend_tensor_set(ranking_, ids.data(), 0, ggml_nbytes(ranking_));
    if (ggml_backend_sched_graph_compute(scheduler, graph_) != GGML_STATUS_SUCCESS) return false;
    for (ggml_tensor* output : outputs_) {
      std::vector<float> values(ggml_nelements(output));
      ggml_backend_tensor_get(output, values.data(), 0, ggml_nbytes(output));
      for (const float value : values) std::printf("%.9g ", value);
    }
    return true;
  }

  static void print_stack(const ggml_tensor* stack) {
    std::vector<ggml_fp16_t> values(ggml_nelements(stack));
    ggml_backend_tensor_get(stack, values.data(), 0, ggml_nbytes(stack));
    for (const ggml_fp16_t value : values) std::printf("%.9g ", ggml_fp16_to_fp32(value));
  }

  ggml_tensor* input(ggml_type type, int ne0, int ne1, int ne2) {
    ggml_tensor* tensor = ggml_new_tensor_3d(ops(), type, ne0, ne1, ne2);
    ggml_set_input(tensor);
    return tensor;
  }

  ggml_tensor* expand(ggml_tensor* node) {
    ggml_build_forward_expand(graph_, node);
    return node;
  }

  /// Through attention and each of the recurrent ops.
  ggml_tensor* mix_tokens(ggml_tensor* x) {
    const auto weight = [&](int ne0, int ne1, int ne2 = 1, int ne3 = 1) {
      return ggml_new_tensor_4d(weights_.get(), GGML_TYPE_F32, ne0, ne1, ne2, ne3);
    };
    const auto outputs_of = [&](ggml_tensor* node) {
      return ggml_reshape_3d(ops(), ggml_view_1d(ops(), node, kHidden * kTokens, 0), kHidden, 1,
                             kTokens);
    };
    x = ggml_rope(ops(), x, ggml_view_1d(ops(), ranking_, kTokens, 0), kHidden / 2,
                  GGML_ROPE_TYPE_NEOX);
    x = ggml_permute(ops(), x, 0, 2, 1, 3);
    x = ggml_permute(ops(), ggml_flash_attn_ext(ops(), x, x, x, nullptr, 0.01F, 0, 0), 1, 2, 0, 3);
    x = outputs_of(
        ggml_ssm_conv(ops(), ggml_concat(ops(), weight(3, kHidden), x, 0), weight(4, kHidden)));
    ggml_tensor* keys = ggml_scale(ops(), ggml_rms_norm(ops(), x, 1e-6F), 0.1F);
    ggml_tensor* gates = ggml_sigmoid(ops(), weight(1, 1, kTokens));
    x = outputs_of(ggml_gated_delta_net(ops(), keys, keys, x, ggml_scale(ops(), gates, -1), gates,
                                        weight(kHidden, kHidden), 1));
    ggml_tensor* rate = ggml_scale(ops(), ggml_sigmoid(ops(), weight(1, 1)), -1);
    return outputs_of(ggml_ssm_scan(ops(), weight(kHidden, kHidden, 1, kExperts), x,
                                    weight(1, kTokens), rate, keys, keys,
                                    ggml_view_1d(ops(), ranking_, 1, 0), 1));
  }

  ggml_tensor* project(const char* name, ggml_tensor* x, int rows) {
    ggml_tensor* stack = ggml_new_tensor_3d(stacks_.get(), GGML_TYPE_F16, x->ne[0], rows, kExperts);
    ggml_format_name(stack, has("unnamed") ? "%s" : "blk.0.ffn_%s_exps.weight", name);
    ggml_tensor* node = last_product_ = ggml_mul_mat_id(ops(), stack, x, ids_);
    if (has("scale")) {
      ggml_tensor* scale = ggml_new_tensor_1d(weights_.get(), GGML_TYPE_F32, kExperts);
      scale = ggml_reshape_3d(ops(), scale, 1, kExperts, 1);
      scale = ggml_repeat_4d(ops(), scale, 1, kExperts, kTokens, 1);
      node = ggml_mul(ops(), node, ggml_get_rows(ops(), scale, ids_));
    }
    if (!has("bias")) return node;
    ggml_tensor* bias = ggml_new_tensor_2d(weights_.get(), GGML_TYPE_F32, rows, kExperts);
    return ggml_add_id(ops(), node, bias, ids_);
  }

  ggml_tensor* activation(ggml_tensor* x) {
    if (has("relu2")) return ggml_sqr(ops(), ggml_relu(ops(), project("up", x, width_)));
    if (has("silu")) return ggml_silu(ops(), project("up", x, width_));
    if (has("gelu")) return ggml_gelu(ops(), project("up", x, width_));
    ggml_tensor* both = has("halves") ? project("gate_up", x, 2 * width_) : nullptr;
    const auto part = [&](int half) {
      if (both == nullptr) return project(half == 0 ? "gate" : "up", x, width_);
      return ggml_view_3d(ops(), both, width_, slots_, kTokens, both->nb[1], both->nb[2],
                          (has("up-first") ? 1 - half : half) * width_ * sizeof(float));
    };
    ggml_tensor* gate = part(0);
    ggml_tensor* up = part(1);
    if (has("geglu")) return ggml_geglu_split(ops(), gate, up);
    if (has("reglu")) return ggml_reglu_split(ops(), gate, up);
    if (has("oai")) return ggml_swiglu_oai(ops(), gate, up, 1.702F, 3);
    if (has("clamp")) return ggml_swiglu_clamp(ops(), gate, up, 3);
    if (has("capped")) {
      return ggml_mul(ops(), ggml_clamp(ops(), ggml_silu(ops(), gate), -INFINITY, 2),
                      ggml_clamp(ops(), up, has("lopsided") ? -1 : -2, 2));
    }
    if (has("situ")) {
      return ggml_mul(ops(), ggml_mul(ops(), soft_limit(gate, 4), ggml_sigmoid(ops(), gate)),
                      has("soft-up") ? soft_limit(up, 7) : up);
    }
    if (has("silu-times-up")) return ggml_mul(ops(), ggml_silu(ops(), gate), up);
    if (has("up-times-silu")) return ggml_mul(ops(), up, ggml_silu(ops(), gate));
    return ggml_swiglu_split(ops(), gate, up);
  }

  ggml_tensor* soft_limit(ggml_tensor* node, float limit) {
    const float inner = has("lopsided") ? 1 : 1 / limit;
    return ggml_scale(ops(), ggml_tanh(ops(), ggml_scale(ops(), node, inner)), limit);
  }

  ggml_tensor* sum(ggml_tensor* slots) {
    std::vector<ggml_tensor*> views;
    for (int slot = 0; slot < slots_ - has("partial-sum"); ++slot) {
      views.push_back(
          expand(ggml_view_2d(ops(), slots, kHidden, kTokens, slots->nb[2], slot * slots->nb[1])));
    }
    ggml_tensor* total = views.size() == 1 ? ggml_cont(ops(), views[0]) : views[0];
    for (size_t slot = 1; slot < views.size(); ++slot) total = ggml_add(ops(), total, views[slot]);
    return expand(total);
  }

  void fill(ggml_tensor* tensor, float deviation) {
    std::vector<float> values(ggml_nelements(tensor));
    for (float& value : values) value = std::normal_distribution<float>(0, deviation)(random_);
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_quantize_chunk(tensor->type, values.data(), bytes.data(), 0, 1, values.size(), nullptr);
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
  }

  void fill_all(ggml_context* tensors, float deviation) {
    for (ggml_tensor* tensor = ggml_get_first_tensor(tensors); tensor != nullptr;
         tensor = ggml_get_next_tensor(tensors, tensor)) {
      fill(tensor, deviation);
    }
  }

  ggml_context_ptr ops_{make_context()}, weights_{make_context()}, stacks_{make_context()};
  ggml_cgraph* graph_ = ggml_new_graph(ops());
  std::mt19937 random_;
  int slots_, width_;
  ggml_tensor *x_, *ranking_, *routing_, *ids_;
  ggml_tensor* last_product_ = nullptr;
  std::vector<ggml_tensor*> outputs_;
};

bool print_results(const char* form) {
  std::istringstream text(form);
  words = {std::istream_iterator<std::string>(text), {}};
  const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  return Layer().run(cpu.get()) && std::puts("") >= 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(BACKENDS);
  return std::all_of(argv + 1, argv + argc, print_results) ? 0 : 1;
}
