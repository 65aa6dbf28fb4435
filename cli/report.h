// What the commands' output has in common.
#pragma once

#include <moemesh/layer.h>

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace moemesh::cli {

using Json = nlohmann::ordered_json;

void print_json(const Json& report);

/// One line of a report, with the values of all lines in one column.
void print_field(std::string_view name, std::string_view value);

/// A JSON array of strings or numbers as "a, b, c".
std::string joined(const Json& items);

/// "1.61 GB"
std::string bytes_text(int64_t bytes);

Json layer_json(const LayerSpec& spec);
void print_layer(const LayerSpec& spec);

}  // namespace moemesh::cli
