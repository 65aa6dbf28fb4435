// What every CPU kernel needs of this room.
#pragma once

#include "workers/plan.h"

namespace moemesh::cpu {

using workers::Chunks;
using workers::Plan;
using workers::Range;
using workers::Scratch;
using workers::Worker;

}  // namespace moemesh::cpu
