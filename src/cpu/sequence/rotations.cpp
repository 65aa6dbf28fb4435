// rope and hadamard.
#include <cmath>

#include "core/registry.h"
#include "cpu/sequence/indices.h"
#include "workers/kernels.h"

namespace moemesh::cpu {
namespace {

struct Rope {
  FloatRows x;
  Indices positions;
  FloatRows frequencies;
  Indices axes;
  FloatRows out;
  int64_t tokens;
  int64_t heads;
  int64_t position_rows;
  int64_t offset;
  float magnitude;
  bool is_interleaved;

  /// Angles are doubles, since a float's would be off by 0.01 at 128k tokens.
  void find_angles(int64_t token, float* cosines, float* sines) const {
    for (int64_t pair = 0; pair < frequencies.cols(); ++pair) {
      const int64_t axis = axes.present() ? axes.checked("axes", 0, pair, position_rows) : 0;
      const double turns =
          static_cast<double>(positions.at(axis, token)) * frequencies.at(0, pair) / (2 * M_PI);
      const auto angle = static_cast<float>((turns - std::floor(turns + 0.5)) * (2 * M_PI));
      cosines[pair] = std::cos(angle) * magnitude;
      sines[pair] = std::sin(angle) * magnitude;
    }
  }

  template <int Step>
  void turn(const float* __restrict cosines, const float* __restrict sines,
            float* __restrict values) const {
    const int64_t pairs = frequencies.cols();
    float* __restrict partners = values + (Step == 2 ? 1 : pairs);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float first = values[Step * pair];
      const float second = partners[Step * pair];
      values[Step * pair] = first * cosines[pair] - second * sines[pair];
      partners[Step * pair] = first * sines[pair] + second * cosines[pair];
    }
  }

  void run(Range items, Scratch& scratch) const {
    Scratch::Frame frame(scratch);
    auto* values = frame.take<float>(padded(x.cols()));
    auto* cosines = frame.take<float>(2 * frequencies.cols());
    float* sines = cosines + frequencies.cols();
    for (int64_t item = items.begin; item < items.end; ++item) {
      find_angles(item % tokens, cosines, sines);
      for (int64_t row = item * heads; row < (item + 1) * heads; ++row) {
        x.read(row, 0, x.cols(), values);
        is_interleaved ? turn<2>(cosines, sines, values + offset)
                       : turn<1>(cosines, sines, values + offset);
        out.write(row, 0, x.cols(), values);
      }
    }
  }
};

void plan_rope(Plan& plan, const Tensor& x, const Tensor& positions, const Tensor& frequencies,
               bool interleaved, int64_t offset, float magnitude, const Tensor& axes,
               const Tensor& out) {
  if (out.numel() == 0) return;
  const Rope& rope = plan.keep<Rope>(Rope{FloatRows(x), Indices(positions), FloatRows(frequencies),
                                          Indices(axes), FloatRows(out), x.size(-3), x.size(-2),
                                          positions.size(0), offset, magnitude, interleaved});
  const int64_t values = x.size(-2) * x.size(-1);
  plan.chunks(x.numel() / values, values,
              [&rope](Range items, Scratch& scratch) { rope.run(items, scratch); });
}

void transform_row(float* values, int64_t size) {
  const auto factor = static_cast<float>(1 / std::sqrt(size));
  int64_t span = 1;
  // The first two passes are too short for a vector loop.
  for (float* four = values; size >= 4 && four < values + size; four += 4, span = 4) {
    const float sums[] = {four[0] + four[1], four[2] + four[3]};
    const float differences[] = {four[0] - four[1], four[2] - four[3]};
    four[0] = sums[0] + sums[1];
    four[1] = differences[0] + differences[1];
    four[2] = sums[0] - sums[1];
    four[3] = differences[0] - differences[1];
  }
  for (; span < size; span *= 2) {
    for (int64_t first = 0; first < size; first += 2 * span) {
      float* __restrict low = values + first;
      float* __restrict high = low + span;
      for (int64_t index = 0; index < span; ++index) {
        const float sum = low[index] + high[index];
        high[index] = low[index] - high[index];
        low[index] = sum;
      }
    }
  }
  for (int64_t index = 0; index < size; ++index) values[index] *= factor;
}

void plan_hadamard(Plan& plan, const Tensor& x, const Tensor& out) {
  const int64_t size = x.size(-1);
  plan.chunks(x.numel() / size, 2 * size,
              [size, from = FloatRows(x), to = FloatRows(out)](Range rows, Scratch& scratch) {
                Scratch::Frame frame(scratch);
                auto* values = frame.take<float>(padded(size));
                for (int64_t row = rows.begin; row < rows.end; ++row) {
                  from.read(row, 0, size, values);
                  transform_row(values, size);
                  to.write(row, 0, size, values);
                }
              });
}

const RegisterKernel<kernel::Rope> kRopeKernel({.plan = plan_rope});
const RegisterKernel<kernel::Hadamard> kHadamardKernel({.plan = plan_hadamard});

}  // namespace
}  // namespace moemesh::cpu
