#include "workers/plan.h"

#include "core/check.h"

namespace moemesh::workers {

int64_t Plan::take_bytes(int64_t bytes) {
  constexpr int64_t kCacheLine = 64;
  const int64_t offset = taken_;
  taken_ += round_up(bytes, kCacheLine);
  bytes_ = std::max(bytes_, taken_);
  return offset;
}

Tensor Plan::tensor(const Dims& shape, DType dtype) {
  const Tensor outline = Tensor::view(nullptr, shape, dtype);
  return Indirect::at(take(outline.nbytes()), outline);
}

void Plan::stage(Tasks tasks, decltype(Stage::run) run, decltype(Stage::weights_of) weights_of) {
  if (tasks.most == 0) return;
  stages_.push_back(
      {.tasks = std::move(tasks), .run = std::move(run), .weights_of = std::move(weights_of)});
}

void Plan::copy(const Tensor& target, const Tensor& source) {
  if (target.numel() == 0) return;
  if (target.ndim() < 2)
    return chunks(1, target.numel(), [=](Range, Scratch&) { target.copy_from(source); });
  chunks(target.size(0), target.numel() / target.size(0), [=](Range rows, Scratch&) {
    if (rows.size() == target.size(0)) return target.copy_from(source);
    target.slice(0, rows.begin, rows.end).copy_from(source.slice(0, rows.begin, rows.end));
  });
}

Tensor Plan::clone(const Tensor& source) {
  Tensor target = tensor(source.shape(), source.dtype());
  copy(target, source);
  return target;
}

}  // namespace moemesh::workers
