// Checks one operator, or the chain of three, on a card: its accuracy, its time, and that it gives
// the same bits every time. One operator's inputs come from the host, so it needs no other.
#include "aclnn/samples.h"
#include "aclnn/timing.h"
#include "host/program.h"
#include "host/reference.h"

namespace moe_ascend {
namespace {

constexpr const char* kUsage =
    "usage: moe_aclnn_check [SHAPE...] [--check CHECK] [--card N] [--dtype DTYPE]\n"
    "                       [--layer plain|deepseek|gpt-oss] [--repeats N]\n"
    "SHAPE is small, base, qwen3-30b or T,H,I,E,K; the default is small and base.\n"
    "DTYPE is f16, bf16, int8, int8-nz, q4_0, q8_0, awq or act-order. After the last four,\n"
    "-cube or -vector chooses the cores that multiply.\n"
    "CHECK is layer (the default), card, routing, ffn, combine or matmul. With stacked- before\n"
    "it, it uses the operators for experts in one array.\n";

struct Trial {
  AclDevice& device;
  const Problem& problem;
  int repeats;

  // A race on the card would show as a result that changes from run to run.
  bool stays_the_same_while_timed(const std::function<void()>& enqueue,
                                  const std::function<std::vector<double>()>& result,
                                  int64_t weight_bytes = 0) const {
    const std::vector<double> first = result();
    print_times(device, repeats, enqueue, weight_bytes);
    const bool stable = result() == first;
    std::printf("  the last result %s the first\n", stable ? "equals" : "DIFFERS from");
    return stable;
  }
};

bool check_card(const Trial& trial) {
  std::printf("SoC: %s\n", trial.device.soc_name().c_str());
  const Samples sent(Type::kFloat32, 1000, 1, 1);
  DeviceArrays arrays(trial.device);
  return arrays.values_of(arrays.make_array(Type::kFloat32, {1000}, sent.bytes.data())) ==
         sent.values;
}

bool check_routing(const Trial& trial) {
  DeviceLayer layer(trial.device, trial.problem);
  layer.route();
  const std::vector<int32_t> ids = layer.ids();
  const int64_t misrouted = count_misrouted(trial.problem, ids);
  std::printf("  %s misrouted tokens\n", std::to_string(misrouted).c_str());
  return misrouted == 0 &&
         print_accuracy("weights", layer.weights(), reference_weights(trial.problem, ids)) &&
         trial.stays_the_same_while_timed([&] { layer.route(); }, [&] { return layer.weights(); });
}

bool check_ffn(const Trial& trial) {
  const std::vector<int32_t> ids = random_ids(trial.problem.size);
  DeviceLayer layer(trial.device, trial.problem);
  layer.set_ids(ids);
  layer.expert_ffn();
  return print_accuracy("expert_out", layer.expert_out(),
                        reference_expert_out(trial.problem, ids, {})) &&
         trial.stays_the_same_while_timed([&] { layer.expert_ffn(); },
                                          [&] { return layer.expert_out(); },
                                          touched_weight_bytes(trial.problem, ids));
}

bool check_combine(const Trial& trial) {
  const Problem& problem = trial.problem;
  const auto [tokens, hidden, width, experts, top_k] = problem.size;
  const Samples terms(problem.expert_out_type, tokens * top_k * hidden, 2, 1);
  const Samples weights(problem.weights_type, tokens * top_k, 1, 2);
  DeviceArrays arrays(trial.device);
  const CombineCall<> c{
      arrays.make_array(problem.expert_out_type, {tokens, top_k, hidden}, terms.bytes.data()),
      arrays.make_array(Type::kInt32, {tokens, top_k}, random_ids(problem.size).data()),
      arrays.make_array(problem.weights_type, {tokens, top_k}, weights.bytes.data()),
      {},
      arrays.make_array(problem.y_type, {tokens, hidden})};
  const MoeCombineCall stacked{c.terms, c.expert_ids, c.weights, c.y};
  const Call call = problem.holding == Holding::kStack ? Call(stacked) : Call(c);
  const auto launch = [&] { trial.device.launch(call, nullptr, {}); };
  const auto y = [&] { return arrays.values_of(c.y); };
  launch();
  return print_accuracy("y", y(), reference_y(problem, terms.values, weights.values)) &&
         trial.stays_the_same_while_timed(launch, y);
}

// The product of a router, whose matrix lies either way round.
bool check_matmul(const Trial& trial) {
  const Type type = trial.problem.type;
  const Dimensions& size = trial.problem.size;
  const int64_t rows = size.tokens, depth = size.hidden, columns = size.experts;
  const Samples x(type, rows * depth, 1, 1), w(type, depth * columns, 1, 2);
  DeviceArrays arrays(trial.device);
  MatmulCall call{};
  const auto launch = [&] { trial.device.launch(call, nullptr, {}); };
  const auto y = [&] { return arrays.values_of(call.y); };
  bool passed = true;
  for (const bool transposed : {false, true}) {
    const Shape of_w = transposed ? Shape{columns, depth} : Shape{depth, columns};
    call = {arrays.make_array(type, {rows, depth}, x.bytes.data()),
            arrays.make_array(type, of_w, w.bytes.data()), transposed,
            arrays.make_array(Type::kFloat32, {rows, columns})};
    launch();
    Expected expected{};
    for (int64_t at = 0; at < rows * columns; ++at) {
      const int64_t row = at / columns, column = at % columns;
      expect_sum(expected, depth, Type::kFloat32, [&](int64_t d) {
        return x.values[row * depth + d] *
               w.values[transposed ? column * depth + d : d * columns + column];
      });
    }
    passed &= print_accuracy(transposed ? "w by rows" : "w by columns", y(), expected);
  }
  return passed && trial.stays_the_same_while_timed(launch, y);
}

// The graph is captured on other tokens than it is replayed on, as in a server.
bool replays_alike(const Trial& trial, DeviceLayer& layer) {
  const std::vector<double> expected = layer.y();
  layer.set_x({trial.problem.x.rbegin(), trial.problem.x.rend()});
  layer.run_all();
  const auto replay = trial.device.capture([&layer] { layer.run_all(); });
  layer.set_x(trial.problem.x);
  replay();
  const bool alike = layer.y() == expected;
  std::printf("  a captured graph %s\n", alike ? "gives the same bits" : "DIFFERS");
  return alike;
}

bool check_layer(const Trial& trial) {
  DeviceLayer layer(trial.device, trial.problem);
  layer.run_all();
  return print_layer_check(trial.problem, layer) && replays_alike(trial, layer) &&
         trial.stays_the_same_while_timed([&] { layer.run_all(); }, [&] { return layer.y(); });
}

struct Check {
  const char* name;
  bool (*run)(const Trial&);
  bool reads_experts;
};

constexpr Check kChecks[] = {{"card", check_card, false},     {"routing", check_routing, false},
                             {"ffn", check_ffn, true},        {"combine", check_combine, false},
                             {"matmul", check_matmul, false}, {"layer", check_layer, true}};

// A real layer's experts take a gigabyte and seconds to make.
std::string with_narrow_experts(const std::string& shape) {
  const Dimensions size = parse_dimensions(shape);
  return std::to_string(size.tokens) + "," + std::to_string(size.hidden) + ",16," +
         std::to_string(size.experts) + "," + std::to_string(size.top_k);
}

bool check_on_card(const std::string& shape, const Flags& flags) {
  const std::string& name = flags.at("--check");
  for (const Check& check : kChecks) {
    const bool stacked = name == std::string("stacked-") + check.name;
    if (!stacked && name != check.name) continue;
    const int repeats = parse_count(flags, "--repeats", 1);
    Problem problem = problem_of(check.reads_experts ? shape : with_narrow_experts(shape), flags);
    if (stacked && problem.holding != Holding::kStack) {
      throw std::invalid_argument(name + " takes only a plain layer of 16-bit floats");
    }
    if (!stacked && problem.holding == Holding::kStack) hold(problem, Holding::kFusedRows);
    AclDevice device(parse_count(flags, "--card", 0));
    std::printf("== %s of %s, %s, %s\n", name.c_str(), shape.c_str(), flags.at("--dtype").c_str(),
                flags.at("--layer").c_str());
    return check.run({device, problem, repeats});
  }
  throw std::invalid_argument("there is no check '" + name + "'");
}

}  // namespace
}  // namespace moe_ascend

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // a crash or a hang must not take the output with it
  return moe_ascend::run_program({argv + 1, argv + argc}, moe_ascend::kUsage, {"small", "base"},
                                 {{"--check", "layer"},
                                  {"--card", "0"},
                                  {"--dtype", "f16"},
                                  {"--layer", "plain"},
                                  {"--repeats", "20"}},
                                 moe_ascend::check_on_card);
}
