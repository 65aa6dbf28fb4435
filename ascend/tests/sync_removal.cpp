// Removes each synchronisation of the real kernels in turn, and expects the emulator to notice.
// One that it does not notice must say why in a comment that starts with "redundant:".
#include <dirent.h>

#include <cstdio>
#include <fstream>
#include <map>
#include <memory>

#include "tests/layer_checks.h"

namespace ascend_test {
namespace {

using ascend_sim::SourceLine;
using Lines = std::set<SourceLine>;

// Every line of op_kernel/ that synchronises, with its text. Tests run in ascend/.
std::map<SourceLine, std::string> find_syncs() {
  std::map<SourceLine, std::string> syncs;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("op_kernel"), closedir);
  expect(folder != nullptr, "op_kernel/ is not in the current folder");
  while (const dirent* entry = readdir(folder.get())) {
    std::ifstream file(std::string("op_kernel/") + entry->d_name);
    bool in_macro = false;
    int number = 0;
    for (std::string line; std::getline(file, line);) {
      ++number;
      const bool defines = in_macro || line.rfind("#define", 0) == 0;
      in_macro = defines && line.back() == '\\';
      const std::string code = defines ? "" : line.substr(0, line.find("//"));
      for (const char* call :
           {"PipeBarrier<", "MOE_FENCE(", "SetFlag<", "WaitFlag", "SyncAll", ".EnQue(", ".End(",
            "MOE_FORGET_CACHED_SCALARS(", "DataCacheClean"}) {
        if (code.find(call) != std::string::npos) syncs[{entry->d_name, number}] = line;
      }
    }
  }
  return syncs;
}

// One operator on one input, and the synchronisations that it passes.
struct Probe {
  Problem problem;
  void (DeviceLayer::*op)();
  std::vector<int32_t> ids{};
  Lines syncs{};

  // Throws the emulator's Fault. The other operators only prepare the inputs.
  Lines run(const Lines& removed) const {
    SimDevice device(soc_with(2));
    DeviceLayer layer(device, problem);
    if (op != &DeviceLayer::route) layer.route();
    if (!ids.empty()) layer.set_ids(ids);
    if (op == &DeviceLayer::combine) layer.expert_ffn();
    device.set_options({1, removed, true});
    (layer.*op)();
    return device.last_report().syncs;
  }
};

void add_routing_probes(std::vector<Probe>& probes) {
  for (const Dimensions& size :
       {Dimensions{70, 8, 1, 4, 2}, {70, 8, 1, 300, 2}, {1100, 8, 1, 4, 2}}) {
    for (int options = 0; options < 6; ++options) {
      Problem problem = problem_held(Holding::kApart, size, Type::kFloat16);
      problem.routing.score = static_cast<Score>(options / 2);
      problem.routing.renormalize = options % 2 == 0;
      probes.push_back({problem, &DeviceLayer::route});
    }
  }
  for (const GroupScore group_score : {GroupScore::kTop2, GroupScore::kMax}) {
    Problem problem = problem_like("deepseek", {70, 8, 1, 16, 2}, Type::kFloat16);
    problem.routing.group_score = group_score;
    problem.logit_bias = problem.select_bias;
    probes.push_back({problem, &DeviceLayer::route});
  }
}

void add_ffn_probes(std::vector<Probe>& probes) {
  for (const Type type : kMatrixTypes) {
    for (const auto activation : kActivations) {
      const char* style = activation == Activation::kGeluTanh || activation == Activation::kRelu2
                              ? "deepseek"
                              : "gpt-oss";
      Problem problem = problem_like(style, {6, 8, 80, 2, 2}, type);
      problem.ffn.activation = activation;
      problem.gated = type != Type::kBfloat16;
      if (!problem.gated) hold(problem, Holding::kApart);
      probes.push_back({problem, &DeviceLayer::expert_ffn});
    }
    for (const Dimensions& size : {Dimensions{6, 300, 300, 6, 2}, {560, 8, 8, 3, 2}}) {
      Problem problem = make_problem(size, type);
      problem.weight_input = size.tokens == 6;
      probes.push_back({problem, &DeviceLayer::expert_ffn});
    }
  }
  probes.push_back({make_problem({1, 8, 2100, 1, 1}, Type::kFloat16), &DeviceLayer::expert_ffn});
  probes.push_back(
      {problem_like("gpt-oss", {120, 8, 8, 1, 1}, Type::kBfloat16), &DeviceLayer::expert_ffn});
}

std::vector<Probe> make_probes() {
  std::vector<Probe> probes;
  add_routing_probes(probes);
  add_ffn_probes(probes);
  for (const char* format : {"act-order-vector", "act-order-cube", "q8_0-vector", "q8_0-cube"}) {
    probes.push_back({make_problem({2, 96, 96, 3, 2}, format), &DeviceLayer::expert_ffn});
  }
  probes.push_back({make_problem({9, 8, 8, 4, 2}, Type::kFloat16), &DeviceLayer::combine});
  for (const auto op : {&DeviceLayer::expert_ffn, &DeviceLayer::combine}) {
    probes.push_back(
        {problem_held(Holding::kApart, {2, 8, 8, 2, 2}, Type::kFloat16), op, {-1, -2, 0, 1}});
  }
  for (Probe& probe : probes) probe.syncs = probe.run({});
  return probes;
}

// The rule that some probe breaks without these lines, or null.
const char* rule_broken(const std::vector<Probe>& probes, const Lines& removed) {
  for (const Probe& probe : probes) {
    if (probe.syncs.count(*removed.begin()) == 0) continue;
    try {
      probe.run(removed);
    } catch (const ascend_sim::Fault& fault) {
      return name_of(fault.rule());
    }
  }
  return nullptr;
}

std::vector<SourceLine> lines_with(const std::map<SourceLine, std::string>& syncs,
                                   const char* word) {
  std::vector<SourceLine> lines;
  for (const auto& [line, text] : syncs) {
    if (text.find(word) != std::string::npos) lines.push_back(line);
  }
  return lines;
}

}  // namespace

TEST(every_synchronisation_is_needed) {
  const auto syncs = find_syncs();
  const std::vector<Probe> probes = make_probes();
  Lines reached;
  for (const Probe& probe : probes) reached.insert(probe.syncs.begin(), probe.syncs.end());

  std::string problems;
  std::map<std::string, int> verdicts;
  for (const auto& [line, text] : syncs) {
    const std::string place = "\n  " + line.first + ":" + std::to_string(line.second);
    const char* rule = rule_broken(probes, {line});
    const bool excused = text.find("// redundant:") != std::string::npos;
    if (reached.erase(line) == 0) {
      problems += place + " is reached by no probe";
    } else if (excused != (rule == nullptr)) {
      problems += place + (excused ? " is marked redundant but needed" : " can go unnoticed");
    }
    ++verdicts[rule == nullptr ? "redundant" : rule];
  }
  expect(problems.empty(), problems);
  expect(reached.empty(), "the kernels synchronise on a line that the search missed");
  std::printf("%zu synchronisations removed one at a time:", syncs.size());
  for (const auto& [verdict, count] : verdicts) std::printf(" %d %s;", count, verdict.c_str());
  std::printf("\n");

  // Half of a hand-over missing is a plain deadlock. Both halves missing must show as a race.
  const std::vector<SourceLine> barriers = lines_with(syncs, "SyncAll<false>");
  CHECK(barriers.size() == 4);
  for (const std::vector<SourceLine>& both : {lines_with(syncs, "(kSlotFull)"),
                                              lines_with(syncs, "(kSlotFree)"),
                                              {barriers[0], barriers[2]},
                                              {barriers[1], barriers[3]}}) {
    const char* rule = rule_broken(probes, {both.begin(), both.end()});
    expect(rule != nullptr && rule != name_of(ascend_sim::Rule::kDeadlock) &&
               rule != name_of(ascend_sim::Rule::kFlag),
           "no race without " + syncs.at(both.front()));
  }
}

}  // namespace ascend_test
