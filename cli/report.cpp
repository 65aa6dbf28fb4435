#include "report.h"

#include <fmt/ranges.h>

namespace moemesh::cli {
namespace {

template <class Enum>
std::string_view value_name(Enum value) {
  return value_names(value).at(static_cast<size_t>(value));
}

Json formats_json(const ExpertWeights& weights) {
  Json formats;
  if (weights.gate.defined()) formats["gate"] = dtype_name(weights.gate.dtype());
  formats["up"] = dtype_name(weights.up.dtype());
  formats["down"] = dtype_name(weights.down.dtype());
  return formats;
}

std::string formats_text(const ExpertWeights& weights) {
  const Json formats = formats_json(weights);
  std::vector<std::string> parts;
  bool uniform = true;
  for (const auto& entry : formats.items()) {
    uniform = uniform && entry.value() == formats["up"];
    parts.push_back(entry.key() + " " + entry.value().get<std::string>());
  }
  return uniform ? formats["up"].get<std::string>() : fmt::to_string(fmt::join(parts, ", "));
}

std::string routing_text(const LayerSpec& spec) {
  const RoutingOptions& routing = spec.routing;
  std::string text(value_name(routing.score));
  if (routing.logit_bias.defined()) text += ", logit bias";
  if (routing.select_bias.defined()) text += ", selection bias";
  if (routing.groups > 1)
    text += fmt::format(", {} of {} groups", routing.top_groups, routing.groups);
  if (routing.renormalize) text += ", renormalised";
  if (routing.scale != 1) text += fmt::format(", times {}", routing.scale);
  if (spec.weight_input) text += ", applied to the input";
  return text;
}

}  // namespace

void print_json(const Json& report) {
  // Escaping all but ASCII keeps a file's names from putting control codes on the terminal.
  fmt::print("{}\n", report.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

void print_field(std::string_view name, std::string_view value) {
  fmt::print("{:<12}{}\n", printable(name) + " ", printable(value));
}

std::string joined(const Json& items) {
  std::vector<std::string> texts;
  for (const Json& item : items) {
    texts.push_back(item.is_string() ? item.get<std::string>() : item.dump());
  }
  return fmt::to_string(fmt::join(texts, ", "));
}

std::string bytes_text(int64_t bytes) {
  auto value = static_cast<double>(bytes);
  for (const char* unit : {"B", "kB", "MB", "GB"}) {
    if (value < 999.5) return fmt::format("{:.3g} {}", value, unit);
    value /= 1000;
  }
  return fmt::format("{:.3g} TB", value);
}

Json layer_json(const LayerSpec& spec) {
  return {{"family", spec.family},
          {"layer", spec.layer},
          {"hidden_size", spec.hidden_size()},
          {"expert_width", spec.expert_width()},
          {"num_experts", spec.num_experts()},
          {"top_k", spec.top_k},
          {"shared_width", spec.shared.up.defined() ? spec.shared.up.size(1) : 0},
          {"formats", formats_json(spec.experts)},
          {"activation", value_name(spec.expert_options.activation)},
          {"score", value_name(spec.routing.score)},
          {"renormalize", spec.routing.renormalize},
          {"scale", spec.routing.scale},
          {"groups", spec.routing.groups},
          {"top_groups", spec.routing.top_groups},
          {"bytes", spec.nbytes()}};
}

void print_layer(const LayerSpec& spec) {
  print_field("layer", fmt::format("{} {}: H {}, I {}, E {}, K {}, {}", spec.family, spec.layer,
                                   spec.hidden_size(), spec.expert_width(), spec.num_experts(),
                                   spec.top_k, bytes_text(spec.nbytes())));
  print_field("routing", routing_text(spec));
  print_field("experts", fmt::format("{}; {}", formats_text(spec.experts),
                                     value_name(spec.expert_options.activation)));
  if (spec.shared.up.defined()) {
    print_field("shared",
                fmt::format("{}; width {}{}", formats_text(spec.shared), spec.shared.up.size(1),
                            spec.shared_router.defined() ? ", gated" : ""));
  }
}

}  // namespace moemesh::cli
