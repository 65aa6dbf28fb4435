#pragma once

#include "cpu/gemm/product.h"

namespace moemesh::cpu {

/// multiply()'s route for the transpose of packed or quantised weights, whose blocks run along the
/// product's outputs. A patch at a time is decoded, turned into panels of floats in the cache, and
/// used for all the tokens.
void run_turned(Scratch& scratch, const Product& product);

}  // namespace moemesh::cpu
