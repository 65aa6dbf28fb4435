// Chains the operators on a card, and checks their accuracy, a captured graph and their time.
#include "aclnn/acl_device.h"
#include "host/program.h"
#include "host/reference.h"

namespace moe_ascend {
namespace {

constexpr const char* kUsage =
    "usage: moe_aclnn_check [SHAPE...] [--card N] [--dtype f16|bf16|int8] [--repeats N]\n"
    "                       [--layer plain|deepseek|gpt-oss]\n"
    "SHAPE is small, base, qwen3-30b or T,H,I,E,K; the default is small and base.\n";

// The graph is captured on other tokens than it is replayed on, as in a server.
bool replays_alike(AclDevice& device, DeviceLayer& layer, const Problem& problem,
                   std::function<void()>& replay) {
  const std::vector<double> expected = layer.y();
  layer.set_x({problem.x.rbegin(), problem.x.rend()});
  layer.run_all();
  replay = device.capture([&layer] { layer.run_all(); });
  layer.set_x(problem.x);
  replay();
  return layer.y() == expected;
}

bool check_on_card(const std::string& shape, const Flags& flags) {
  const int repeats = parse_count(flags, "--repeats", 1);
  const Problem problem = problem_of(shape, flags);
  AclDevice device(parse_count(flags, "--card", 0));
  std::printf("== %s on %s, %s, %s\n", shape.c_str(), device.soc_name().c_str(),
              name_of(problem.matrix_type), flags.at("--layer").c_str());
  DeviceLayer layer(device, problem);
  layer.run_all();
  if (!print_layer_check(problem, layer)) return false;
  const std::vector<double> y = layer.y();
  std::function<void()> replay;
  const bool replays = replays_alike(device, layer, problem, replay);
  std::printf("  a captured graph %s\n", replays ? "gives the same bits" : "DIFFERS");

  const auto time = [&](const char* name, const std::function<void()>& step) {
    const float total = device.milliseconds_of([&] {
      for (int i = 0; i < repeats; ++i) step();
    });
    const double each = static_cast<double>(total) / repeats;
    std::printf("  %-24s %.4f ms\n", name, each);
    return each;
  };
  std::printf("\nMean time of %d launches\n", repeats);
  time("routing", [&layer] { layer.route(); });
  const double ffn_milliseconds = time("FFN", [&layer] { layer.expert_ffn(); });
  time("combine", [&layer] { layer.combine(); });
  time("all three", [&layer] { layer.run_all(); });
  time("all three, as a graph", replay);
  const auto bytes = static_cast<double>(touched_weight_bytes(problem, layer.ids()));
  std::printf("  the FFN reads its weights at %.0f GB/s\n", bytes / ffn_milliseconds / 1e6);

  // A race on the card would show as a result that changes from run to run.
  const bool stable = layer.y() == y;
  std::printf("  the last result %s the first\n\n", stable ? "equals" : "DIFFERS from");
  return replays && stable;
}

}  // namespace
}  // namespace moe_ascend

int main(int argc, char** argv) {
  return moe_ascend::run_program(
      {argv + 1, argv + argc}, moe_ascend::kUsage, {"small", "base"},
      {{"--card", "0"}, {"--dtype", "f16"}, {"--layer", "plain"}, {"--repeats", "20"}},
      moe_ascend::check_on_card);
}
