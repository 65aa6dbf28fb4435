// Weight formats and layouts.
#include "moemesh/weights.h"

#include <array>

#include "arguments.h"
#include "convert.h"
#include "dist.h"
#include "gil.h"
#include "moemesh/checkpoint.h"
#include "moemesh/dist_tensor.h"

namespace moemesh::python {
namespace {

nb::object view_blocks(nb::handle raw, nb::handle format, nb::handle shape, nb::handle scales,
                       nb::handle block, nb::handle zero_points, nb::handle global_scale,
                       nb::handle groups) {
  const Arguments read("from_blocks");
  FromBlocksOptions options{.scales = read.optional_tensor("scales", scales),
                            .zero_points = read.optional_tensor("zero_points", zero_points),
                            .global_scale = read.optional_tensor("global_scale", global_scale),
                            .groups = read.optional_tensor("groups", groups)};
  if (!block.is_none()) {
    const Shape sizes = read.integers("block", block);
    if (sizes.size() != 2) {
      throw InvalidArgument(std::string("from_blocks: block must be (rows, columns); got ") +
                            nb::repr(block).c_str());
    }
    options.block = ScaleBlock{sizes[0], sizes[1]};
  }
  const Tensor codes = read.tensor("raw", raw);
  const DType dtype = read.dtype("format", format);
  const std::string given(small_float_name(options.scales));
  const std::string meant = dtype == DType::NVFP4_HF ? "float8_e4m3fn" : "float8_e8m0fnu";
  if (!given.empty() && given != meant) {
    throw InvalidArgument("from_blocks: this format's scales of one byte are " + meant + "; got " +
                          given);
  }
  return wrap(from_blocks(codes, dtype, read.integers("shape", shape), options));
}

nb::object quantize_array(nb::handle array, nb::handle format) {
  const Arguments read("quantize");
  const Tensor values = read.tensor("array", array);
  const DType dtype = read.dtype("format", format);
  return wrap(without_gil([&] { return quantize(values, dtype); }));
}

nb::object dequantize_weight(nb::handle weight) {
  const Tensor source = Arguments("dequantize").tensor("w", weight);
  const ArrayKind kind = kind_of(weight) == ArrayKind::Torch ? ArrayKind::Torch : ArrayKind::NumPy;
  return from_tensor(without_gil([&] {
                       return source.is_distributed() ? dequantize(DistTensor(source))
                                                      : dequantize(source);
                     }),
                     kind);
}

nb::object pack_weight(nb::handle weight, nb::handle layout) {
  constexpr std::array<std::string_view, 2> kLayouts = {"compact", "fast"};
  const Arguments read("pack");
  const Tensor source = read.tensor("w", weight);
  const bool is_fast = read_on_mesh(
      "pack", {weight}, [&] { return read.one_of(kLayouts, "layout", layout) == "fast"; });
  const PackOptions options{.on_read = drop_pages,
                            .layout = is_fast ? Layout::Fast : Layout::Packed};
  return wrap(without_gil([&] {
    return source.is_distributed() ? pack(DistTensor(source), options) : pack(source, options);
  }));
}

nb::object unpack_weight(nb::handle weight) {
  const Tensor source = Arguments("unpack").tensor("w", weight);
  return wrap(without_gil([&] { return unpack(source); }));
}

nb::tuple split_weights(nb::handle fused) {
  const auto [gate, up, down] =
      split_expert_weights(Arguments("split_expert_weights").tensor("w", fused));
  const ArrayKind kind = is_array_list(fused) ? ArrayKind::Tensor : kind_of(fused);
  return nb::make_tuple(from_tensor(gate, kind), from_tensor(up, kind), from_tensor(down, kind));
}

}  // namespace

void bind_weights(nb::module_& module) {
  module.def("from_blocks", view_blocks, nb::arg("raw").none(), nb::arg("format").none(),
             nb::arg("shape").none(), nb::arg("scales") = nb::none(), nb::arg("block") = nb::none(),
             nb::kw_only(), nb::arg("zero_points") = nb::none(),
             nb::arg("global_scale") = nb::none(), nb::arg("groups") = nb::none(),
             "Views raw bytes as quantised weights of a shape, in place.");
  module.def("quantize", quantize_array, nb::arg("array").none(), nb::arg("format").none(),
             "Rounds float weights to a format, in blocks along the last dim.");
  module.def("dequantize", dequantize_weight, nb::arg("w").none(),
             "The values of weights in any format and layout, as a float32 array.");
  module.def("pack", pack_weight, nb::arg("w").none(), nb::arg("layout") = "compact",
             "The same values, laid out for the kernels. \"compact\" keeps the format's size, and "
             "\"fast\" may take more memory.");
  module.def("unpack", unpack_weight, nb::arg("w").none(),
             "The way back from pack: the same Tensor with its original bytes.");
  module.def("split_expert_weights", split_weights, nb::arg("w").none(),
             "gate, up and down as views of one [E, 3I, H] array whose down is [I, H].");
}

}  // namespace moemesh::python
