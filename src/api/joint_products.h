#pragma once

#include <memory>

#include "program/memory.h"

namespace moemesh::api {

/// The same program, in which the matmuls of one input by several matrices are one node each, as
/// for q, k and v. That input is then converted once, and the threads share out all the rows.
std::shared_ptr<const program::Program> with_joint_products(
    std::shared_ptr<const program::Program> program, const program::Sharing& sharing);

}  // namespace moemesh::api
