#pragma once

#include <algorithm>

#include "api/session.h"

namespace moemesh::test {

/// An op's kernel on its arguments and outputs, as a rank runs it: the outputs may be float32.
template <class... Values>
void run_kernel(std::string_view name, const Values&... values) {
  const api::OpType& op = *std::ranges::find(api::op_types(), name, &api::OpType::name);
  api::Session().run_kernel(op, api::ArgumentWriter(values...), current_settings().arithmetic);
}

}  // namespace moemesh::test
