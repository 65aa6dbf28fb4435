// What moemesh.compile stands on.
#include "moemesh/program.h"

#include <utility>

#include "arguments.h"
#include "dist.h"
#include "placeholder.h"
#include "torch_routes.h"

namespace moemesh::python {
namespace {

constexpr const char* kCompile = "compile";

struct Recording {
  Program program;
  std::vector<ArrayKind> result_kinds;
  std::vector<nb::object> torch_constants;
};

thread_local std::vector<nb::object>* noted_constants = nullptr;

/// The arrays of one call of a compiled block.
class BlockCall {
 public:
  explicit BlockCall(nb::list arrays) : arrays_(std::move(arrays)) {
    read_on_mesh(kCompile, {arrays_}, [&] {
      for (const nb::handle array : arrays_) {
        tensors_.push_back(Arguments(kCompile).tensor("an argument", array));
        kinds_.push_back(kind_of(array));
      }
    });
  }

  [[nodiscard]] nb::bytes signature() const {
    std::string text = Program::signature_of(tensors_);
    for (const ArrayKind kind : kinds_) text += static_cast<char>(kind);
    return nb::bytes(text.data(), text.size());
  }

  [[nodiscard]] Recording record(nb::handle block) const {
    std::vector<ArrayKind> kinds;
    std::vector<nb::object> constants;
    const auto call_block = [&](std::span<const Tensor> placeholders) {
      nb::list arrays;
      for (size_t index = 0; index < placeholders.size(); ++index) {
        arrays.append(from_tensor(placeholders[index], kinds_[index]));
      }
      const auto stop_noting = [](auto* /*constants*/) { noted_constants = nullptr; };
      const std::unique_ptr<std::vector<nb::object>, decltype(stop_noting)> noting(noted_constants =
                                                                                       &constants);
      std::vector<Tensor> results;
      for (const nb::handle result : block(arrays)) {
        results.push_back(nb::cast<const Tensor&>(result));
        kinds.push_back(kind_of(result));
      }
      return results;
    };
    const Program program = without_gil([&] {
      return Program::record(
          [&](auto given) { return with_gil([&] { return call_block(given); }); }, tensors_);
    });
    return {program, std::move(kinds), std::move(constants)};
  }

  /// Whether a constant requires a gradient that the eager calls would give.
  [[nodiscard]] bool needs_autograd(const Recording& recording) const {
    const auto has_torch = [](const auto& kinds) {
      return std::ranges::count(kinds, ArrayKind::Torch) > 0;
    };
    if (recording.torch_constants.empty() ||
        !(has_torch(kinds_) || has_torch(recording.result_kinds)))
      return false;
    std::vector<PyObject*> constants;
    for (const nb::object& constant : recording.torch_constants)
      constants.push_back(constant.ptr());
    return torch_follows(constants.data(), constants.size());
  }

  [[nodiscard]] nb::list run(const Recording& recording) const {
    read_on_mesh(kCompile, {arrays_}, [&] {
      for (size_t index = 0; index < tensors_.size(); ++index) {
        if (!recording.program.writes(index)) continue;
        static_cast<void>(Arguments(kCompile).writable_tensor("out", arrays_[index]));
      }
    });
    const std::vector<Tensor> results = without_gil([&] { return recording.program(tensors_); });
    nb::list arrays;
    for (size_t index = 0; index < results.size(); ++index) {
      arrays.append(from_tensor(results[index], recording.result_kinds[index]));
    }
    return arrays;
  }

 private:
  nb::list arrays_;
  std::vector<Tensor> tensors_;
  std::vector<ArrayKind> kinds_;
};

/// Inside another recording, and where autograd or a tracer must see each call.
bool runs_call_by_call(const nb::list& arrays) {
  if (Program::is_recording()) return true;
  PyObject* const list = arrays.ptr();
  for (const nb::handle array : arrays) {
    if (PyObject_CheckBuffer(array.ptr()) == 0 && kind_of(array) == ArrayKind::Torch)
      return torch_follows(&list, 1);
  }
  return false;
}

}  // namespace

void note_torch_constant(nb::handle array) {
  if (noted_constants != nullptr) noted_constants->push_back(nb::borrow(array));
}

void bind_program(nb::module_& module) {
  nb::class_<Placeholder, Tensor> placeholder(module, "_Placeholder");
  bind_operators(placeholder);
  const nb::class_<Recording> recording(module, "_Recording");
  nb::class_<BlockCall>(module, "_BlockCall")
      .def(nb::init<nb::list>())
      .def("signature", &BlockCall::signature)
      .def("record", &BlockCall::record)
      .def("needs_autograd", &BlockCall::needs_autograd)
      .def("run", &BlockCall::run);
  module.def("_runs_call_by_call", runs_call_by_call);
}

}  // namespace moemesh::python
