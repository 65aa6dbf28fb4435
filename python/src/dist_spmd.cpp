// moemesh.infer_spmd, with plain dicts in and out.
#include <nanobind/stl/string.h>

#include <algorithm>

#include "arguments.h"
#include "dist.h"
#include "moemesh/spmd.h"

namespace moemesh::python {
namespace {

constexpr const char* kInferSpmd = "infer_spmd";

nb::dict dict_argument(const char* name, nb::handle value) {
  if (nb::isinstance<nb::dict>(value)) return nb::borrow<nb::dict>(value);
  throw WrongType(std::string("infer_spmd: ") + name + " must be a dict; got " +
                  nb::inst_name(value).c_str());
}

std::vector<int> mesh_dims_argument(const char* name, nb::handle value) {
  std::vector<int> mesh_dims;
  for (const int64_t mesh_dim : Arguments(kInferSpmd).integers(name, value)) {
    // Far outside any mesh, but still an int.
    constexpr int64_t kLimit = 1 << 30;
    if (mesh_dim != -1)
      mesh_dims.push_back(static_cast<int>(std::clamp(mesh_dim, -kLimit, kLimit)));
  }
  return mesh_dims;
}

SpmdInput read_input(nb::handle value, int mesh_ndim) {
  if (value.is_none()) return {};
  const Arguments read(kInferSpmd);
  const nb::object rest = dict_argument("each input", value).attr("copy")();
  const auto take = [&](const char* key) { return rest.attr("pop")(key, nb::none()); };
  const nb::object sizes = take("shape");
  if (sizes.is_none()) throw InvalidArgument("infer_spmd: each input needs a 'shape'");
  const Shape shape = read.integers("shape", sizes);
  SpmdInput input{.shape = shape};
  if (const nb::object name = take("name"); !name.is_none()) input.name = read.text("name", name);
  if (const nb::object dtype = take("dtype"); !dtype.is_none())
    input.dtype = read.dtype("dtype", dtype);
  DimsMapping mapping(shape.size());
  if (const nb::object entries = take("dims_mapping"); !entries.is_none()) {
    mapping.clear();
    for (const nb::handle entry : list_argument(kInferSpmd, "dims_mapping", "mesh dims", entries)) {
      mapping.push_back(mesh_dims_argument("dims_mapping", entry));
    }
  }
  input.placements =
      placements_from(mapping, mesh_dims_argument("partial", take("partial")), mesh_ndim);
  const Shape granules = read.integers("granules", take("granules"));
  if (mapping.size() != shape.size() || (!granules.empty() && std::ssize(granules) != mesh_ndim)) {
    throw InvalidArgument(
        "infer_spmd: dims_mapping needs an entry for each tensor dim, and granules one for each "
        "mesh dim; got " +
        std::string(nb::repr(value).c_str()));
  }
  for (size_t dim = 0; dim < granules.size(); ++dim) input.placements[dim].granule = granules[dim];
  if (nb::len(rest) > 0) {
    throw InvalidArgument("infer_spmd: an input has unknown keys: " +
                          std::string(nb::repr(rest).c_str()));
  }
  return input;
}

SpmdAttribute read_attribute(const char* name, nb::handle value) {
  const Arguments read(kInferSpmd);
  if (nb::isinstance<nb::bool_>(value)) return read.boolean(name, value);
  if (nb::isinstance<nb::str>(value)) return read.text(name, value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (is_array_list(value)) return read.integers(name, value);
  return read.integer(name, value);
}

/// Keys that would say nothing are left out, but for an output's "partial".
nb::dict layout_dict(const SpmdTensor& tensor, bool is_output) {
  nb::list partial;
  nb::list granules;
  bool has_granule = false;
  for (size_t mesh_dim = 0; mesh_dim < tensor.placements.size(); ++mesh_dim) {
    const Placement& placement = tensor.placements[mesh_dim];
    if (placement.is_partial()) partial.append(mesh_dim);
    granules.append(placement.granule);
    has_granule = has_granule || placement.granule != 1;
  }
  nb::dict entry;
  entry["dims_mapping"] =
      dims_mapping_list(dims_mapping(tensor.placements, static_cast<int>(tensor.shape.size())));
  if (is_output || nb::len(partial) > 0) entry["partial"] = partial;
  if (has_granule) entry["granules"] = granules;
  return entry;
}

nb::dict infer_from_dicts(nb::handle op, nb::handle mesh_shape, nb::handle inputs, nb::handle attrs,
                          nb::handle tie_break) {
  const Arguments read(kInferSpmd);
  const Shape mesh = read.integers("mesh_shape", mesh_shape);
  std::vector<SpmdInput> given;
  for (const nb::handle input : list_argument(kInferSpmd, "inputs", "dicts", inputs)) {
    given.push_back(read_input(input, static_cast<int>(mesh.size())));
  }
  std::map<std::string, SpmdAttribute> attributes;
  for (const auto [key, value] : attrs.is_none() ? nb::dict() : dict_argument("attrs", attrs)) {
    const std::string name = read.text("attrs", key);
    if (!value.is_none()) attributes[name] = read_attribute(name.c_str(), value);
  }
  const SpmdResult result =
      infer_spmd(read.text("op", op), mesh, given, attributes, read.text("tie_break", tie_break));
  nb::list needed;
  for (const std::optional<SpmdTensor>& input : result.inputs) {
    needed.append(input ? nb::object(layout_dict(*input, false)) : nb::none());
  }
  nb::list made;
  for (const SpmdTensor& output : result.outputs) made.append(layout_dict(output, true));
  nb::dict layouts;
  layouts["inputs"] = needed;
  layouts["outputs"] = made;
  return layouts;
}

}  // namespace

void bind_spmd(nb::module_& module) {
  module.def(kInferSpmd, infer_from_dicts, nb::arg("op"), nb::arg("mesh_shape"), nb::arg("inputs"),
             nb::arg("attrs") = nb::none(), nb::arg("tie_break") = "first",
             "The layouts that an op's kernel needs and makes, worked out without ranks. Each "
             "input is a dict of shape, dims_mapping and partial.");
}

}  // namespace moemesh::python
