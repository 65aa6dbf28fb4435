#include "models/weight_pieces.h"

#include <initializer_list>

namespace moemesh::io {
namespace {

using Endings = std::initializer_list<std::string_view>;

constexpr std::string_view kWeightLeaf = "weight";
const Endings kCodeSuffixes = {"_blocks", "_packed"};

/// The first that exists of `name` with a suffix, and of the siblings of "module.weight".
const TensorInfo* find_piece(const ModelFiles& model, const std::string& name, Endings suffixes,
                             Endings siblings = {}) {
  for (const std::string_view suffix : suffixes) {
    if (const TensorInfo* info = model.find(name + std::string(suffix))) return info;
  }
  if (!name.ends_with(".weight")) return nullptr;
  const std::string module = name.substr(0, name.size() - kWeightLeaf.size());
  for (const std::string_view sibling : siblings) {
    if (const TensorInfo* info = model.find(module + std::string(sibling))) return info;
  }
  return nullptr;
}

}  // namespace

const TensorInfo* find_weight(const ModelFiles& model, const std::string& name) {
  const TensorInfo* info = model.find(name);
  return info != nullptr ? info : find_piece(model, name, kCodeSuffixes, {"qweight"});
}

std::string unquantised_name(std::string codes_name) {
  for (const std::string_view suffix : kCodeSuffixes) {
    if (codes_name.ends_with(suffix)) codes_name.resize(codes_name.size() - suffix.size());
  }
  if (codes_name.ends_with(".qweight")) codes_name.erase(codes_name.rfind('q'), 1);
  return codes_name;
}

WeightPieces::WeightPieces(const ModelFiles& model, const std::string& name)
    : codes(find_weight(model, name)),
      scales(find_piece(model, name, {"_scale_inv", "_scale", "_scales", "_weight_scale"},
                        {"scale", "scales"})),
      zero_points(find_piece(model, name, {"_zero_point", "_offset"}, {"qzeros"})),
      groups(find_piece(model, name, {"_g_idx"}, {"g_idx"})),
      true_shape(find_piece(model, name, {"_shape"})),
      multiplier(find_piece(model, name, {"_scale_2", "_weight_scale_2"})),
      divisor(find_piece(model, name, {"_global_scale"})),
      smoothing(find_piece(model, name, {}, {"pre_quant_scale"})) {}

}  // namespace moemesh::io
