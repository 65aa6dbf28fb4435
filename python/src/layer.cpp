// moemesh.LayerSpec and moemesh.MoeLayer.
#include "moemesh/layer.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "checkpoint.h"
#include "convert.h"
#include "dist.h"

namespace moemesh::python {
namespace {

template <class Enum>
std::string_view option_name(Enum value) {
  return value_names(value).at(static_cast<size_t>(value));
}

nb::dict routing_keywords(const LayerSpec& spec) {
  const RoutingOptions& options = spec.routing;
  nb::dict keywords;
  keywords["score"] = option_name(options.score);
  keywords["renormalize"] = options.renormalize;
  keywords["scale"] = options.scale;
  keywords["logit_bias"] = wrap(options.logit_bias);
  keywords["select_bias"] = wrap(options.select_bias);
  keywords["groups"] = options.groups;
  keywords["top_groups"] = options.top_groups;
  keywords["group_score"] = option_name(options.group_score);
  keywords["renormalize_epsilon"] = options.renormalize_epsilon;
  return keywords;
}

nb::dict expert_keywords(const LayerSpec& spec) {
  const ExpertOptions& options = spec.expert_options;
  nb::dict keywords;
  keywords["activation"] = option_name(options.activation);
  keywords["alpha"] = options.alpha;
  keywords["clamp"] = options.clamp;
  keywords["up_offset"] = options.up_offset;
  keywords["gate_bias"] = wrap(options.gate_bias);
  keywords["up_bias"] = wrap(options.up_bias);
  keywords["down_bias"] = wrap(options.down_bias);
  keywords["gate_scale"] = wrap(options.gate_scale);
  keywords["up_scale"] = wrap(options.up_scale);
  keywords["down_scale"] = wrap(options.down_scale);
  keywords["weight_input"] = spec.weight_input;
  return keywords;
}

template <Tensor LayerSpec::*Member>
nb::object spec_tensor(const LayerSpec& spec) {
  return wrap(spec.*Member);
}

template <ExpertWeights LayerSpec::*Member>
nb::object spec_ffn(const LayerSpec& spec) {
  const auto& [gate, up, down] = spec.*Member;
  if (!up.defined()) return nb::none();
  return nb::make_tuple(wrap(gate), wrap(up), wrap(down));
}

nb::tuple shared_scales(const LayerSpec& spec) {
  return nb::make_tuple(wrap(spec.shared_gate_scale), wrap(spec.shared_up_scale),
                        wrap(spec.shared_down_scale));
}

std::string describe_sizes(const char* type, const LayerSpec& spec) {
  return std::string(type) + "(family='" + spec.family + "', layer=" + std::to_string(spec.layer) +
         ", hidden_size=" + std::to_string(spec.hidden_size()) +
         ", expert_width=" + std::to_string(spec.expert_width()) +
         ", num_experts=" + std::to_string(spec.num_experts()) +
         ", top_k=" + std::to_string(spec.top_k) + ")";
}

void bind_layer_spec(nb::module_& module) {
  nb::class_<LayerSpec>(module, "LayerSpec", "The tensors and options that define one MoE block.")
      .def_ro("family", &LayerSpec::family)
      .def_ro("layer", &LayerSpec::layer)
      .def_ro("top_k", &LayerSpec::top_k)
      .def_prop_ro("hidden_size", &LayerSpec::hidden_size)
      .def_prop_ro("num_experts", &LayerSpec::num_experts)
      .def_prop_ro("expert_width", &LayerSpec::expert_width)
      .def_prop_ro("nbytes", &LayerSpec::nbytes)
      .def_prop_ro("router", spec_tensor<&LayerSpec::router>)
      .def_prop_ro("routing_options", routing_keywords, "Keywords for moe_routing_topk.")
      .def_prop_ro("experts", spec_ffn<&LayerSpec::experts>, "gate (or None), up and down.")
      .def_prop_ro("expert_options", expert_keywords, "Keywords for moe_experts.")
      .def_prop_ro("shared", spec_ffn<&LayerSpec::shared>, "Like experts, with E = 1; or None.")
      .def_prop_ro("shared_scales", shared_scales,
                   "Of the shared gate, up and down; each may be None.")
      .def_prop_ro("shared_router", spec_tensor<&LayerSpec::shared_router>)
      .def_prop_ro("latent_in", spec_tensor<&LayerSpec::latent_in>)
      .def_prop_ro("latent_out", spec_tensor<&LayerSpec::latent_out>)
      .def_ro("shared_clamp", &LayerSpec::shared_clamp, "None where it is that of the experts.")
      .def_prop_ro("router_norm", spec_tensor<&LayerSpec::router_norm>)
      .def_prop_ro("experts_norm", spec_tensor<&LayerSpec::experts_norm>)
      .def_prop_ro("latent_norm", spec_tensor<&LayerSpec::latent_norm>)
      .def_ro("norm_epsilon", &LayerSpec::norm_epsilon)
      .def_prop_ro("token_experts", spec_tensor<&LayerSpec::token_experts>)
      .def_ro("stored_names", &LayerSpec::stored_names, "The block's tensors in the checkpoint.")
      .def("__repr__", [](const LayerSpec& self) { return describe_sizes("LayerSpec", self); });
}

void bind_machine(nb::module_& module) {
  const Machine usual;
  nb::class_<Machine>(module, "Machine", "What plan='auto' assumes of each rank, in SI units.")
      .def(nb::init<double, double, double, double>(), nb::kw_only(),
           nb::arg("flops") = usual.flops, nb::arg("bandwidth") = usual.bandwidth,
           nb::arg("link") = usual.link, nb::arg("latency") = usual.latency)
      .def_rw("flops", &Machine::flops)
      .def_rw("bandwidth", &Machine::bandwidth)
      .def_rw("link", &Machine::link)
      .def_rw("latency", &Machine::latency);
}

/// True stands for "compact", and False for "off".
void read_packing(const Arguments& read, nb::handle pack, LoadOptions& options) {
  constexpr std::array<std::string_view, 4> kChoices = {"auto", "off", "compact", "fast"};
  if (!nb::isinstance<nb::str>(pack)) {
    options.pack = read.boolean("pack", pack);
    return;
  }
  const std::string_view choice = read.one_of(kChoices, "pack", pack);
  options.pack = choice != "off";
  if (choice == "fast") options.layout = Layout::Fast;
  if (choice == "auto") options.layout.reset();
}

MoeLayer load_layer(nb::handle path, nb::handle layer, nb::handle pack, nb::handle device,
                    nb::handle mesh, nb::handle plan, nb::handle progress,
                    const std::optional<Machine>& machine) {
  constexpr const char* kName = "MoeLayer.load";
  LoadOptions options = read_on_mesh(kName, {mesh}, [&] {
    const Arguments read(kName);
    LoadOptions given = {.layer = layer_number(kName, layer),
                         .device = read.device("device", device),
                         .plan = read.text("plan", plan),
                         .machine = machine.value_or(Machine{})};
    read_packing(read, pack, given);
    if (!mesh.is_none()) given.mesh = mesh_argument(kName, mesh);
    if (!progress.is_none() && PyCallable_Check(progress.ptr()) == 0) {
      throw WrongType(std::string(kName) + ": progress must be callable or None; got " +
                      nb::inst_name(progress).c_str());
    }
    return given;
  });
  Pace pace;
  if (!progress.is_none()) {
    options.progress = [&](int64_t done, int64_t total) {
      if (done == 0 || done == total || pace.is_due()) with_gil([&] { progress(done, total); });
    };
  }
  LayerSpec spec;
  const auto open = [&] {
    return with_gil([&] {
      return nb::isinstance<Checkpoint>(path) ? nb::cast<Checkpoint>(path)
                                              : open_checkpoint(kName, path);
    });
  };
  return without_gil([&] {
    run_together(options.mesh, kName, [&] { spec = describe_layer(open(), options.layer); });
    return MoeLayer(spec, options);
  });
}

/// Returns read(), and shares its error with the other ranks of the layer.
template <class Read>
auto read_for(const MoeLayer& layer, nb::handle x, const Read& read) {
  try {
    return read();
  } catch (const std::exception&) {
    share_error("MoeLayer", {wrap(layer.spec().experts.up), x});
    throw;
  }
}

nb::object call_layer(const MoeLayer& layer, nb::handle x, nb::handle token_ids) {
  const auto in = read_for(layer, x, [&] {
    const Arguments read("MoeLayer");
    return std::pair{read.tensor("x", x), read.optional_tensor("token_ids", token_ids)};
  });
  return from_tensor(without_gil([&] { return layer(in.first, in.second); }), x);
}

nb::tuple route_tokens(const MoeLayer& layer, nb::handle x, nb::handle token_ids) {
  const Arguments read("MoeLayer.route");
  const Tensor tokens = read.tensor("x", x);
  const Tensor numbers = read.optional_tensor("token_ids", token_ids);
  const auto [ids, weights] = without_gil([&] { return layer.route(tokens, numbers); });
  return nb::make_tuple(from_tensor(ids, x), from_tensor(weights, x));
}

std::array<Tensor, 3> routed_tokens(const char* function, nb::handle x, nb::handle ids,
                                    nb::handle weights) {
  const Arguments read(function);
  return {read.tensor("x", x), read.tensor("ids", ids), read.tensor("weights", weights)};
}

nb::object call_experts(const MoeLayer& layer, nb::handle x, nb::handle ids, nb::handle weights) {
  const auto in =
      read_for(layer, x, [&] { return routed_tokens("MoeLayer.experts", x, ids, weights); });
  return from_tensor(without_gil([&] { return layer.experts(in[0], in[1], in[2]); }), x);
}

nb::object submit_layer(const MoeLayer& layer, nb::handle x) {
  return from_pending(layer.submit(Arguments("MoeLayer.submit").tensor("x", x)), x);
}

nb::object submit_experts(const MoeLayer& layer, nb::handle x, nb::handle ids, nb::handle weights) {
  const auto in = routed_tokens("MoeLayer.submit_experts", x, ids, weights);
  return from_pending(layer.submit_experts(in[0], in[1], in[2]), x);
}

}  // namespace

void bind_layer(nb::module_& module) {
  bind_layer_spec(module);
  bind_machine(module);
  const auto x = nb::arg("x").none();
  const auto token_ids = nb::arg("token_ids") = nb::none();
  const auto ids = nb::arg("ids").none();
  const auto weights = nb::arg("weights").none();
  nb::class_<MoeLayer>(module, "MoeLayer", nb::is_weak_referenceable(),
                       "A model's whole MoE block, shared expert included.")
      .def_static("load", load_layer, nb::arg("path").none(), nb::arg("layer").none() = 0,
                  nb::arg("pack") = true, nb::arg("device") = "cpu", nb::arg("mesh") = nb::none(),
                  nb::arg("plan") = "auto", nb::kw_only(), nb::arg("progress") = nb::none(),
                  nb::arg("machine") = nb::none(),
                  "Loads one layer of a Hugging Face folder, a .safetensors or .gguf file, a Hub "
                  "id or a Checkpoint. progress(done_bytes, total_bytes) may raise to stop.")
      .def("__call__", call_layer, x, token_ids,
           "x is [..., H], and so is the result. Layers that route by token id need token_ids "
           "[...].")
      .def("route", route_tokens, x, token_ids, "Each token's ids and weights, [..., K].")
      .def("experts", call_experts, x, ids, weights,
           "The routed experts alone, with the caller's ids and weights.")
      .def("submit", submit_layer, x, "Starts layer(x) in the background.")
      .def("submit_experts", submit_experts, x, ids, weights,
           "Starts layer.experts(x, ids, weights) in the background.")
      .def_prop_ro("plan", &MoeLayer::plan, "What each dim of the layer's mesh does.")
      .def_prop_ro("spec", &MoeLayer::spec, "The tensors as the layer holds them, and its options.")
      .def("__repr__",
           [](const MoeLayer& self) { return describe_sizes("MoeLayer", self.spec()); });
}

}  // namespace moemesh::python
