#pragma once

#include <initializer_list>
#include <span>
#include <string_view>

#include "api/arguments.h"

namespace moemesh::api {

/// Every op's public function ends here. If this thread is recording, the call joins that program.
/// Otherwise it runs at once, as a program of its own. `results` get its outputs.
void call(int op_number, Arguments arguments, std::span<Tensor> results);

/// A background call takes no DistTensor: its collectives would race with the caller's own.
void require_local(std::string_view op, std::initializer_list<const Tensor*> inputs);

}  // namespace moemesh::api
