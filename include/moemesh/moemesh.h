#pragma once

// The whole public C++ interface. op_options.h and ops.h are generated from ops/*.yaml.
#include "moemesh/checkpoint.h"
#include "moemesh/device.h"
#include "moemesh/dist_tensor.h"
#include "moemesh/dtype.h"
#include "moemesh/error.h"
#include "moemesh/files.h"
#include "moemesh/layer.h"
#include "moemesh/mesh.h"
#include "moemesh/op_options.h"
#include "moemesh/ops.h"
#include "moemesh/pending.h"
#include "moemesh/placement.h"
#include "moemesh/runtime.h"
#include "moemesh/tensor.h"
#include "moemesh/trace.h"
#include "moemesh/weights.h"
