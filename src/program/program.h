// A program as plain data: nodes in order, over numbered buffers. It holds no address of any data,
// so one serves every call with the same shapes. On a mesh it is one rank's part of the work.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/context.h"
#include "moemesh/mesh.h"
#include "moemesh/tensor.h"
#include "spmd/signature.h"

namespace moemesh::program {

inline constexpr int kNone = -1;

struct Buffer {
  enum class Kind : uint8_t {
    Given,     ///< by the caller: an argument or a constant
    Made,      ///< by a node of the program, in row-major order
    Received,  ///< from a node that moves data between ranks, and brings its own memory
  };

  Kind kind;
  Device device = {};
  Dims shape = {};  ///< of one that is made
  DType dtype = DType::Float32;
  /// The bytes that its values span, counted from the first value.
  int64_t begin = 0;
  int64_t end = 0;
  int may_view = kNone;              ///< What a received one may turn out to be a part of.
  std::string_view written_as = {};  ///< The `out` as which a node writes in place to a given one.
  int slice = 0;                     ///< The one of this process in whose memory it is made.
};

/// A view of a buffer, a list of such views, or nothing. Views cost nothing when a program runs.
struct Value {
  int buffer = kNone;
  int64_t offset = 0;
  Dims shape = {};
  Dims strides = {};
  Storage storage = {};
  std::vector<Value> parts = {};
  std::vector<Value> sides = {};  ///< None, or one for each of kSides.

  [[nodiscard]] bool defined() const { return buffer != kNone || !parts.empty(); }
  bool operator==(const Value&) const = default;
};

/// What makes a value one rank's piece of a DistTensor.
struct Placed {
  int mesh;
  Placements placements;
  Dims shape;
  DType dtype;
  std::string_view last_op;
  uint64_t fingerprint;  ///< Of the ops behind it. A run adds that of the data.
  bool own_scales;
};

/// What the ranks say as they meet.
struct Meeting {
  int mesh;
  std::string detail;
  uint64_t fingerprint;
};

/// An op of the YAML.
struct Compute {
  struct Exchange {
    Meeting meeting;
    std::vector<Dims> shapes;  ///< of the whole inputs
    spmd::Layouts layouts;
  };

  int op;
  std::vector<int64_t> attributes;
  Arithmetic arithmetic;
  std::optional<Exchange> exchange = {};  ///< For an op whose dist_kernel talks to other ranks.
};

/// The first input times the transpose of each other one. Only a schedule makes these, of matmuls.
struct Products {
  Arithmetic arithmetic;
};

/// The same values in another dtype, order or place.
struct Copy {};

/// Makes plain arrays the same on every rank of a mesh.
struct Settle {
  int mesh;
};

/// Replaces the results of a discrete choice by those of the first rank that has made it.
struct Choose {
  Meeting meeting;
  std::vector<int> mesh_dims;
};

/// from_local
struct Join {
  Placed whole;
};

/// Without inputs and outputs where a view does its work, and it is there only for the trace.
struct Reshard {
  std::string argument;
  Placed from;
  std::vector<spmd::ReshardStep> steps;
  bool dequantizes = false;
};

// The next four are for a program that has been cut into slices.

/// Copies runs of bytes, counted from the first of its input and of its output.
struct Move {
  struct Run {
    int64_t from;
    int64_t to;
    int64_t count;
  };
  std::vector<Run> runs;
};

/// Adds up contiguous floats in the order of the inputs. With none it gives zeros.
struct Sum {};

/// Counts ids among a range of the experts. The others become -1.
struct Renumber {
  int64_t experts;
  int64_t begin;
  int64_t end;
};

/// Sends each input's bytes to a rank, and receives the first outputs. All of a program's exchanges
/// write one more output, which keeps them in order.
struct Exchange {
  std::vector<int> to;
  std::vector<int> from;
};

struct Node {  // NOLINT(bugprone-exception-escape): a move copies Dims, and is not noexcept.
  std::string_view name;  ///< A literal: the op that it is, or serves.
  std::variant<Compute, Products, Copy, Settle, Choose, Join, Reshard, Move, Sum, Renumber,
               Exchange>
      work;
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  /// Whether it runs as stages of a parallel region. The others run whole on the calling thread.
  bool is_staged = false;
  bool is_needed = false;      ///< Even if nothing reads its outputs.
  bool skips_outputs = false;  ///< It can leave out any that nothing reads.
  /// The inputs whose strides may change a bit of the result, as a mask.
  uint32_t stride_bound_inputs = 0;
  Value same_as = {};  ///< A view of an input that has the values of the one output.
  int slice = kNone;   ///< The one of this process whose workers run it, if not any.
};

struct Result {
  Value value;
  std::optional<Placed> placed = {};
};

/// The sum of a Partial argument, which later calls use too.
struct KeptSum {
  size_t argument;  ///< among the DistTensors
  Result sum;
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<int> given;  ///< The buffers that a run is given, in that order.
  std::vector<ProcessMesh> meshes;
  std::vector<Node> nodes;
  std::vector<Result> results;
  std::vector<KeptSum> kept_sums;
  bool replicates = false;  ///< An op without a sharding rule has got whole inputs.
};

/// Calls visit(view) for each view of one buffer that `value` is made of, as for_each_leaf does.
template <class Whole, class Visit>
void for_each_view(Whole& value, const Visit& visit) {
  if (value.buffer != kNone) visit(value);
  for (auto& part : value.parts) for_each_view(part, visit);
  for (auto& side : value.sides) for_each_view(side, visit);
}

template <class Values, class Visit>
void for_each_view_of(Values& values, const Visit& visit) {
  for (auto& value : values) for_each_view(value, visit);
}

/// The views that outlive a run.
template <class Visit>
void for_each_result(const Program& program, const Visit& visit) {
  for (const Result& result : program.results) for_each_view(result.value, visit);
  for (const KeptSum& kept : program.kept_sums) for_each_view(kept.sum.value, visit);
}

}  // namespace moemesh::program
