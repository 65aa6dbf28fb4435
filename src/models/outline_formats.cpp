#include "models/outline_formats.h"

#include <algorithm>

#include "core/check.h"
#include "core/formats.h"

namespace moemesh::io {
namespace {

using enum DType;
using Mix = Quantisation::Mix;
using enum Quantisation::Layers;

// As they come out for a model with many experts, with an importance matrix where one is usual.
constexpr std::array kMixes = {
    Mix{"iq1_s", IQ1_S, Q2_K, FirstEighth, Q4_K, IQ2_XXS, Q2_K},
    Mix{"iq1_m", IQ1_M, Q2_K, FirstEighth, Q4_K, IQ2_XXS, Q2_K},
    Mix{"iq2_xxs", IQ2_XXS, Q2_K, FirstEighth, Q4_K, {}, Q2_K},
    Mix{"iq2_xs", IQ2_XS, Q2_K, FirstEighth, Q4_K, {}, Q2_K},
    Mix{"iq2_s", IQ2_XS, IQ3_S, FirstEighth, Q4_K, IQ3_S, IQ3_S},
    Mix{"iq2_m", IQ2_S, IQ3_S, FirstEighth, Q4_K, IQ3_S, IQ3_S},
    Mix{"iq3_xxs", IQ3_XXS, {}, All, Q4_K, IQ3_S, IQ3_S},
    Mix{"iq3_xs", IQ3_S, {}, All, Q4_K},
    Mix{"iq3_m", IQ3_S, Q4_K, FirstEighth, Q4_K, Q4_K},
    Mix{"q2_k_s", Q2_K, Q4_K, FirstEighth, Q4_K},
    Mix{"q2_k", Q2_K, Q3_K, All, Q4_K, Q3_K},
    Mix{"q3_k_s", Q3_K},
    Mix{"q3_k_m", Q3_K, Q4_K, All, Q4_K, Q4_K},
    Mix{"q3_k_l", Q3_K, Q5_K, All, Q5_K, Q5_K},
    Mix{"q4_k_s", Q4_K, Q5_K, FirstEighth},
    Mix{"q4_k_m", Q4_K, Q6_K, Half, Q5_K},
    Mix{"q5_k_s", Q5_K},
    Mix{"q5_k_m", Q5_K, Q6_K, Half},
    Mix{"mxfp4_moe", MXFP4},
};

std::optional<Mix> find_mix(std::string_view name) {
  const auto* found = std::ranges::find(kMixes, name, &Mix::name);
  return found == kMixes.end() ? std::nullopt : std::optional(*found);
}

Mix plain_mix(std::string_view name) {
  try {
    const DType format = as_weight_format(parse_dtype(name));
    if (is_weight_format(format)) return {"", format};
  } catch (const InvalidArgument&) {
    // The message below also has the mixes.
  }
  std::vector<std::string_view> names(kMixes.size());
  std::ranges::transform(kMixes, names.begin(), &Mix::name);
  fail("'{}' is no weight format; expected one of {}, or a mix: {}", name,
       format_names(is_weight_format), fmt::join(names, ", "));
}

bool is_among(Quantisation::Layers chosen, const MatrixPlace& place) {
  const int64_t eighth = place.layers / 8;
  if (chosen == All || place.layer < eighth) return true;
  return chosen == Half && (place.layer >= 7 * place.layers / 8 || (place.layer - eighth) % 3 == 2);
}

double bits_of(DType dtype) {
  return 8.0 * format_of(dtype).block_bytes / format_of(dtype).block_values;
}

/// Rows that are no whole number of blocks take a format with smaller ones.
DType fitted(DType wanted, int64_t columns) {
  if (columns % format_of(wanted).block_values == 0) return wanted;
  if (columns % 32 != 0) return Float16;
  if (wanted == Q4_K) return Q5_0;
  if (wanted == Q5_K) return Q5_1;
  if (wanted == Q2_K || wanted == Q3_K) return Q4_0;
  return wanted == Q6_K ? Q8_0 : IQ4_NL;
}

}  // namespace

Quantisation::Quantisation(std::string_view name) {
  std::string known = lower_case(name);
  const bool is_unsloth = known.starts_with("ud-");
  if (is_unsloth) known.erase(0, 3);
  const bool is_larger = !find_mix(known) && (known.ends_with("_k_xl") || known.ends_with("_k_l"));
  if (is_larger) {
    known.erase(known.rfind('_'));
    if (find_mix(known + "_m")) known += "_m";
    if (known == "q8_k") known = "q8_0";
  }
  mix_ = find_mix(known) ? *find_mix(known) : plain_mix(known);
  if (is_unsloth || is_larger) {
    warning_ = fmt::format(
        "{} is its publisher's own mix, and is taken for {}; the file's first megabytes give its "
        "size",
        name, known);
  }
}

DType Quantisation::wanted_for(const MatrixPlace& place, const Dims& shape) const {
  const DType usual = mix_.usual;
  if (place.kind == MatrixKind::Router) return Float32;
  if (usual == MXFP4) return shape.size() == 3 ? MXFP4 : Q8_0;
  switch (place.kind) {
    case MatrixKind::Head:
      if (format_of(usual).gguf_id < 0 || bits_of(usual) >= bits_of(Q6_K)) return usual;
      return mix_.embedding ? Q5_K : Q6_K;
    case MatrixKind::Embedding:
      return mix_.embedding.value_or(usual);
    case MatrixKind::Down:
      return is_among(mix_.down_layers, place) ? mix_.down.value_or(usual) : usual;
    case MatrixKind::Gate: {
      const bool is_inner = place.layer >= place.layers / 8 && place.layer < 7 * place.layers / 8;
      return mix_.name == "iq3_xs" && is_inner ? IQ3_XXS : usual;
    }
    case MatrixKind::Value:
      return mix_.value.value_or(usual);
    case MatrixKind::Output:
      return mix_.output.value_or(usual);
    default:
      return usual;
  }
}

Tensor Quantisation::outline(const MatrixPlace& place, const Dims& shape) const {
  return outline_in(fitted(wanted_for(place, shape), shape.back()), shape);
}

Tensor outline_in(DType format, const Dims& shape) {
  const Storage storage = usual_storage(format);
  Tensor codes = Tensor::view(nullptr, shape, storage.dtype);
  if (!storage.scale_dtype) return codes;
  Tensor::Sides sides;
  for (const Side side : kSides) {
    if (const auto dtype = storage.side_dtype(side)) {
      sides.at(static_cast<size_t>(side)) =
          Tensor::view(nullptr, storage.side_shape(side, shape), *dtype);
    }
  }
  return codes.with_sides(std::move(sides), storage.scale_block);
}

void add_weights(ModelOutline::Weights& weights, const Tensor& outline) {
  weights.values += outline.numel();
  weights.bytes += outline.nbytes();
}

}  // namespace moemesh::io
