// The subcommands. Each returns the exit status; main.cpp fills in their options.
#pragma once

#include <moemesh/machine.h>

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace moemesh::cli {

/// A call that is wrong whatever the files hold; exit status 2.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// What the user says of the ranks' machines.
struct MachineOptions {
  std::optional<double> flops, bandwidth, link, latency;

  [[nodiscard]] Machine over(const Machine& usual = {}) const {
    return {flops.value_or(usual.flops), bandwidth.value_or(usual.bandwidth),
            link.value_or(usual.link), latency.value_or(usual.latency)};
  }
};

/// Which layer `run` and `bench` work on, and how they run it.
struct LayerOptions {
  std::string model;
  std::optional<int> layer;
  std::string shape;
  std::string device = "cpu";
  std::string dtype;
  std::string mesh;
  std::string plan = "auto";
  MachineOptions machine;
  uint64_t seed = 0;
  int threads = 0;
  std::string pack = "compact";
  bool exact = false;
  bool batch_invariant = false;
};

struct RunOptions {
  LayerOptions layer;
  std::string format = "f16";
  std::string input;
  std::string output;
  std::string trace;
  std::optional<int64_t> tokens;
  bool check = false;
  std::optional<double> tolerance;
  bool json = false;
};

struct BenchOptions {
  LayerOptions layer;
  std::vector<std::string> formats = {"f16"};
  std::vector<int64_t> tokens = {1, 8, 128, 512};
  double seconds = 1;
  bool json = false;
};

struct InspectOptions {
  std::string model;
  std::optional<int> layer;
  bool tensors = false;
  bool json = false;
};

struct ExplainOptions {
  LayerOptions layer;
  std::string format = "f16";
  std::optional<int64_t> tokens;
  std::string op;
  std::vector<std::string> inputs;
  std::vector<std::string> attributes;
  std::string tie_break = "cost";
  bool json = false;
};

struct PlanOptions {
  std::string model;
  std::string format;
  int64_t ranks = 1;
  std::optional<double> memory;
  int64_t context = 4096;
  int64_t slots = 1;
  std::string cache = "f16";
  std::string plan = "auto";
  std::string pack = "auto";
  MachineOptions machine;
  int threads = 0;
  bool json = false;
};

struct LlamaOptions {
  std::string pack;
  std::string plan;
  std::string trace;
  std::string program;
  std::span<char*> arguments;
};

/// The path of the library that `moemesh llama` preloads.
std::string llama_library();

int run(const RunOptions& options);
int bench(const BenchOptions& options);
int inspect(const InspectOptions& options);
int explain(const ExplainOptions& options);
int plan(const PlanOptions& options);
int info(bool json);
/// Becomes the program, except on the ranks that only hold experts.
int llama(const LlamaOptions& options);

}  // namespace moemesh::cli
