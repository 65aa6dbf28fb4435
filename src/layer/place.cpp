#include "layer/place.h"

#include <algorithm>

#include "core/check.h"
#include "core/memory.h"
#include "core/weight_kernels.h"

namespace moemesh::layer {
namespace {

/// Takes note of each piece of the source that has been copied.
class CopyProgress {
 public:
  CopyProgress(const LayerSpec& spec, const LoadOptions& options) : report_(options.progress) {
    for (const Tensor* matrix : matrices_of(spec)) total_ += matrix->nbytes();
    if (report_) report_(0, total_);
  }

  void operator()(const Tensor& piece) {
    drop_pages(piece);
    // Pieces that share their scales count them twice; the end is for finish() to announce.
    done_ = std::min(done_ + piece.nbytes(), total_ - 1);
    if (report_) report_(done_, total_);
  }

  void finish() const {
    if (report_) report_(total_, total_);
  }

 private:
  const decltype(LoadOptions::progress)& report_;
  int64_t done_ = 0;
  int64_t total_ = 0;
};

void pack_matrices(LayerSpec& spec, const LoadOptions& options, CopyProgress& progress) {
  const int64_t model_bytes = std::max(spec.model_bytes, spec.nbytes());
  for (Tensor* matrix : matrices_of(spec)) {
    if (!matrix->defined()) continue;
    const Layout layout = options.layout.value_or(
        options.mesh ? Layout::Packed : affordable_layout(*matrix, model_bytes));
    *matrix = pack(*matrix, {.on_read = std::ref(progress), .layout = layout});
  }
}

void upload_matrices(LayerSpec& spec, Device device, CopyProgress& progress) {
  device_memory(device.backend);  // Says so if this build lacks the device.
  const ExpertWeights stored = spec.experts;
  for (ExpertWeights* experts : {&spec.experts, &spec.shared}) {
    if (experts->up.defined() && experts->up.device() != device) {
      kernel::on<kernel::PlaceExperts>(device.backend)(*experts, stored, device,
                                                       std::ref(progress));
    }
  }
  for (Tensor* matrix : matrices_of(spec)) {
    if (matrix->defined() && matrix->device() != device) {
      kernel::on<kernel::PlaceMatrix>(device.backend)(*matrix, stored, device);
    }
  }
}

}  // namespace

void check_layer_spec(const LayerSpec& spec) {
  if (!spec.adapted_by.empty()) {
    fail(
        "MoeLayer: the adapter in the model's folder changes this layer, by {}. Merge it first, or "
        "load a .safetensors file of the model to leave it out",
        printable(spec.adapted_by));
  }
  const Tensor& table = spec.token_experts;
  if (table.defined() && (table.ndim() != 2 || table.size(1) != spec.top_k ||
                          (table.dtype() != DType::Int32 && table.dtype() != DType::Int64))) {
    fail("MoeLayer: token_experts must be integers [vocabulary, {}]; got {}", spec.top_k,
         describe(table));
  }
  if (spec.router.ndim() != 2) {
    fail("MoeLayer: router must be [E, H]; got {}", describe(spec.router));
  }
  for (const ExpertWeights* ffn : {&spec.experts, &spec.shared}) {
    if (ffn == &spec.shared && !ffn->up.defined() && !ffn->down.defined()) continue;
    const int64_t experts = ffn == &spec.shared ? 1 : spec.num_experts();
    if (ffn->up.ndim() != 3 || ffn->up.size(0) != experts ||
        ffn->down.shape() != Shape{experts, ffn->up.size(2), ffn->up.size(1)} ||
        (ffn->gate.defined() && ffn->gate.shape() != ffn->up.shape())) {
      fail("MoeLayer: gate and up must be [{0}, I, H] and down [{0}, H, I]; got {1}, {2} and {3}",
           experts, describe(ffn->gate), describe(ffn->up), describe(ffn->down));
    }
  }
}

LayerSpec place(LayerSpec spec, const LoadOptions& options) {
  // Converted once here, they cost nothing at each call.
  for (Tensor* bias : biases_of(spec)) {
    if (bias->defined()) *bias = bias->to(DType::Float32).clone().to(options.device);
  }
  if (spec.token_experts.defined()) {
    spec.token_experts = spec.token_experts.to(Device{}).to(DType::Int64).clone();
  }
  CopyProgress progress(spec, options);
  if (options.device.backend != Backend::Cpu) {
    upload_matrices(spec, options.device, progress);
  } else if (options.pack) {
    pack_matrices(spec, options, progress);
  }
  progress.finish();
  return spec;
}

}  // namespace moemesh::layer
