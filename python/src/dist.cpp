// Meshes, placements and DistTensor.
#include "dist.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <limits>
#include <set>
#include <tuple>

#include "arguments.h"

namespace moemesh::python {
namespace {

[[noreturn]] void fail_kind(const char* function, const char* name, const std::string& expected,
                            nb::handle value) {
  throw WrongType(std::string(function) + ": " + name + " must be " + expected + "; got " +
                  nb::inst_name(value).c_str());
}

int small_integer(const char* function, const char* name, int64_t value) {
  if (value < std::numeric_limits<int>::min() || value > std::numeric_limits<int>::max()) {
    throw InvalidArgument(std::string(function) + ": " + name + " is out of range; got " +
                          std::to_string(value));
  }
  return static_cast<int>(value);
}

template <class Item>
nb::tuple as_tuple(const std::vector<Item>& items) {
  return nb::tuple(nb::cast(items));
}

std::string repr_of(nb::handle value) { return nb::repr(value).c_str(); }

Placements placements_argument(const char* function, nb::handle value) {
  constexpr const char* kExpected = "Shard, Replicate() or Partial(), one for each mesh dim";
  Placements placements;
  for (const nb::handle item : list_argument(function, "placements", kExpected, value)) {
    if (!nb::isinstance<Placement>(item)) fail_kind(function, "placements", kExpected, item);
    placements.push_back(nb::cast<const Placement&>(item));
  }
  return placements;
}

nb::list placements_list(const DistArray& tensor) {
  nb::list items;
  for (const Placement& placement : tensor.placements()) {
    if (placement.is_shard()) items.append(Shard(placement.dim, placement.granule));
    if (placement.is_partial()) items.append(Partial());
    if (placement.is_replicate()) items.append(Replicate());
  }
  return items;
}

std::string describe_placement(const Placement& placement) {
  if (!placement.is_shard()) return placement.is_partial() ? "Partial()" : "Replicate()";
  const std::string granule = ", granule=" + std::to_string(placement.granule);
  return "Shard(" + std::to_string(placement.dim) + (placement.granule == 1 ? "" : granule) + ")";
}

void make_shard(Shard* self, nb::handle dim, nb::handle granule) {
  const Arguments read("Shard");
  const int64_t unit = read.integer("granule", granule);
  if (unit < 1) throw InvalidArgument("Shard: granule must be 1 or more; got " + repr_of(granule));
  new (self) Shard(small_integer("Shard", "dim", read.integer("dim", dim)), unit);
}

void bind_placements(nb::module_& module) {
  nb::class_<Placement>(module, "Placement", "How the ranks along one mesh dim hold a tensor.")
      .def(
          "__eq__", [](const Placement& self, const Placement& other) { return self == other; },
          nb::is_operator())
      .def("__hash__",
           [](const Placement& self) { return nb::hash(nb::cast(describe_placement(self))); })
      .def("__repr__", describe_placement);
  nb::class_<Shard, Placement>(module, "Shard",
                               "Each rank holds one piece of a dim, as numpy.array_split cuts it, "
                               "in units of granule.")
      .def("__init__", make_shard, nb::arg("dim"), nb::arg("granule") = 1)
      .def_ro("dim", &Shard::dim)
      .def_ro("granule", &Shard::granule);
  nb::class_<Replicate, Placement>(module, "Replicate", "Each rank holds the same values.")
      .def(nb::init<>());
  nb::class_<Partial, Placement>(module, "Partial", "Each rank holds one term of a sum.")
      .def(nb::init<>());
}

void make_mesh(ProcessMesh* self, nb::handle shape, nb::handle names, nb::handle ranks) {
  constexpr const char* kName = "ProcessMesh";
  const Arguments read(kName);
  const Shape sizes = read.integers("shape", shape);
  std::vector<std::string> dim_names;
  if (!names.is_none()) {
    for (const nb::handle name : list_argument(kName, "names", "strings", names)) {
      dim_names.push_back(read.text("names", name));
    }
  }
  std::vector<int> members;
  for (const int64_t member : read.integers("ranks", ranks)) {
    members.push_back(small_integer(kName, "ranks", member));
  }
  if (members.empty() && !ranks.is_none()) throw InvalidArgument("ProcessMesh: ranks is empty");
  new (self) ProcessMesh(without_gil([&] { return ProcessMesh(sizes, dim_names, members); }));
}

nb::object own_coordinate(const ProcessMesh& mesh) {
  const std::optional<Shape> coordinate = mesh.coordinate(rank());
  if (!coordinate) return nb::none();
  return as_tuple(*coordinate);
}

std::string describe_mesh(const ProcessMesh& mesh) {
  const std::string names = ", names=" + repr_of(as_tuple(mesh.names()));
  return "ProcessMesh(" + repr_of(as_tuple(mesh.shape())) + (mesh.names().empty() ? "" : names) +
         ", ranks=" + repr_of(nb::cast(mesh.ranks())) + ")";
}

nb::object call_together(nb::handle mesh, nb::handle name, nb::handle work) {
  constexpr const char* kName = "run_together";
  std::optional<ProcessMesh> ranks;
  if (!mesh.is_none()) ranks = mesh_argument(kName, mesh);
  const std::string op =
      read_on_mesh(kName, {mesh}, [&] { return Arguments(kName).text("name", name); });
  nb::object result;
  without_gil([&] { run_together(ranks, op, [&] { with_gil([&] { result = work(); }); }); });
  return result;
}

void bind_mesh(nb::module_& module) {
  nb::class_<ProcessMesh>(module, "ProcessMesh", "Ranks arranged as a grid, in row-major order.")
      .def("__init__", make_mesh, nb::arg("shape"), nb::arg("names") = nb::none(),
           nb::arg("ranks") = nb::none())
      .def_prop_ro("shape", [](const ProcessMesh& self) { return as_tuple(self.shape()); })
      .def_prop_ro("names", [](const ProcessMesh& self) { return as_tuple(self.names()); })
      .def_prop_ro("ranks", &ProcessMesh::ranks)
      .def_prop_ro("ndim", &ProcessMesh::ndim)
      .def_prop_ro("size", &ProcessMesh::size)
      .def_prop_ro("coordinate", own_coordinate, "This rank's place; None if it has none.")
      .def(
          "__eq__", [](const ProcessMesh& self, const ProcessMesh& other) { return self == other; },
          nb::is_operator())
      .def("__hash__", [](const ProcessMesh& self) { return nb::hash(as_tuple(self.ranks())); })
      .def("__repr__", describe_mesh);
  module.def(
      "rank", [] { return without_gil(rank); }, "This process's rank; 0 without mpirun.");
  module.def(
      "world_size", [] { return without_gil(world_size); }, "The number of ranks.");
  module.def("set_timeout", set_timeout, nb::arg("seconds"),
             "How long a rank waits for another before it raises CommunicationError.");
  module.def("timeout", timeout);
  module.def(
      "barrier",
      [](nb::handle mesh) {
        const ProcessMesh ranks = mesh_argument("barrier", mesh);
        without_gil([&] { barrier(ranks); });
      },
      nb::arg("mesh"), "Returns once every rank of the mesh has called it.");
  module.def(
      "run_together", call_together, nb::arg("mesh").none(), nb::arg("name").none(),
      nb::arg("work").none(),
      "Returns work(). If that raises on any rank of the mesh, all raise, and leave it together.");
}

nb::object piece_as_array(const DistArray& tensor, const Tensor& piece) {
  return from_tensor(piece, piece.device() == Device{} ? tensor.kind : ArrayKind::Tensor);
}

std::string describe_dist_tensor(const DistArray& tensor) {
  return "DistTensor(shape=" + repr_of(as_tuple(Shape(tensor.shape()))) + ", dtype='" +
         std::string(dtype_name(tensor.dtype())) +
         "', placements=" + repr_of(placements_list(tensor)) +
         ", mesh=" + describe_mesh(tensor.mesh()) + ")";
}

/// A list of arrays is no array of their kind, so its pieces come back as Tensors.
ArrayKind kind_to_keep(nb::handle array) {
  return is_array_list(array) ? ArrayKind::Tensor : kind_of(array);
}

DistArray shard_array(nb::handle array, nb::handle mesh, nb::handle placements) {
  constexpr const char* kName = "shard_tensor";
  const auto given = read_on_mesh(kName, {mesh}, [&] {
    return std::tuple{Arguments(kName).tensor("array", array), mesh_argument(kName, mesh),
                      placements_argument(kName, placements)};
  });
  return {without_gil([&] { return std::apply(shard_tensor, given); }), kind_to_keep(array)};
}

DistArray join_pieces(nb::handle piece, nb::handle mesh, nb::handle placements, nb::handle shape) {
  constexpr const char* kName = "from_local";
  const Arguments read(kName);
  const auto given = read_on_mesh(kName, {mesh}, [&] {
    return std::tuple{read.optional_tensor("piece", piece), mesh_argument(kName, mesh),
                      placements_argument(kName, placements), read.integers("shape", shape)};
  });
  return {without_gil([&] { return std::apply(from_local, given); }), kind_to_keep(piece)};
}

DistArray reshard_array(nb::handle tensor, nb::handle placements, nb::handle mesh) {
  constexpr const char* kName = "reshard";
  const auto where = read_on_mesh(kName, {tensor, mesh}, [&] {
    if (!nb::isinstance<DistArray>(tensor)) fail_kind(kName, "tensor", "a DistTensor", tensor);
    return std::pair{
        placements_argument(kName, placements),
        mesh.is_none() ? nb::cast<const DistArray&>(tensor).mesh() : mesh_argument(kName, mesh)};
  });
  const auto& source = nb::cast<const DistArray&>(tensor);
  return {without_gil([&] { return reshard(source, where.first, where.second); }), source.kind};
}

}  // namespace

void share_error(const char* function, std::initializer_list<nb::handle> arguments) {
  const std::exception_ptr error = std::current_exception();
  std::set<int> ranks;
  const auto add = [&](const ProcessMesh& mesh) {
    ranks.insert(mesh.ranks().begin(), mesh.ranks().end());
  };
  const auto add_mesh_of = [&](nb::handle argument) {
    if (nb::isinstance<DistArray>(argument)) add(nb::cast<const DistArray&>(argument).mesh());
    if (nb::isinstance<ProcessMesh>(argument)) add(nb::cast<const ProcessMesh&>(argument));
  };
  for (const nb::handle argument : arguments) {
    add_mesh_of(argument);
    if (!is_array_list(argument)) continue;
    for (const nb::handle item : argument) add_mesh_of(item);
  }
  if (ranks.size() < 2) return;
  without_gil([&] {
    const ProcessMesh all({std::ssize(ranks)}, {}, {ranks.begin(), ranks.end()});
    run_together(all, function, [&] { std::rethrow_exception(error); });
  });
}

ProcessMesh mesh_argument(const char* function, nb::handle mesh) {
  if (!nb::isinstance<ProcessMesh>(mesh)) fail_kind(function, "mesh", "a ProcessMesh", mesh);
  return nb::cast<ProcessMesh>(mesh);
}

nb::list list_argument(const char* function, const char* name, const char* expected,
                       nb::handle value) {
  if (!is_array_list(value)) fail_kind(function, name, std::string("a list of ") + expected, value);
  return nb::list(value);
}

nb::list dims_mapping_list(const DimsMapping& mapping) {
  nb::list entries;
  for (const std::vector<int>& mesh_dims : mapping) {
    if (mesh_dims.size() > 1) {
      entries.append(mesh_dims);
    } else {
      entries.append(mesh_dims.empty() ? -1 : mesh_dims.front());
    }
  }
  return entries;
}

void bind_dist(nb::module_& module) {
  bind_placements(module);
  bind_mesh(module);
  nb::class_<DistArray, Tensor> type(module, "DistTensor", "A tensor spread over a mesh.");
  bind_operators(type);
  type.def_prop_ro("mesh", [](const DistArray& self) { return self.mesh(); })
      .def_prop_ro("placements", placements_list)
      .def_prop_ro("dims_mapping",
                   [](const DistArray& self) { return dims_mapping_list(self.dims_mapping()); })
      .def(
          "local", [](const DistArray& self) { return piece_as_array(self, self.local()); },
          "This rank's piece; None outside the mesh. Partial half-precision terms are float32.")
      .def(
          "full",
          [](const DistArray& self) {
            return piece_as_array(self, without_gil([&] { return self.full(); }));
          },
          "The whole value. Every rank of the mesh must ask for it.")
      .def("__repr__", describe_dist_tensor);
  const auto mesh = nb::arg("mesh").none();
  const auto placements = nb::arg("placements").none();
  module.def("shard_tensor", shard_array, nb::arg("array").none(), mesh, placements,
             "Views this rank's piece of an array that is the same on every rank.");
  module.def("from_local", join_pieces, nb::arg("piece").none(), mesh, placements, nb::arg("shape"),
             "Joins the ranks' pieces into one DistTensor of a shape, without copying them.");
  module.def("reshard", reshard_array, nb::arg("tensor").none(), placements,
             nb::arg("mesh") = nb::none(),
             "The same value in other placements, or on another mesh.");
}

}  // namespace moemesh::python
