#pragma once

#include <algorithm>
#include <functional>
#include <string_view>

#include "api/op_type.h"
#include "dist/collective.h"
#include "program/program.h"

namespace moemesh::api {

/// What a dist_kernel knows of its call, beside this rank's pieces.
class DistCall {
 public:
  DistCall(const OpType& op, const program::Compute::Exchange& exchange, const ProcessMesh& mesh,
           uint64_t fingerprint, Arithmetic arithmetic, std::function<void(Arguments)> run)
      : op_(op),
        exchange_(exchange),
        mesh_(mesh),
        coordinate_(mesh.coordinate(rank()).value()),
        fingerprint_(fingerprint),
        arithmetic_(arithmetic),
        run_(std::move(run)) {}

  /// Runs the op's dense kernel, on its arguments and then its outputs, wherever they lie.
  template <class... Values>
  void run(const Values&... values) const {
    run_(ArgumentWriter(values...));
  }

  [[nodiscard]] const ProcessMesh& mesh() const { return mesh_; }
  [[nodiscard]] bool is_batch_invariant() const { return arithmetic_.batch_invariant; }
  [[nodiscard]] const Shape& coordinate() const { return coordinate_; }
  [[nodiscard]] const spmd::Layouts& layouts() const { return exchange_.layouts; }
  [[nodiscard]] dist::Purpose purpose() const {
    return {op_.name, exchange_.meeting.detail, fingerprint_};
  }

  /// Of the input called `name`, before it was cut.
  [[nodiscard]] const Dims& whole_shape(std::string_view name) const {
    return exchange_.shapes.at(index_of(name));
  }
  /// The indices along `dim` of that input that the rank at `coordinate` has.
  [[nodiscard]] spmd::Range range_of(std::string_view name, int dim,
                                     const Shape& coordinate) const {
    return spmd::range_at(whole_shape(name)[dim], dim, mesh_.shape(),
                          layouts().inputs[index_of(name)], coordinate);
  }

 private:
  [[nodiscard]] size_t index_of(std::string_view name) const {
    return std::ranges::find(op_.inputs, name, &OpType::Input::name) - op_.inputs.begin();
  }

  const OpType& op_;
  const program::Compute::Exchange& exchange_;
  const ProcessMesh& mesh_;
  Shape coordinate_;
  uint64_t fingerprint_;
  Arithmetic arithmetic_;
  std::function<void(Arguments)> run_;
};

}  // namespace moemesh::api
