#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "api/op_type.h"
#include "dist/recorder.h"
#include "program/memory.h"
#include "program/values.h"

namespace moemesh::api {

/// A program, with the tensors that it was recorded on and that are none of its arguments.
struct Recorded {
  std::shared_ptr<const program::Program> program;
  std::vector<Tensor> constants;         ///< The leaves that follow the arguments' own.
  std::vector<Tensor> placed_constants;  ///< The DistTensors that some of those are pieces of.
};

/// Makes a program of the calls on its placeholders. Each call is checked as it comes, and on a
/// mesh it is sharded by its rule at once (recorder_on_mesh.cpp).
class Recorder final : public dist::Recorder {
 public:
  /// While it lives, this thread's calls go to the recorder.
  class Scope {
   public:
    explicit Scope(Recorder& recorder) : enclosing_(std::exchange(current(), &recorder)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { current() = enclosing_; }

   private:
    Recording* enclosing_;
  };

  /// A placeholder for the next argument, whose leaves come as Bindings::add has them. Its data is
  /// not kept. With `keeps_origin`, errors say which op a DistTensor came from.
  Tensor argument(const Tensor& example, bool keeps_origin = false);
  /// A placeholder for memory of the program's own.
  Tensor made(const Dims& shape, DType dtype, Device device);
  /// Outputs that are no tensor are left to the program.
  Outputs call(const OpType& op, Arguments arguments);
  /// Without checks, for the kernel on one rank's pieces. Outputs that are no tensor are skipped.
  void call_kernel(const OpType& op, Arguments arguments, Arithmetic arithmetic);
  Recorded finish(std::span<const Tensor> results);

  [[nodiscard]] const std::vector<ProcessMesh>& meshes() const { return program_.meshes; }

  Tensor copy(const Tensor& source, DType dtype, Device device) override;
  Tensor import(const Tensor& tensor) override;
  Tensor reshard(std::string_view op, std::string_view argument, const Tensor& tensor,
                 const std::vector<spmd::ReshardStep>& steps) override;
  void settle(std::string_view op, const ProcessMesh& mesh, std::span<Tensor> arrays) override;
  Tensor join(const Tensor& whole) override;
  uint64_t writes_to(const Tensor& piece) override;

 private:
  class ShardedCall;
  using Value = program::Value;
  using Words = std::vector<int64_t>;

  /// A result that a later call with the same input takes again, unless either has been written.
  struct Earlier {
    uint64_t writes;
    Tensor result;
  };
  struct PlacedArgument {
    Tensor example;
    Tensor placeholder;
    std::shared_ptr<const dist::KeptSum> kept_sum;
  };

  Address<> add_buffer(program::Buffer buffer, const Tensor& leaf);
  Value value_of(const Tensor& tensor);
  std::vector<Value> values_of(std::span<const Tensor> tensors);
  [[nodiscard]] Tensor placeholder(const Value& value) const;
  /// In the layout of `outline`.
  Tensor received(const Tensor& outline, const Tensor& source);
  void note_write(const Tensor& out, std::string_view name);
  void add_compute(const OpType& op, program::Compute work, std::span<const Tensor> tensors);

  int mesh_number(const ProcessMesh& mesh);
  program::Placed placed_of(const Tensor& tensor);
  Tensor with_piece(const Tensor& tensor, Tensor piece, dist::Lineage lineage);
  Tensor placed_argument(const Tensor& example, bool keeps_origin);
  Tensor placed_constant(const Tensor& tensor);
  Outputs call_on_mesh(const OpType& op, std::vector<Tensor> inputs, Arguments arguments);
  Tensor add_reshard(std::string_view op, program::Reshard work, const Tensor& tensor,
                     bool is_needed);
  void return_kept_sums();
  /// Tells one value from another, as long as nothing writes to it.
  Words identity_of(const Tensor& tensor);

  program::Program program_;
  std::shared_ptr<std::deque<Slot>> slots_ = std::make_shared<std::deque<Slot>>();
  std::vector<int> constant_buffers_;
  std::map<Words, int> buffer_of_constant_;
  Recorded recorded_;
  std::map<int, uint64_t> writes_;  // in place, by buffer; all that are given count as kNone
  std::vector<PlacedArgument> placed_arguments_;
  std::map<const dist::State*, Tensor> placed_constants_;
  std::map<Words, Earlier> earlier_;
};

/// Throws if two of a node's outputs share memory.
void require_apart(const OpType& op, const program::Sharing& sharing,
                   const std::vector<program::Value>& outputs);

}  // namespace moemesh::api
