// Settings, and facts about this machine.
#include "moemesh/runtime.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "convert.h"
#include "moemesh/mesh.h"

namespace moemesh::python {
namespace {

nb::dict describe_cpu() {
  const CpuInfo info = cpu_info();
  nb::dict kernels;
  for (const KernelChoice& choice : info.kernels) {
    kernels[nb::cast(dtype_name(choice.format))] = choice.isa;
  }
  nb::dict facts;
  facts["isa"] = info.isa;
  facts["supported"] = info.supported;
  facts["kernels"] = kernels;
  facts["cores"] = info.topology.cores;
  facts["hardware_threads"] = info.topology.hardware_threads;
  facts["numa_nodes"] = info.topology.numa_nodes;
  facts["l2_bytes"] = info.topology.l2_bytes;
  facts["l3_bytes"] = info.topology.l3_bytes;
  return facts;
}

nb::dict describe_roofline(nb::handle format, nb::handle x_dtype) {
  const Arguments read("measure_roofline");
  const DType weights = read.dtype("format", format);
  const DType activations = read.dtype("x_dtype", x_dtype);
  const Roofline roofline = without_gil([&] { return measure_roofline(weights, activations); });
  nb::dict limits;
  limits["bytes_per_second"] = roofline.bytes_per_second;
  limits["ops_per_second"] = roofline.ops_per_second;
  return limits;
}

void choose_threads(nb::handle count) {
  set_num_threads(Arguments("set_num_threads").thread_count("count", count));
}

/// Binds a setting that is on or off.
template <class Result>
void bind_switch(nb::module_& module, const char* name, Result (*set)(bool), const char* doc) {
  module.def(
      name,
      [name, set](nb::handle enabled) { return set(Arguments(name).boolean("enabled", enabled)); },
      nb::arg("enabled").none(), doc);
}

}  // namespace

void bind_runtime(nb::module_& module) {
  module.attr("__version__") = version();
  module.def("set_num_threads", choose_threads, nb::arg("count").none(),
             "Sets the default threads of an op. 0 means the cores that this process may use.");
  module.def("num_threads", num_threads);
  bind_switch(
      module, "use_openmp_threads", use_openmp_threads,
      "Runs ops on the OpenMP threads that the program has loaded. Returns whether they do.");
  bind_switch(module, "set_batch_invariant", set_batch_invariant,
              "When on, no bit of a token's result depends on the rest of its batch.");
  module.def("batch_invariant", batch_invariant);
  bind_switch(module, "set_exact_activations", set_exact_activations,
              "When on, activations stay float32 instead of being rounded to int8 or bfloat16.");
  module.def("exact_activations", exact_activations);
  module.def("_announced_rank", announced_rank);
  module.def("_available_memory", available_memory);
  module.def("cpu_info", describe_cpu,
             "The instruction set in use, those that this CPU has, and each format's kernel.");
  module.def("measure_roofline", describe_roofline, nb::arg("format"),
             nb::arg("x_dtype") = "float32",
             "This machine's memory bandwidth and arithmetic peak. Takes about 0.1 s.");
}

}  // namespace moemesh::python
