#include "layer/place.h"

#include <algorithm>

#include "core/check.h"
#include "core/formats.h"
#include "core/memory.h"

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

void pack_matrices(LayerSpec& spec, CopyProgress& progress) {
  for (Tensor* matrix : matrices_of(spec)) {
    if (matrix->defined()) *matrix = pack(*matrix, {.on_read = std::ref(progress)});
  }
}

Tensor as_floats(const Tensor& weight) {
  return is_float(weight.dtype()) && weight.layout() == Layout::Strided ? weight
                                                                        : dequantize(weight);
}

void require_finite_float16(const Tensor& staged) {
  const auto* values = staged.data<uint16_t>();
  const auto is_infinite = [](uint16_t half) { return (half & 0x7fff) == 0x7c00; };
  if (std::any_of(values, values + staged.numel(), is_infinite)) {
    fail("MoeLayer: an expert weight does not fit float16; save the model in bfloat16");
  }
}

/// One [E, 3I, H] array on the device, or [E, 2I, H] without a gate, filled an expert at a time.
ExpertWeights upload_experts(const ExpertWeights& source, DType dtype, Device device,
                             CopyProgress& progress) {
  const int64_t width = source.up.size(1);
  const int64_t up_row = source.gate.defined() ? width : 0;
  const auto split = [&](const Tensor& fused) -> ExpertWeights {
    if (source.gate.defined()) return split_expert_weights(fused);
    return {{}, fused.slice(1, 0, width), fused.slice(1, width, 2 * width).swap_dims(1, 2)};
  };
  const Tensor fused =
      Tensor::empty({source.up.size(0), up_row + 2 * width, source.up.size(2)}, dtype, device);
  const Tensor staged = Tensor::empty({1, fused.size(1), fused.size(2)}, dtype);
  const ExpertWeights stage = split(staged);
  for (int64_t expert = 0; expert < fused.size(0); ++expert) {
    for (const auto matrix : {&ExpertWeights::gate, &ExpertWeights::up, &ExpertWeights::down}) {
      if (!(source.*matrix).defined()) continue;
      const Tensor piece = (source.*matrix).select(0, expert);
      (stage.*matrix).select(0, 0).copy_from(as_floats(piece));
      progress(piece);
    }
    if (dtype == DType::Float16) require_finite_float16(staged);
    device_memory(device.backend)
        .upload(device.index, fused.select(0, expert).bytes(), staged.bytes(), staged.nbytes());
  }
  return split(fused);
}

void upload_matrices(LayerSpec& spec, Device device, CopyProgress& progress) {
  const DType dtype = spec.experts.up.dtype() == DType::BFloat16 ? DType::BFloat16 : DType::Float16;
  for (ExpertWeights* experts : {&spec.experts, &spec.shared}) {
    if (experts->up.defined() && experts->up.device() != device) {
      *experts = upload_experts(*experts, dtype, device, progress);
    }
  }
  for (Tensor* matrix : matrices_of(spec)) {
    if (matrix->defined() && matrix->device() != device) {
      *matrix = as_floats(*matrix).to(dtype).to(device);
    }
  }
}

}  // namespace

void check_layer_spec(const LayerSpec& spec) {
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
  CopyProgress progress(spec, options);
  if (options.device.backend != Backend::Cpu) {
    upload_matrices(spec, options.device, progress);
  } else if (options.pack) {
    pack_matrices(spec, progress);
  }
  progress.finish();
  return spec;
}

}  // namespace moemesh::layer
