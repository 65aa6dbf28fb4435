// Builds expert layers from ggml's ops, in forms that llama.cpp's own test models lack, and
// prints how far the result with moemesh in the scheduler lies from ggml's alone.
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
    node = ggml_reshape_3d(ops(), node, kHidden, 1, kTokens);
    if (has("weight-input")) {
      node = ggml_mul(ops(), ggml_repeat_4d(ops(), node, kHidden, slots_, kTokens, 1), weights);
    }
    ggml_tensor* hidden = activation(node);
    node = project("down", hidden, kHidden);
    if (has("norm")) node = ggml_rms_norm(ops(), node, 1e-6F);
    if (!has("weight-input")) node = ggml_mul(ops(), node, weights);
    outputs_ = {sum(expand(node))};
    if (has("second-reader")) outputs_.push_back(expand(ggml_cont(ops(), hidden)));
    if (has("inner-output")) outputs_.push_back(hidden);
    for (ggml_tensor* output : outputs_) ggml_set_output(output);
  }

  /// Empty if the graph fails.
  std::vector<float> run(std::vector<ggml_backend_t> backends) {
    const ggml_backend_buffer_ptr buffer(
        ggml_backend_alloc_ctx_tensors(weights_.get(), backends[0]));
    ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    const ggml_backend_sched_ptr scheduler(ggml_backend_sched_new(
        backends.data(), nullptr, backends.size(), GGML_DEFAULT_GRAPH_SIZE, false, true));
    ggml_backend_sched_alloc_graph(scheduler.get(), graph_);
    for (ggml_tensor* tensor = ggml_get_first_tensor(weights_.get()); tensor != nullptr;
         tensor = ggml_get_next_tensor(weights_.get(), tensor)) {
      fill(tensor, tensor->ne[2] > 1 ? 0.3F : 1);
    }
    fill(x_, 1);
    fill(routing_, 1);
    std::vector<int32_t> ids(kExperts * kTokens);
    for (int32_t& id : ids) id = random_() % kExperts;
    if (has("skipped-slot")) ids[kExperts] = -1;
    if (has("bad-id") && backends.size() > 1) ids[0] = kExperts;
    ggml_backend_tensor_set(ranking_, ids.data(), 0, ggml_nbytes(ranking_));

    std::vector<float> values;
    if (ggml_backend_sched_graph_compute(scheduler.get(), graph_) != GGML_STATUS_SUCCESS) return {};
    for (ggml_tensor* output : outputs_) {
      values.resize(values.size() + ggml_nelements(output));
      ggml_backend_tensor_get(output, &values.back() + 1 - ggml_nelements(output), 0,
                              ggml_nbytes(output));
    }
    return values;
  }

 private:
  static ggml_context* make_context() { return ggml_init({size_t{1} << 20, nullptr, true}); }
  ggml_context* ops() { return ops_.get(); }

  ggml_tensor* input(ggml_type type, int ne0, int ne1, int ne2) {
    ggml_tensor* tensor = ggml_new_tensor_3d(ops(), type, ne0, ne1, ne2);
    ggml_set_input(tensor);
    return tensor;
  }

  ggml_tensor* expand(ggml_tensor* node) {
    ggml_build_forward_expand(graph_, node);
    return node;
  }

  ggml_tensor* project(const char* name, ggml_tensor* x, int rows) {
    ggml_tensor* stack =
        ggml_new_tensor_3d(weights_.get(), GGML_TYPE_F16, x->ne[0], rows, kExperts);
    ggml_format_name(stack, has("unnamed") ? "%s" : "blk.0.ffn_%s_exps.weight", name);
    ggml_tensor* node = ggml_mul_mat_id(ops(), stack, x, ids_);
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

  ggml_context_ptr ops_{make_context()}, weights_{make_context()};
  ggml_cgraph* graph_ = ggml_new_graph(ops());
  std::mt19937 random_;
  int slots_, width_;
  ggml_tensor *x_, *ranking_, *routing_, *ids_;
  std::vector<ggml_tensor*> outputs_;
};

bool compare(const char* form) {
  std::istringstream text(form);
  words = {std::istream_iterator<std::string>(text), {}};
  const ggml_backend_ptr cpu(ggml_backend_init_by_name("CPU", nullptr));
  const ggml_backend_ptr moemesh(ggml_backend_init_by_name("moemesh", nullptr));
  if (!moemesh) return false;
  const std::vector<float> expected = Layer().run({cpu.get()});
  const std::vector<float> result = Layer().run({moemesh.get(), cpu.get()});
  if (result.empty()) return false;
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    error += std::pow(result[index] - expected[index], 2);
    size += std::pow(expected[index], 2);
  }
  std::printf("%g\n", std::sqrt(error / size));
  return true;
}

}  // namespace

int main(int argc, char** argv) { return std::all_of(argv + 1, argv + argc, compare) ? 0 : 1; }
