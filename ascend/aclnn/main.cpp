// Chains the three operators on a card, and checks their accuracy and their time.
#include "aclnn/acl_device.h"
#include "host/program.h"
#include "host/reference.h"

namespace moe_ascend {
namespace {

constexpr const char* kUsage =
    "usage: moe_aclnn_check [SHAPE...] [--card N] [--dtype f16|bf16] [--repeats N]\n"
    "SHAPE is small, base, qwen3-30b or T,H,I,E,K; the default is small and base.\n";

bool check_on_card(const std::string& shape, const Flags& flags) {
  const Type type = parse_type(flags.at("--dtype"));
  const int repeats = parse_count(flags, "--repeats", 1);
  AclDevice device(parse_count(flags, "--card", 0));
  std::printf("== %s on %s, %s\n", shape.c_str(), device.soc_name().c_str(), name_of(type));
  const Problem problem = make_problem(parse_dimensions(shape), type);
  DeviceLayer layer(device, problem);
  const auto chain = [&layer] {
    layer.route();
    layer.expert_ffn();
    layer.combine();
  };

  chain();
  const std::vector<int32_t> ids = layer.ids();
  if (!print_routing_check(problem, ids)) return false;
  const Reference reference = reference_layer(problem, ids);
  const std::vector<double> y = layer.y();
  bool passed = print_accuracy("weights", layer.weights(), reference.weights);
  passed &= print_accuracy("expert_out", layer.expert_out(), reference.expert_out);
  passed &= print_accuracy("y", y, reference.y);

  const auto time = [&](const char* name, const std::function<void()>& step) {
    const float total = device.milliseconds_of([&] {
      for (int i = 0; i < repeats; ++i) step();
    });
    const double each = static_cast<double>(total) / repeats;
    std::printf("  %-24s %.4f ms\n", name, each);
    return each;
  };
  std::printf("\nMean time of %d launches\n", repeats);
  time("MoeRoutingTopK", [&layer] { layer.route(); });
  const double ffn_milliseconds = time("MoeExpertFfn", [&layer] { layer.expert_ffn(); });
  time("MoeCombine", [&layer] { layer.combine(); });
  time("all three", chain);
  std::printf(
      "  MoeExpertFfn reads its weights at %.0f GB/s\n",
      static_cast<double>(touched_weight_bytes(problem.size, ids)) / ffn_milliseconds / 1e6);

  // A race on the card would show as a result that changes from run to run.
  const bool stable = layer.y() == y;
  std::printf("  the last result %s the first\n\n", stable ? "equals" : "DIFFERS from");
  return passed && stable;
}

}  // namespace
}  // namespace moe_ascend

int main(int argc, char** argv) {
  return moe_ascend::run_program({argv + 1, argv + argc}, moe_ascend::kUsage, {"small", "base"},
                                 {{"--card", "0"}, {"--dtype", "f16"}, {"--repeats", "20"}},
                                 moe_ascend::check_on_card);
}
