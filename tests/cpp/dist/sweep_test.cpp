// Every op, in every combination of its inputs' placements, against the dense result.
#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

#include "dist/ranks.h"

namespace moemesh::test {
namespace {

using Tensors = std::vector<Tensor>;
using Op = std::function<Tensors(const Tensors&)>;

/// Above this many combinations on one mesh, a seeded sample of an eighth as many stands in.
size_t sweep_limit() {
  const char* chosen = std::getenv("MOEMESH_SWEEP_LIMIT");
  return chosen != nullptr ? std::strtoull(chosen, nullptr, 10) : 256;
}

void sweep_on(const ProcessMesh& mesh, const Tensors& inputs, const Op& op, double tolerance) {
  const Tensors expected = op(inputs);
  std::vector<Tensors> forms;
  uint64_t combinations = 1;
  for (const Tensor& input : inputs) {
    Tensors& spreads = forms.emplace_back();
    for (const Placements& placements : all_placements(input.ndim(), mesh.ndim())) {
      spreads.push_back(spread(input, mesh, placements));
    }
    combinations *= spreads.size();
  }
  std::mt19937_64 random(1);
  const uint64_t limit = sweep_limit();
  for (uint64_t turn = 0; turn < (combinations <= limit ? combinations : limit / 8); ++turn) {
    uint64_t digits = combinations <= limit ? turn : random() % combinations;
    Tensors chosen;
    for (const Tensors& spreads : forms) {
      chosen.push_back(spreads[digits % spreads.size()]);
      digits /= spreads.size();
    }
    const Tensors results = op(chosen);
    for (size_t output = 0; output < expected.size(); ++output) {
      const double error = relative_error(DistTensor(results[output]).full(), expected[output]);
      if (error <= tolerance) continue;
      std::string text;
      for (const DistTensor input : chosen) text += placements_text(input.placements());
      FAIL() << "output " << output << " is off by " << error << " for " << text;
    }
  }
}

void sweep(const Tensors& inputs, const Op& op, double tolerance = 1e-5) {
  for (const Shape& shape : {Shape{2}, Shape{3}, Shape{2, 2}}) {
    on_mesh(shape, [&](const ProcessMesh& mesh) { sweep_on(mesh, inputs, op, tolerance); });
  }
}

Tensors of_shapes(const std::vector<Shape>& shapes, DType dtype = DType::Float32) {
  Tensors tensors;
  for (const Shape& shape : shapes) tensors.push_back(sixteenths(shape, tensors.size() + 1, dtype));
  return tensors;
}

// A dim of 2 leaves an empty shard on 3 or 4 ranks, and dims of 3 and 5 leave uneven ones.

TEST(Sweep, Elementwise) {
  for (const auto op : {add, multiply, swiglu}) {
    const Op call = [op](const Tensors& in) { return Tensors{op(in[0], in[1])}; };
    sweep(of_shapes({{5, 2}, {5, 2}}), call);
    sweep(of_shapes({{3, 1}, {5}}, DType::Float16), call, 1e-3);
    sweep(of_shapes({{3}, {}}), call);
  }
  sweep(of_shapes({{5, 2}}), [](const Tensors& in) { return Tensors{silu(in[0])}; });
}

TEST(Sweep, AlongAnAxis) {
  const Tensors x = of_shapes({{5, 2, 3}});
  for (const int64_t axis : {0, -1}) {
    sweep(x, [axis](const Tensors& in) { return Tensors{softmax(in[0], axis)}; });
    sweep(x, [axis](const Tensors& in) {
      const auto [values, indices] = topk(in[0], 2, axis);
      return Tensors{values, indices};
    });
  }
  sweep(x, [](const Tensors& in) {
    return Tensors{sum(in[0]), sum(in[0], {1}), sum(in[0], {0, -1}, true)};
  });
}

TEST(Sweep, TransposeAndReshape) {
  sweep(of_shapes({{5, 2, 3}}), [](const Tensors& in) {
    return Tensors{transpose(in[0], {2, 0, -2}), reshape(in[0], {-1}), reshape(in[0], {0, 6}),
                   reshape(in[0], {2, 1, 15}), reshape(in[0], {10, 3, 1})};
  });
  sweep(of_shapes({{1, 10, 6}}), [](const Tensors& in) {
    return Tensors{reshape(in[0], {5, 2, 2, 3}), reshape(in[0], {4, 15}), reshape(in[0], {2, 30})};
  });
  sweep(of_shapes({{0, 4}}), [](const Tensors& in) { return Tensors{reshape(in[0], {0, 2, 2})}; });
}

TEST(Sweep, Matmul) {
  const auto product = [](bool transpose_x, bool transpose_y) -> Op {
    return
        [=](const Tensors& in) { return Tensors{matmul(in[0], in[1], transpose_x, transpose_y)}; };
  };
  sweep(of_shapes({{5, 2}, {2, 3}}), product(false, false));
  sweep(of_shapes({{5, 2}, {3, 5}}, DType::BFloat16), product(true, true), 8e-3);
  sweep(of_shapes({{1, 3, 2}, {2, 5, 2}}), product(false, true));
  sweep(of_shapes({{5}, {2, 5, 3}}), product(false, false));
  sweep(of_shapes({{2}, {2}}), product(false, false));
}

TEST(Sweep, MatmulGradComesBackInTheInputsPlacements) {
  const auto gradients = [](bool transpose_y) -> Op {
    return [=](const Tensors& in) {
      const auto [x_grad, y_grad] = matmul_grad(in[0], in[1], in[2], false, transpose_y);
      Tensors results{x_grad, y_grad};
      for (size_t input = 0; in[0].is_distributed() && input < results.size(); ++input) {
        Placements wanted = DistTensor(in[input]).placements();
        for (Placement& placement : wanted)
          placement = placement.is_partial() ? Placement{} : placement;
        EXPECT_EQ(DistTensor(results[input]).placements(), wanted);
      }
      return results;
    };
  };
  sweep(of_shapes({{5, 2}, {2, 3}, {5, 3}}), gradients(false));
  sweep(of_shapes({{2, 3, 2}, {1, 5, 2}, {2, 3, 5}}), gradients(true));
  sweep(of_shapes({{3}, {3, 2}, {2}}), gradients(false));
}

TEST(Sweep, Routing) {
  sweep(of_shapes({{5, 3}, {5, 3}, {5}}), [](const Tensors& in) {
    const auto [ids, weights] = moe_routing_topk(in[0], in[1], 2, {.select_bias = in[2]});
    return Tensors{ids, weights};
  });
}

TEST(Sweep, Combine) {
  sweep({sixteenths({5, 2, 3}, 1), random_ids({5, 2}, 4, 2), sixteenths({5, 2}, 3)},
        [](const Tensors& in) { return Tensors{moe_combine(in[0], in[1], in[2])}; });
}

/// x, ids, gate, up and down, then the routing weights, then the three biases.
Tensors expert_inputs(size_t count) {
  Tensors all = of_shapes(
      {{5, 3}, {}, {2, 5, 3}, {2, 5, 3}, {2, 3, 5}, {5, 2}, {2, 5}, {2, 5}, {2, 3}, {2}, {2}, {2}});
  all[1] = random_ids({5, 2}, 2, 5);
  all.resize(count);
  return all;
}

TEST(Sweep, ExpertFfn) {
  sweep(expert_inputs(5), [](const Tensors& in) {
    return Tensors{moe_expert_ffn(in[0], in[1], in[2], in[3], in[4])};
  });
}

TEST(Sweep, Experts) {
  sweep(expert_inputs(6), [](const Tensors& in) {
    return Tensors{moe_experts(in[0], in[1], in[5], in[2], in[3], in[4])};
  });
}

TEST(Sweep, GroupedMatmul) {
  for (const Shape& x : {Shape{5, 3}, Shape{5, 2, 3}}) {
    Tensors inputs = expert_inputs(3);
    inputs[0] = sixteenths(x, 1, DType::Float32);
    sweep(inputs, [](const Tensors& in) { return Tensors{grouped_matmul(in[0], in[1], in[2])}; });
  }
}

TEST(Sweep, ExpertsWithBiasesScalesAndWeightedInput) {
  sweep(expert_inputs(12), [](const Tensors& in) {
    const ExpertOptions options{.gate_bias = in[6],
                                .up_bias = in[7],
                                .down_bias = in[8],
                                .gate_scale = in[9],
                                .up_scale = in[10],
                                .down_scale = in[11]};
    return Tensors{moe_experts(in[0], in[1], in[5], in[2], in[3], in[4], options, true)};
  });
}

}  // namespace
}  // namespace moemesh::test
