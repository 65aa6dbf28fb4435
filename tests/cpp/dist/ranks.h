// Ranks as threads of this process, and an oracle for sharding that shares no code with the
// library.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "moemesh/moemesh.h"

namespace moemesh::test {

/// Runs `body` on `count` ranks at once. An exception that escapes one fails the test.
void on_ranks(int count, const std::function<void()>& body);

/// Runs `body` on each rank of a mesh of this shape.
void on_mesh(const Shape& shape, const std::function<void(const ProcessMesh&)>& body);

/// What this rank runs at each fault point. Its transport has one before and after it sends.
std::function<void()>& fault_hook();
void pass_fault_point();

/// Multiples of 1/16 from -1 to 1, so that sums of a few are exact. The same on every rank.
Tensor sixteenths(const Shape& shape, unsigned seed, DType dtype = DType::Float32);

/// int32 from -1 to experts - 1.
Tensor random_ids(const Shape& shape, int experts, unsigned seed);

std::vector<double> values_of(const Tensor& tensor);

/// The largest difference over the largest expected value; infinite for unequal shapes or dtypes.
double relative_error(const Tensor& got, const Tensor& expected);

/// Every choice of Replicate, Partial or Shard for each mesh dim.
std::vector<Placements> all_placements(int tensor_ndim, int mesh_ndim);

/// What numpy.array_split gives this rank, mesh dim by mesh dim.
Tensor expected_piece(Tensor whole, const ProcessMesh& mesh, const Placements& placements);

/// `whole` in these placements. Partial terms have mixed signs and are not proportional.
DistTensor spread(const Tensor& whole, const ProcessMesh& mesh, const Placements& placements);

/// The bytes that a trace books under one collective's name.
int64_t bytes_under(const Trace& trace, const std::string& name);

/// The message of the `Exception` that `call` throws, or "nothing was thrown".
template <class Exception>
std::string message_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace moemesh::test
