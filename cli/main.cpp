// The command line's grammar and exit statuses. Only this file includes CLI11.
#include <fmt/core.h>
#include <moemesh/moemesh.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "commands.h"
#include "quantity.h"

namespace moemesh::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongCall = 2;
constexpr uint64_t kMostTokens = uint64_t{1} << 24;

/// For Option::transform. CLI11 alone would read 010 as 8, and -1 as a huge unsigned number.
CLI::Validator whole_number(uint64_t least, uint64_t most) {
  const auto rewrite = [least, most](std::string& text) {
    uint64_t value = 0;
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error != std::errc() || stop != end || value < least || value > most) {
      return fmt::format("expected a whole number from {} to {}; got '{}'", least, most, text);
    }
    text = std::to_string(value);
    return std::string();
  };
  return {rewrite, ""};
}

/// CLI::NonNegativeNumber would let NaN through.
std::string unless_non_negative(const std::string& text) {
  char* stop = nullptr;
  const double value = std::strtod(text.c_str(), &stop);
  if (*stop == '\0' && std::isfinite(value) && value >= 0) return {};
  return fmt::format("expected a number from 0; got '{}'", text);
}

void add_quantity(CLI::App& command, const char* name, std::optional<double>& value,
                  const char* help, Quantity quantity, const char* example) {
  const auto rewrite = [=](std::string& text) {
    const std::optional<double> number = parse_quantity(text, quantity);
    if (!number)
      return fmt::format("expected a value with a unit, such as {}; got '{}'", example, text);
    text = fmt::format("{}", *number);
    return std::string();
  };
  command.add_option(name, value, help)->transform(CLI::Validator(rewrite, ""))->type_name("VALUE");
}

void add_machine(CLI::App& command, MachineOptions& options) {
  add_quantity(command, "--flops", options.flops, "What a rank computes in a second, as in 2T",
               Quantity::Flops, "500G");
  add_quantity(command, "--bandwidth", options.bandwidth,
               "How fast a rank reads its memory, as in 200GB/s", Quantity::MemoryRate, "200GB/s");
  add_quantity(command, "--link", options.link, "How fast ranks send to each other, as in 10Gbit/s",
               Quantity::LinkRate, "1.25GB/s or 10Gbit/s");
  add_quantity(command, "--latency", options.latency,
               "How long a message takes one way, as in 50us", Quantity::Seconds, "50us");
}

CLI::Validator one_of(std::vector<std::string> names) {
  return CLI::IsMember(std::move(names), CLI::ignore_case);
}

std::string in_lower_case(const std::string& name) { return CLI::detail::to_lower(name); }

/// What --help says around a subcommand's options.
struct Help {
  const char* name;
  const char* summary;
  const char* example;
};

CLI::App& add_described(CLI::App& app, const Help& help) {
  return *app.add_subcommand(help.name, help.summary)
              ->footer(fmt::format("Example:\n  {}", help.example));
}

/// An unset shell variable, as in --input "$X", must not pass for an option that was left out.
void refuse_empty_values(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    if (option->get_expected_min() == 0) continue;  // a flag
    option->check([](const std::string& text) { return text.empty() ? "the value is empty" : ""; });
  }
}

/// Adds a subcommand with --json. Once it is parsed, `action` runs and sets `status`.
template <class Action>
CLI::App& add_command(CLI::App& app, const Help& help, bool& json, int& status, Action action) {
  CLI::App& command = add_described(app, help);
  command.add_flag("--json", json, "Print one JSON object instead of text");
  command.callback([&status, action] { status = action(); });
  return command;
}

CLI::Option* add_model(CLI::App& command, std::string& model, std::optional<int>& layer) {
  auto* path = command.add_option("MODEL", model, "A Hugging Face folder, .safetensors or .gguf");
  command
      .add_option("--layer", layer, "The model's own layer number; default: its first MoE layer")
      ->transform(whole_number(0, INT_MAX))
      ->needs(path);
  return path;
}

/// `format` is the command's own --format, which only random weights have.
void add_layer_choice(CLI::App& command, LayerOptions& options, CLI::Option* format) {
  auto* model = add_model(command, options.model, options.layer);
  format->excludes(model);
  command
      .add_option("--shape", options.shape,
                  "Random weights instead of a model: small, base, qwen3-30b or T,H,I,E,K")
      ->transform(in_lower_case)
      ->excludes(model);
  command.add_option("--dtype", options.dtype, "The dtype of x")
      ->transform(one_of({"f32", "f16", "bf16", "fp32", "fp16", "float32", "float16", "bfloat16"}));
  auto* mesh = command.add_option("--mesh", options.mesh, "The ranks' grid, as in 4 or ep=2,tp=2");
  command
      .add_option("--plan", options.plan,
                  "What to cut along mesh dims not named ep, tp or dp; default: auto")
      ->transform(one_of({"auto", "ep", "ep-a2a", "tp"}))
      ->needs(mesh);
  add_machine(command, options.machine);
  command.add_flag("--batch-invariant", options.batch_invariant,
                   "Make each token's result independent of its batch");
}

void add_pack_option(CLI::App& command, std::string& choice, const std::string& usual) {
  command
      .add_option("--pack", choice,
                  "The weights' layout; off reads them in place. Default: " + usual)
      ->transform(one_of({"auto", "off", "compact", "fast"}));
}

void add_layer_options(CLI::App& command, LayerOptions& options, CLI::Option* format) {
  add_layer_choice(command, options, format);
  command
      .add_option("--device", options.device,
                  "Where to run: cpu, ascend, ascend:N, ascend:local or ascend-sim")
      ->transform(in_lower_case);
  command
      .add_option("--threads", options.threads,
                  "How many threads to use; default: one for each core")
      ->transform(whole_number(0, INT_MAX));
  command.add_option("--seed", options.seed, "The seed of the random weights and inputs")
      ->transform(whole_number(0, UINT64_MAX));
  add_pack_option(command, options.pack, "compact");
  command.add_flag("--exact", options.exact, "Never round activations to int8 or bfloat16");
}

void add_run(CLI::App& app, RunOptions& options, int& status) {
  CLI::App& command =
      add_command(app, {"run", "Run one MoE layer", "moemesh run --shape small --check"},
                  options.json, status, [&options] { return run(options); });
  add_layer_options(
      command, options.layer,
      command.add_option("--format", options.format,
                         "The random weights' format, from `moemesh info`; default: f16"));
  auto* input =
      command.add_option("--input", options.input, "The input [..., H], as .npy; default: random");
  command.add_option("--output", options.output, "Where to write the result, as .npy");
  command.add_option("--trace", options.trace, "Where to write the call's ops, for Perfetto");
  command.add_option("--tokens", options.tokens, "The length of the random input")
      ->transform(whole_number(0, kMostTokens))
      ->excludes(input);
  auto* check = command.add_flag("--check", options.check, "Compare with a float64 reference");
  command.add_option("--tolerance", options.tolerance, "The relative L2 error that passes")
      ->check(unless_non_negative)
      ->needs(check);
}

void add_bench(CLI::App& app, BenchOptions& options, int& status) {
  CLI::App& command = add_command(app,
                                  {"bench", "Time a layer against this machine's limits",
                                   "moemesh bench --shape qwen3-30b --format q4_k --tokens 1,128"},
                                  options.json, status, [&options] { return bench(options); });
  // Without allow_extra_args(false), a list would swallow a MODEL that follows it.
  add_layer_options(command, options.layer,
                    command
                        .add_option("--format", options.formats,
                                    "The random weights' formats, as in q4_k,q8_0; default: f16")
                        ->delimiter(',')
                        ->allow_extra_args(false));
  command.add_option("--tokens", options.tokens, "Tokens per call; default: 1,8,128,512")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(whole_number(1, kMostTokens));
  command.add_option("--seconds", options.seconds, "The least time for each row; default: 1")
      ->check(unless_non_negative);
}

void add_inspect(CLI::App& app, InspectOptions& options, int& status) {
  CLI::App& command = add_command(app,
                                  {"inspect", "Describe a checkpoint without reading weights",
                                   "moemesh inspect model.gguf --tensors"},
                                  options.json, status, [&options] { return inspect(options); });
  add_model(command, options.model, options.layer)->required();
  command.add_flag("--tensors", options.tensors, "List every tensor");
}

void add_explain(CLI::App& app, ExplainOptions& options, int& status) {
  CLI::App& command = add_command(app,
                                  {"explain", "Show layouts and bytes on a mesh, without ranks",
                                   "moemesh explain --shape qwen3-30b --mesh ep=2,tp=2"},
                                  options.json, status, [&options] { return explain(options); });
  add_layer_choice(
      command, options.layer,
      command.add_option("--format", options.format, "The random weights' format; default: f16"));
  command.get_option("--mesh")->required();
  command
      .add_option("--tokens", options.tokens,
                  "The tokens in one call; default: the shape's, or 128")
      ->transform(whole_number(0, kMostTokens));
  auto* op = command.add_option("--op", options.op, "An op to explain instead of a layer");
  for (const char* name : {"MODEL", "--shape", "--format", "--dtype", "--plan", "--tokens"}) {
    op->excludes(name);
  }
  command
      .add_option("--input", options.inputs,
                  "Each of the op's tensors, as [NAME=]SHAPE[:PLACEMENTS[:DTYPE]], such as "
                  "64x32:S0,R; or none")
      ->allow_extra_args(false)
      ->needs(op);
  command.add_option("--attr", options.attributes, "Each of its other arguments, as NAME=VALUE")
      ->allow_extra_args(false)
      ->needs(op);
  command
      .add_option("--tie-break", options.tie_break,
                  "Take the cheapest layout, as ops do, or the first, as Paddle does")
      ->transform(one_of({"cost", "first"}))
      ->needs(op);
}

void add_plan(CLI::App& app, PlanOptions& options, int& status) {
  CLI::App& command = add_command(
      app,
      {"plan", "Say whether a model fits on some ranks, and how fast it runs",
       "moemesh plan config.json --format Q4_K_M --context 32768 --ranks 2 --memory 128GB"},
      options.json, status, [&options] { return plan(options); });
  command
      .add_option("MODEL", options.model,
                  "A config.json, a Hugging Face folder, or a .gguf or its first megabytes")
      ->required();
  command.add_option("--format", options.format,
                     "The weights' format, as in Q4_K_M; default: the model's own");
  command.add_option("--ranks", options.ranks, "How many ranks serve it; default: 1")
      ->transform(whole_number(1, 4096));
  add_quantity(command, "--memory", options.memory,
               "The memory of each rank, as in 128GB; default: what is free here", Quantity::Bytes,
               "128GB");
  command.add_option("--context", options.context, "The tokens that all slots hold; default: 4096")
      ->transform(whole_number(0, kMostTokens));
  command.add_option("--slots", options.slots, "The conversations served at once; default: 1")
      ->transform(whole_number(1, 256));
  command.add_option("--cache-type", options.cache, "The KV cache's format; default: f16")
      ->transform(one_of({"f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"}));
  command.add_option("--plan", options.plan, "How ranks share the experts; default: auto")
      ->transform(one_of({"auto", "ep", "tp"}));
  add_pack_option(command, options.pack, "auto");
  add_machine(command, options.machine);
  command
      .add_option("--threads", options.threads,
                  "The threads that measure --flops and --bandwidth here")
      ->transform(whole_number(0, INT_MAX));
}

CLI::App& add_llama(CLI::App& app, LlamaOptions& options, int& status) {
  CLI::App& command = add_described(app, {"llama", "Run any program of llama.cpp on moemesh",
                                          "moemesh llama llama-bench -m model.gguf"});
  add_pack_option(command, options.pack, "auto");
  command
      .add_option("--plan", options.plan,
                  "How the ranks of mpirun share the experts; default: auto")
      ->transform(one_of({"auto", "ep", "tp"}));
  command.add_option("--trace", options.trace,
                     "Where to write moemesh's calls at exit, for Perfetto");
  command.add_option("PROGRAM", options.program, "The program to run, and then its arguments")
      ->required();
  command.callback([&options, &status] { status = llama(options); });
  return command;
}

/// The Python package's command takes these before this program starts.
void add_python_commands(CLI::App& app) {
  for (const Help& help :
       {Help{"serve", "Serve a model with the OpenAI API", "moemesh serve model.gguf"},
        Help{"compare", "Time a model here, with and without moemesh",
             "moemesh compare model.gguf"}}) {
    add_described(app, help).allow_extras()->callback([name = help.name] {
      throw std::runtime_error(
          fmt::format("{} is in the Python package: pip install '.[serve]'", name));
    });
  }
}

/// How many of the words are ours. Those after `moemesh llama`'s PROGRAM never meet the parser.
int count_own_words(const CLI::App& llama, std::span<char*> words) {
  const int count = static_cast<int>(words.size());
  if (count < 2 || words[1] != llama.get_name()) return count;
  int program = 2;
  while (program < count && words[program][0] == '-') {
    const CLI::Option* option = llama.get_option_no_throw(words[program]);
    program += option != nullptr && option->get_expected_min() > 0 ? 2 : 1;
  }
  return std::min(program + 1, count);
}

int parse_and_run(int argc, char** argv) {
  CLI::App app("Runs Mixture-of-Experts models on CPUs, Ascend cards and MPI ranks", "moemesh");
  app.set_version_flag("--version", version());
  app.require_subcommand(0, 1);

  app.footer("Example:\n  moemesh serve model.gguf");
  add_python_commands(app);

  int status = 0;
  RunOptions run_options;
  BenchOptions bench_options;
  InspectOptions inspect_options;
  ExplainOptions explain_options;
  PlanOptions plan_options;
  LlamaOptions llama_options;
  bool info_json = false;
  const int own_words = count_own_words(add_llama(app, llama_options, status), {argv, argv + argc});
  llama_options.arguments = {argv + own_words, argv + argc};
  add_run(app, run_options, status);
  add_bench(app, bench_options, status);
  add_inspect(app, inspect_options, status);
  add_explain(app, explain_options, status);
  add_plan(app, plan_options, status);
  add_command(
      app,
      {"info", "Show the kernels, devices and models that this build has", "moemesh info --json"},
      info_json, status, [&info_json] { return info(info_json); });
  for (CLI::App* command : app.get_subcommands(/*filter=*/nullptr)) refuse_empty_values(*command);

  try {
    app.parse(own_words, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kWrongCall;
  }
  if (std::fflush(stdout) != 0) throw FileError("cannot write to standard output");
  return status;
}

int complain(const char* message, int status) {
  std::fflush(stdout);
  std::fprintf(stderr, "moemesh: %s\n", printable(message).c_str());
  if (status == kWrongCall) std::fputs("Run with --help for the options.\n", stderr);
  return status;
}

}  // namespace
}  // namespace moemesh::cli

int main(int argc, char** argv) {
  using namespace moemesh::cli;
  try {
    return parse_and_run(argc, argv);
  } catch (const UsageError& error) {
    return complain(error.what(), kWrongCall);
  } catch (const moemesh::OutOfMemory& error) {
    return complain(error.what(), kFailed);
  } catch (const std::bad_alloc&) {
    return complain("out of memory", kFailed);
  } catch (const std::exception& error) {
    return complain(error.what(), kFailed);
  }
}
