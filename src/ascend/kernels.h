#pragma once

#include "moemesh/device.h"

namespace moemesh::ascend {

void register_ops(Backend backend);

}  // namespace moemesh::ascend
