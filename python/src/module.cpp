#include "bindings.h"
#include "gil.h"
#include "torch_routes.h"

NB_MODULE(_native, module) {
  using namespace moemesh::python;
  // Objects that outlive the interpreter, as in a daemon thread, are no leak worth a warning.
  nb::set_leak_warnings(false);
  note_main_thread();
  bind_errors(module);
  bind_tensor(module);
  bind_weights(module);
  bind_runtime(module);
  bind_context(module);
  bind_trace(module);
  bind_pending(module);
  bind_dist(module);
  bind_spmd(module);
  bind_program(module);
  bind_checkpoint(module);
  bind_layer(module);
  bind_with_torch_routes(module, bind_ops);
  bind_torch_routes(module);
}
