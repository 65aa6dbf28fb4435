// moemesh.Checkpoint.
#include "checkpoint.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "convert.h"
#include "moemesh/gguf_names.h"
#include "moemesh/layer.h"

namespace moemesh::python {
namespace {

/// Names from files need not be UTF-8. These two pass any bytes through, as os.fsdecode does.
nb::object decode_name(const std::string& name) {
  PyObject* text =
      PyUnicode_DecodeFSDefaultAndSize(name.data(), static_cast<Py_ssize_t>(name.size()));
  if (text == nullptr) throw nb::python_error();
  return nb::steal(text);
}

std::string encode_name(const char* function, const char* argument, nb::handle name) {
  PyObject* bytes = nullptr;
  if (PyUnicode_FSConverter(name.ptr(), &bytes) != 0) return nb::steal<nb::bytes>(bytes).c_str();
  PyErr_Clear();
  throw WrongType(std::string(function) + ": " + argument +
                  " must be a string or a path without null bytes; got " + nb::repr(name).c_str());
}

nb::list decode_names(const std::vector<std::string>& names) {
  nb::list list;
  for (const std::string& name : names) list.append(decode_name(name));
  return list;
}

nb::dict tensor_table(const Checkpoint& checkpoint) {
  const nb::list files = decode_names(checkpoint.files());
  nb::dict table;
  for (const TensorInfo& info : checkpoint.tensors()) {
    nb::dict row;
    row["type"] = decode_name(info.type);
    row["shape"] = nb::tuple(nb::cast(info.shape));
    row["nbytes"] = info.bytes;
    row["file"] = files[info.file];
    row["offset"] = info.offset;
    row["supported"] = info.supported;
    table[decode_name(info.name)] = row;
  }
  return table;
}

nb::object metadata_of(const Checkpoint& checkpoint) {
  const std::string json = without_gil([&] { return checkpoint.metadata_json(); });
  return nb::module_::import_("json").attr("loads")(json);
}

/// For moemesh.transformers.
void bind_gguf_names(nb::module_& module) {
  using namespace gguf;
  constexpr std::pair<const char*, std::string_view> kStems[] = {
      {"embedding", kEmbedding},
      {"final_norm", kFinalNorm},
      {"head", kHead},
      {"rope_divisors", kRopeDivisors},
      {"attention_norm", kAttentionNorm},
      {"query", kQuery},
      {"key", kKey},
      {"value", kValue},
      {"query_key_value", kQueryKeyValue},
      {"attention_output", kAttentionOutput},
      {"query_norm", kQueryNorm},
      {"key_norm", kKeyNorm},
      {"sinks", kSinks},
      {"norm_after_attention", kNormAfterAttention},
      {"ffn_norm", kFfnNorm},
      {"router", kRouter},
      {"gate", kExperts.gate},
      {"up", kExperts.up},
      {"gate_up", kExperts.gate_up},
      {"down", kExperts.down},
      {"shared_router", kSharedRouter},
      {"shared_gate", kShared.gate},
      {"shared_up", kShared.up},
      {"shared_down", kShared.down}};
  nb::dict stems;
  for (const auto& [role, stem] : kStems) stems[role] = stem;
  module.attr("_gguf_stems") = stems;
  module.def("_read_gguf_name", [](nb::handle text) {
    const std::string bytes = encode_name("_read_gguf_name", "text", text);
    const Name name = Name::read(bytes);
    return nb::make_tuple(name.layer, decode_name(std::string(name.stem)),
                          decode_name(std::string(name.suffix)));
  });
  module.def("_spell_gguf_name", [](int layer, std::string_view stem, std::string_view suffix) {
    return Name{layer, stem, suffix}.text();
  });
}

}  // namespace

Checkpoint open_checkpoint(const char* function, nb::handle path) {
  std::string local = encode_name(function, "path", path);
  if (nb::isinstance<nb::str>(path)) {
    local =
        encode_name(function, "path", nb::module_::import_("moemesh._hub").attr("locate")(path));
  }
  return without_gil([&] { return Checkpoint::open(local); });
}

int layer_number(const char* function, nb::handle layer) {
  const int64_t number = Arguments(function).integer("layer", layer);
  if (number != static_cast<int>(number)) {
    throw InvalidArgument(std::string(function) + ": layer " + std::to_string(number) +
                          " is out of range");
  }
  return static_cast<int>(number);
}

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint",
                         "A model's files, memory-mapped. Its tensors are read-only views.")
      .def_static(
          "open", [](nb::handle path) { return open_checkpoint("Checkpoint.open", path); },
          nb::arg("path").none(),
          "Takes a Hugging Face folder, a .safetensors or .gguf file, or a Hub id.")
      .def_prop_ro("path", [](const Checkpoint& self) { return decode_name(self.path()); })
      .def_prop_ro("files", [](const Checkpoint& self) { return decode_names(self.files()); })
      .def_prop_ro("container", &Checkpoint::container, "\"safetensors\" or \"gguf\"")
      .def_prop_ro("model_type",
                   [](const Checkpoint& self) { return decode_name(self.model_type()); })
      .def("metadata", metadata_of, "config.json, or GGUF's keys with the tokenizer, as a dict.")
      .def("tensors", tensor_table, "Each stored tensor's type, shape and place, by its name.")
      .def(
          "tensor",
          [](const Checkpoint& self, nb::handle name) {
            return wrap(self.tensor(encode_name("tensor", "name", name)));
          },
          nb::arg("name"), "A tensor exactly as it is stored.")
      .def(
          "weight_names", [](const Checkpoint& self) { return decode_names(self.weight_names()); },
          "The names that the model has unquantised: codes and their scales count as one.")
      .def(
          "is_harmless",
          [](const Checkpoint& self, nb::handle name) {
            return self.is_harmless(encode_name("is_harmless", "name", name));
          },
          nb::arg("name"), "Whether leaving this tensor out changes no result.")
      .def(
          "weight",
          [](const Checkpoint& self, nb::handle name) {
            return wrap(self.weight(encode_name("weight", "name", name)));
          },
          nb::arg("name"), "One of weight_names(), in its stored format and with its scales.")
      .def(
          "moe_layers", [](const Checkpoint& self) { return moe_layers(self); },
          "The model's own numbers of its MoE layers.")
      .def(
          "describe_layer",
          [](const Checkpoint& self, nb::handle layer) {
            return describe_layer(self, layer_number("describe_layer", layer));
          },
          nb::arg("layer"), "One layer's tensors and options. Reads no weights.");

  bind_gguf_names(module);
  module.def("model_families", model_families, "The families that MoeLayer.load knows.");
  module.def(
      "drop_pages",
      [](nb::handle tensor) { drop_pages(Arguments("drop_pages").tensor("tensor", tensor)); },
      nb::arg("tensor"),
      "Takes a Checkpoint's tensor out of resident memory until it is next read. pack does this.");
}

}  // namespace moemesh::python
