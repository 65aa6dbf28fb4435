// The steps of an expert that its forward and its gradients share.
#pragma once

#include <optional>
#include <span>

#include "cpu/gemm/prepared.h"
#include "cpu/moe/experts.h"

namespace moemesh::cpu {

Gating gating_of(const ExpertOptions& options);

/// Gate and up as one matrix, if their rows alternate. Apart, each would read all of the memory.
std::optional<Matrix> interleaved(const Matrix& gate, const Matrix& up);

/// What one of gate, up and down has beside its matrices.
struct Affine {
  Affine(const Tensor& scales, const Tensor& biases) : scale(scales), bias(biases) {}

  [[nodiscard]] float scale_of(int64_t expert) const {
    return scale.present() ? scale.at(0, expert) : 1;
  }
  /// What multiplies each of `count` projections, or null for nothing. `weights` may be null.
  const float* factors(Scratch::Frame& frame, int64_t expert, int64_t count,
                       const float* weights = nullptr) const;
  /// Adds columns `cols` of the expert's bias to `count` rows.
  void add_bias(Scratch& scratch, int64_t expert, Range cols, int64_t count, Sums sums) const;

  FloatRows scale;
  FloatRows bias;
};

/// The value of `weights` [T, K] in each slot, counted from `first_token`; null if there are none.
const float* weights_of_slots(Scratch::Frame& frame, const FloatRows& weights, int64_t first_token,
                              std::span<const int64_t> slots);

/// Slots that go through one expert together.
struct ExpertSlots {
  int64_t expert;
  std::span<const int64_t> slots;
  int64_t per_row;             ///< a slot's input is the prepared row slot / per_row
  const float* input_weights;  ///< one for each slot, or null
};

/// The two projections of an expert's input.
class GateAndUp {
 public:
  /// `call` must outlive this.
  GateAndUp(const ExpertsCall& call, Arithmetic arithmetic);

  /// What a prepared row takes, in each form that the two read.
  [[nodiscard]] int64_t row_bytes() const {
    return up_input_.stride + (shares_input() ? 0 : gate_input_.stride);
  }
  void reserve(Plan& plan, int64_t rows);
  /// Prepared rows `rows` become the tokens that lie `token_offset` further on.
  void prepare(Scratch& scratch, Range rows, int64_t token_offset) const;

  /// A row in `frame` for each slot: those `rows` of gate, then of up, with scales and biases.
  Sums project(Scratch::Frame& frame, const ExpertSlots& batch, Range rows) const;

  const Affine gate;
  const Affine up;

 private:
  [[nodiscard]] bool shares_input() const {
    return gate_input_.kernel.input.prepare == up_input_.kernel.input.prepare;
  }

  const ExpertsCall& call_;
  FloatRows x_;
  PreparedRows up_input_;
  PreparedRows gate_input_;  // the same memory, unless the formats want different forms
};

}  // namespace moemesh::cpu
