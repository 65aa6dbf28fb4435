// Every op, in every combination of its inputs' placements, against the dense result.
#include <gtest/gtest.h>

#include <cstdlib>
#include <random>
#include <set>

#include "dist/ranks.h"

namespace moemesh::test {
namespace {

using Tensors = std::vector<Tensor>;
using Op = std::function<Tensors(const Tensors&)>;

/// Above this many combinations on one mesh, a seeded sample of this many stands in.
size_t sweep_limit() {
  const char* chosen = std::getenv("MOEMESH_SWEEP_LIMIT");
  return chosen != nullptr ? std::strtoull(chosen, nullptr, 10) : 256;
}

/// Distinct numbers below `count`: all of them, or as many as the limit allows.
std::set<uint64_t> sample_of(uint64_t count) {
  std::mt19937_64 random(1);
  std::set<uint64_t> chosen;
  const uint64_t wanted = std::min<uint64_t>(count, sweep_limit());
  while (chosen.size() < wanted) chosen.insert(random() % count);
  return chosen;
}

void sweep_on(const ProcessMesh& mesh, const Tensors& inputs, const Op& op, double tolerance) {
  ASSERT_GT(sweep_limit(), 0U) << "MOEMESH_SWEEP_LIMIT must be a number above 0";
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
  for (uint64_t digits : sample_of(combinations)) {
    Tensors chosen;
    for (const Tensors& spreads : forms) {
      // A view is a new value, which has kept no sum from an earlier turn.
      chosen.push_back(DistTensor(spreads[digits % spreads.size()]).unsqueeze(0).select(0, 0));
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

/// `op`, whose results are the gradients of inputs `of`, and must come back in their placements.
Op gradients(const std::vector<size_t>& of, const Op& op) {
  return [=](const Tensors& in) {
    Tensors results = op(in);
    for (size_t index = 0; in[0].is_distributed() && index < of.size(); ++index) {
      Placements wanted = DistTensor(in[of[index]]).placements();
      for (Placement& placement : wanted)
        placement = placement.is_partial() ? Placement{} : placement;
      EXPECT_EQ(DistTensor(results[index]).placements(), wanted);
    }
    return results;
  };
}

Tensors of_shapes(const std::vector<Shape>& shapes, DType dtype = DType::Float32) {
  Tensors tensors;
  for (const Shape& shape : shapes) tensors.push_back(sixteenths(shape, tensors.size() + 1, dtype));
  return tensors;
}

// A dim of 2 leaves an empty shard on 3 or 4 ranks, and dims of 3 and 5 leave uneven ones.

TEST(Sweep, Elementwise) {
  for (const auto op : {add, multiply, swiglu, maximum}) {
    const Op call = [op](const Tensors& in) { return Tensors{op(in[0], in[1])}; };
    sweep(of_shapes({{5, 2}, {5, 2}}), call);
    sweep(of_shapes({{3, 1}, {5}}, DType::Float16), call, 1e-3);
    sweep(of_shapes({{3}, {}}), call);
  }
  sweep(of_shapes({{5, 2}}), [](const Tensors& in) {
    return Tensors{silu(in[0]), sigmoid(in[0]), softplus(in[0]), copy(in[0])};
  });
}

/// From 1 to 3, and exact in a sum of a few.
Tensor divisors(const Shape& shape) {
  const float two = 2;
  return add(sixteenths(shape, 9), Tensor::view(&two, {}, DType::Float32));
}

TEST(Sweep, SubtractAndDivide) {
  sweep({sixteenths({5, 2}, 1), divisors({2})}, [](const Tensors& in) {
    return Tensors{subtract(in[0], in[1]), divide(in[0], in[1])};
  });
}

TEST(Sweep, ElementwiseGradients) {
  const Tensors inputs{sixteenths({5, 1}, 1), divisors({2}), sixteenths({5, 2}, 3)};
  const auto sweep_binary = [&](auto op) {
    sweep(inputs, gradients({0, 1}, [op](const Tensors& in) {
            const auto [first, second] = op(in[0], in[1], in[2]);
            return Tensors{first, second};
          }));
  };
  sweep_binary(add_grad);
  sweep_binary(subtract_grad);
  sweep_binary(multiply_grad);
  sweep_binary(divide_grad);
  sweep_binary(swiglu_grad);
}

TEST(Sweep, GradientsOfOneInput) {
  sweep(of_shapes({{5, 2}, {5, 2}}), gradients({0, 0, 0}, [](const Tensors& in) {
          return Tensors{silu_grad(in[0], in[1]), softmax_grad(in[0], in[1], 0),
                         topk_grad(in[0], in[1], 2)};
        }));
  sweep(of_shapes({{5, 2}, {2}}), gradients({0, 0}, [](const Tensors& in) {
          return Tensors{sum_grad(in[0], in[1], {0}), mean_grad(in[0], in[1], {0})};
        }));
  sweep(of_shapes({{5, 2}, {2, 5}}), gradients({0, 0}, [](const Tensors& in) {
          return Tensors{transpose_grad(in[0], in[1], {1, 0}), reshape_grad(in[0], in[1], {2, 5})};
        }));
  sweep(of_shapes({{5, 2}, {10}}), gradients({0}, [](const Tensors& in) {
          return Tensors{reshape_grad(in[0], in[1], {-1})};
        }));
}

TEST(Sweep, RmsNorm) {
  sweep(of_shapes({{5, 3}, {3}, {5, 3}}), gradients({0, 1}, [](const Tensors& in) {
          const auto [x_grad, weight_grad] = rms_norm_grad(in[0], in[1], in[2]);
          return Tensors{x_grad, weight_grad, rms_norm(in[0], in[1])};
        }));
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
    return Tensors{sum(in[0]), sum(in[0], {1}), sum(in[0], {0, -1}, true), mean(in[0]),
                   mean(in[0], {1}, true)};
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
  const auto of_product = [](bool transpose_y) {
    return gradients({0, 1}, [=](const Tensors& in) {
      const auto [x_grad, y_grad] = matmul_grad(in[0], in[1], in[2], false, transpose_y);
      return Tensors{x_grad, y_grad};
    });
  };
  sweep(of_shapes({{5, 2}, {2, 3}, {5, 3}}), of_product(false));
  sweep(of_shapes({{2, 3, 2}, {1, 5, 2}, {2, 3, 5}}), of_product(true));
  sweep(of_shapes({{3}, {3, 2}, {2}}), of_product(false));
}

Tensor indices_of(const std::vector<int32_t>& values) {
  return Tensor::view(values.data(), {std::ssize(values)}, DType::Int32).clone();
}

TEST(Sweep, Attention) {
  for (const int64_t key_heads : {1, 2, 6}) {
    sweep(of_shapes({{3, 6, 2}, {5, key_heads, 2}, {5, key_heads, 3}, {3, 5}, {6}}),
          [](const Tensors& in) {
            return Tensors{attention(in[0], in[1], in[2], in[3], in[4], {}, 0, false, {}, in[4]),
                           attention(in[0], in[1], in[2], {}, {}, {}, 0, true)};
          });
  }
  sweep(of_shapes({{2, 4, 2}, {3, 2, 2}, {4, 2, 3}}),
        [](const Tensors& in) { return Tensors{attention(in[0], in[1], in[1], in[2])}; });
}

TEST(Sweep, RotationsAndRows) {
  sweep({sixteenths({3, 5, 4}, 1), indices_of({2, 0, 1}), sixteenths({2}, 2),
         sixteenths({3, 5, 4}, 3)},
        [](const Tensors& in) {
          return Tensors{rope(in[0], in[1], in[2]), hadamard(in[0]), take_rows(in[0], in[1]),
                         set_rows(in[0], in[1], in[3])};
        });
}

TEST(Sweep, RecurrentOps) {
  sweep(of_shapes({{2, 3, 5}, {5, 3}, {2, 5, 2}}), [](const Tensors& in) {
    const auto [y, state] = causal_conv(in[0], in[1], in[2]);
    return Tensors{y, state};
  });
  const Tensors inputs =
      of_shapes({{2, 3, 2, 2}, {2, 3, 4, 3}, {2, 3, 4, 1}, {2, 3, 4}, {2, 4, 3, 2}, {4, 1}});
  sweep(inputs, [](const Tensors& in) {
    const auto [y, state] = gated_delta_net(in[0], in[0], in[1], in[2], in[3], in[4]);
    const auto tiled = gated_delta_net(in[0], in[0], in[1], in[2], in[3], in[4], {}, {}, true);
    const auto scanned = ssm_scan(in[1], in[3], in[5], in[0], in[0], in[4]);
    return Tensors{y, state, tiled.y, tiled.new_state, scanned.y, scanned.new_state};
  });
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

TEST(Sweep, RoutingAndCombineGradients) {
  sweep(of_shapes({{5, 3}, {5, 3}, {5, 2}}), gradients({0, 1}, [](const Tensors& in) {
          const auto [x_grad, router_grad] = moe_routing_topk_grad(in[0], in[1], in[2], 2);
          return Tensors{x_grad, router_grad};
        }));
  Tensors inputs = of_shapes({{5, 2, 3}, {}, {5, 2}, {5, 3}});
  inputs[1] = random_ids({5, 2}, 4, 2);
  sweep(inputs, gradients({0, 2}, [](const Tensors& in) {
          const auto [outputs_grad, weights_grad] = moe_combine_grad(in[0], in[1], in[2], in[3]);
          return Tensors{outputs_grad, weights_grad};
        }));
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
    inputs.push_back(sixteenths({5, 2, 5}, 4));
    sweep(inputs, gradients({0, 2}, [](const Tensors& in) {
            const auto [x_grad, w_grad] = grouped_matmul_grad(in[0], in[1], in[2], in[3]);
            return Tensors{x_grad, w_grad};
          }));
  }
}

TEST(Sweep, ExpertFfnGradients) {
  Tensors inputs = expert_inputs(5);
  inputs.push_back(sixteenths({5, 2, 3}, 6));
  sweep(inputs, gradients({0, 2, 3, 4}, [](const Tensors& in) {
          const auto [x, gate, up, down] =
              moe_expert_ffn_grad(in[0], in[1], in[2], in[3], in[4], in[5]);
          return Tensors{x, gate, up, down};
        }));
}

TEST(Sweep, ExpertsGradientsWithBiases) {
  Tensors inputs = expert_inputs(9);
  inputs.push_back(sixteenths({5, 3}, 10));
  sweep(inputs, gradients({0, 5, 2, 3, 4}, [](const Tensors& in) {
          const ExpertOptions options{.gate_bias = in[6], .up_bias = in[7], .down_bias = in[8]};
          const auto [x, weights] =
              moe_experts_grad(in[0], in[1], in[5], in[2], in[3], in[4], in[9], options);
          const auto [gate, up, down] =
              moe_experts_weight_grad(in[0], in[1], in[5], in[2], in[3], in[4], in[9], options);
          return Tensors{x, weights, gate, up, down};
        }));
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
