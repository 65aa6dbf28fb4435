// One rank's part of a program, as the bytes of an order.
#pragma once

#include "dist/orders.h"
#include "program/program.h"

namespace moemesh::lead {

void write_dims(dist::Order& order, std::span<const int64_t> dims);
Shape read_dims(dist::Instructions& given);

void write_program(dist::Order& order, const program::Program& part);
program::Program read_program(dist::Instructions& given);

}  // namespace moemesh::lead
