// The subset of Ascend C that the kernels use, implemented on the emulator. Names, parameter types
// and defaults are the vendor's; whatever is missing here fails to compile.
#pragma once

#include "sim/language.h"
#include "sim/memory.h"
#include "sim/vector.h"
