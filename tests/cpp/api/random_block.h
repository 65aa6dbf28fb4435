// Blocks of random ops, to be called eagerly and to be recorded.
#pragma once

#include <gtest/gtest.h>

#include "cpu/random_tensors.h"
#include "moemesh/moemesh.h"

namespace moemesh::test {

/// All its values are square, so that any op can take any of them, through any view.
class RandomBlock {
 public:
  static constexpr int kArguments = 3;

  /// With a mesh, it reshards instead of writing in place, and its experts are spread.
  RandomBlock(unsigned seed, int64_t size, std::optional<ProcessMesh> mesh = {})
      : seed_(seed), size_(size), mesh_(std::move(mesh)) {
    std::mt19937 random(seed);
    const DType format = std::array{DType::Q4_0, DType::BFloat16, DType::Float32}.at(seed % 3);
    experts_ = random_weights({4, size, size}, format, random);
    if (seed % 2 == 0) experts_ = pack(experts_);
    matrix_ = experts_.select(0, 1);
    router_ = random_floats({4, size}, random);
    if (mesh_) experts_ = shard_tensor(experts_, *mesh_, Placements(mesh_->ndim(), Shard(0)));
  }

  /// New ones for each call. Without a mesh, two of them overlap in some `turn`s.
  [[nodiscard]] std::vector<Tensor> arguments(unsigned turn) const {
    std::mt19937 random(seed_ + turn);
    const Tensor rows = random_floats({kArguments * size_, size_}, random);
    std::vector<Tensor> all;
    for (int64_t index = 0; index < kArguments; ++index) {
      const int64_t first = index == 1 && !mesh_ ? size_ / 2 * (2 - turn % 3) : index * size_;
      all.push_back(rows.slice(0, first, first + size_));
    }
    return all;
  }

  std::vector<Tensor> operator()(std::span<const Tensor> given) const {
    Run run{*this, std::mt19937(seed_), {given.begin(), given.end()}};
    for (int step = 0; step < 16; ++step) run.values.push_back(run.step());
    // Some values reach no result.
    return {run.values.back(), run.any(), run.any(), run.any()};
  }

 private:
  struct Run {
    const RandomBlock& block;
    std::mt19937 random;
    std::vector<Tensor> values;

    bool toss() { return random() % 2 == 0; }

    Tensor any() {
      const size_t recent = std::min<size_t>(values.size(), toss() ? 3 : values.size());
      Tensor value = values[values.size() - 1 - random() % recent];
      if (random() % 4 != 0) return value;
      return block.mesh_ ? DistTensor(value).swap_dims(0, 1) : value.swap_dims(0, 1);
    }

    /// Nothing, or an earlier value to write over.
    Tensor out_for(const Tensor& x) {
      const Tensor out = toss() ? x : any();
      return !block.mesh_ && random() % 3 == 0 && out.dtype() == x.dtype() ? out : Tensor();
    }

    Tensor moved(const Tensor& x, const Tensor& y) {
      if (block.mesh_) {
        Placements to(block.mesh_->ndim());
        for (Placement& placement : to) placement = toss() ? Shard(toss() ? 1 : 0) : placement;
        return reshard(x, to);
      }
      const int64_t half = block.size_ / 2;
      subtract_out(x.slice(1, half / 2, half / 2 + half), x.slice(1, 0, half),
                   y.slice(1, 0, 2 * half, 2));
      return toss() ? x.to(DType::BFloat16) : x.clone();
    }

    Tensor through_experts(const Tensor& x, const Tensor& y, const Tensor& out) {
      const Tensor& w = block.experts_;
      const auto [ids, weights] = moe_routing_topk(y, block.router_, 2);
      switch (random() % 4) {
        case 0:
          return moe_combine(moe_expert_ffn(x, ids, {}, w, w), ids, weights);
        case 1:
          return sum(grouped_matmul(x, ids, w), {1});
        case 2:
          return moe_experts_grad(x, ids, weights, w, w, w, x).x_grad;
        default:
          return moe_experts_out(out, x, ids, weights, w, w, w);
      }
    }

    /// A schedule joins these, unless one of the writes is in the way.
    Tensor two_products(const Tensor& x, const Tensor& y, const Tensor& out) {
      const Tensor first = matmul_out(out, x, block.matrix_, false, true);
      const Tensor between = rms_norm_out(out_for(y), y);
      const Tensor second = matmul_out(out_for(x), x, toss() ? y : block.matrix_, false, true);
      return add(rms_norm(add(first, second)), between);
    }

    Tensor step() {
      const Tensor x = any();
      const Tensor y = any();
      const Tensor out = out_for(x);
      const int64_t size = block.size_;
      switch (random() % 15) {
        case 0:
          return add_out(out, x, y);
        case 1:
          return multiply_out(out, x, softmax(y, toss() ? 0 : 1));
        case 2:
          return swiglu_out(out, x, rms_norm(y));
        case 3:
          return silu_out(out, x);
        case 4:
          return subtract_out(out, x, mean(y, {toss() ? 0 : 1}, true));
        case 5:
          return transpose_out(out, x, {1, 0});
        case 6:
          return reshape(transpose(reshape(x, {size, 2, -1}), {1, 0, 2}), {size, size});
        case 7:
          return rms_norm_out(out, matmul(x, y, false, toss()));
        case 8:
          return rms_norm(matmul_out(out, x, block.matrix_, false, true));
        case 9:
          return rms_norm(matmul_grad(x, y, x).x_grad);
        case 10:
          return add(x, sum(topk(y, 3).values, {1}, true));
        case 11:
          return moved(x, y);
        case 12:
          return two_products(x, y, out);
        default:
          return rms_norm(through_experts(x, y, out));
      }
    }
  };

  unsigned seed_;
  int64_t size_;
  std::optional<ProcessMesh> mesh_;
  Tensor experts_;
  Tensor matrix_;
  Tensor router_;
};

/// NaNs would hide a difference, so there must be none.
inline void expect_same_numbers(const Tensor& got, const Tensor& expected) {
  EXPECT_EQ(got.dtype(), expected.dtype());
  EXPECT_TRUE(same_bits(got, expected));
  const Tensor wide = expected.to(DType::Float32).contiguous();
  EXPECT_TRUE(std::all_of(wide.data<float>(), wide.data<float>() + wide.numel(),
                          [](float value) { return std::isfinite(value); }));
}

}  // namespace moemesh::test
