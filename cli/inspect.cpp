#include <fmt/core.h>

#include <map>

#include "commands.h"
#include "report.h"
#include "workload.h"

namespace moemesh::cli {
namespace {

/// "0-3, 5"
std::string ranges_text(const std::vector<int>& numbers) {
  Json ranges = Json::array();
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return ranges.empty() ? "none" : joined(ranges);
}

struct TypeTotal {
  int64_t tensors = 0;
  int64_t bytes = 0;
  bool supported = false;
};

struct Inspection {
  std::map<std::string, TypeTotal> types;
  int64_t bytes = 0;
  std::vector<int> layers;
  std::optional<LayerSpec> layer;
  std::string problem;  ///< Why there is no layer.
};

Inspection examine(const Checkpoint& checkpoint, std::optional<int> number) {
  Inspection found;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    TypeTotal& total = found.types[tensor.type];
    total = {total.tensors + 1, total.bytes + tensor.bytes, tensor.supported};
    found.bytes += tensor.bytes;
  }
  // A file that cannot run is when its list of tensors is needed most.
  try {
    found.layers = moe_layers(checkpoint);
    found.layer = model_layer(checkpoint, number);
  } catch (const Error& error) {
    found.problem = error.what();
  }
  return found;
}

Json inspection_json(const Checkpoint& checkpoint, const Inspection& found, bool list_tensors) {
  Json report = {
      {"path", checkpoint.path()},   {"container", checkpoint.container()},
      {"files", checkpoint.files()}, {"model_type", checkpoint.model_type()},
      {"bytes", found.bytes},        {"types", Json::object()},
      {"moe_layers", found.layers},  {"layer", found.layer ? layer_json(*found.layer) : Json()}};
  for (const auto& [name, total] : found.types) {
    report["types"][name] = {
        {"tensors", total.tensors}, {"bytes", total.bytes}, {"supported", total.supported}};
  }
  if (!found.layer) report["problem"] = found.problem;
  if (!list_tensors) return report;
  Json& tensors = report["tensors"] = Json::array();
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    tensors.push_back({{"name", tensor.name},
                       {"type", tensor.type},
                       {"shape", tensor.shape},
                       {"bytes", tensor.bytes},
                       {"file", tensor.file}});
  }
  return report;
}

void print_inspection(const Checkpoint& checkpoint, const Inspection& found, bool list_tensors) {
  const size_t files = checkpoint.files().size();
  print_field("model", checkpoint.model_type().empty() ? "unknown" : checkpoint.model_type());
  print_field("files", fmt::format("{} {} file{}, {}", files, checkpoint.container(),
                                   files == 1 ? "" : "s", bytes_text(found.bytes)));
  for (const auto& [name, total] : found.types) {
    print_field("  " + name,
                fmt::format("{} tensor{}, {}{}", total.tensors, total.tensors == 1 ? "" : "s",
                            bytes_text(total.bytes), total.supported ? "" : ", not supported"));
  }
  print_field("MoE layers", ranges_text(found.layers));
  if (found.layer) print_layer(*found.layer);
  if (!list_tensors) return;
  fmt::print("\n");
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    fmt::print("{:<9} {:<22} {}\n", printable(tensor.type), "[" + joined(tensor.shape) + "]",
               printable(tensor.name));
  }
}

}  // namespace

int inspect(const InspectOptions& options) {
  const Checkpoint checkpoint = Checkpoint::open(options.model);
  const Inspection found = examine(checkpoint, options.layer);
  if (options.json) {
    print_json(inspection_json(checkpoint, found, options.tensors));
  } else {
    print_inspection(checkpoint, found, options.tensors);
  }
  if (!found.layer) throw InvalidArgument(found.problem);
  return 0;
}

}  // namespace moemesh::cli
