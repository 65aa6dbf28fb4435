// Turns the options that `run` and `bench` share into a layer.
#pragma once

#include <fmt/core.h>
#include <moemesh/moemesh.h>

#include <optional>
#include <string>
#include <vector>

#include "commands.h"

namespace moemesh::cli {

/// Runs a library call that depends only on the command line, so that its refusal is a wrong call.
template <class Call>
auto checking(std::string_view option, Call call) {
  try {
    return call();
  } catch (const InvalidArgument& error) {
    throw UsageError(fmt::format("{}: {}", option, error.what()));
  }
}

/// What --format names.
DType weight_format(const std::string& name);

/// Checks the options and the formats' names, and applies the library's settings. Throws
/// UsageError, before any long work.
void apply_options(const LayerOptions& options, const std::vector<std::string>& formats);

/// The model's layer as views of its files, or random weights in `format`.
LayerSpec choose_layer(const LayerOptions& options, const std::string& format);

/// Layer `number`, or the first MoE layer.
LayerSpec model_layer(const Checkpoint& checkpoint, std::optional<int> number);

MoeLayer load_layer(const LayerSpec& spec, const LayerOptions& options);

/// The dtype of a random input: --dtype, or what suits the device.
DType input_dtype(const LayerOptions& options, const LayerSpec& spec);

/// "cpu (avx2), 2 threads, packed"
std::string placement_text(const LayerOptions& options);

}  // namespace moemesh::cli
