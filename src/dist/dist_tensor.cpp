#include "moemesh/dist_tensor.h"

#include <atomic>

#include "core/check.h"
#include "core/formats.h"
#include "core/tracing.h"
#include "dist/copies.h"
#include "dist/kept_sum.h"
#include "dist/pieces.h"
#include "dist/recorder.h"
#include "dist/reshard.h"
#include "dist/step.h"

namespace moemesh {
namespace {

void require_plain_input(std::string_view op, std::string_view name, const Tensor& tensor) {
  if (!tensor.defined()) fail("{}: {} must be an array; got none", op, name);
  if (tensor.is_distributed()) {
    fail("{}: {} is already a DistTensor; reshard changes its placements", op, name);
  }
}

DistTensor with_piece(const DistTensor& tensor, DType dtype, Tensor piece) {
  dist::State state = tensor.state();
  state.local = std::move(piece);
  return dist::make_tensor(tensor.shape(), dtype, std::move(state));
}

template <class Change>
DistTensor change_pieces(std::string_view op, const DistTensor& tensor, DType dtype,
                         const Change& change) {
  return dist::in_step(tensor.mesh().ranks(), op,
                       [&] { return with_piece(tensor, dtype, change(tensor.state().local)); });
}

DistTensor traced_reshard(std::string_view op, const DistTensor& tensor,
                          const Placements& placements, const ProcessMesh& mesh) {
  const tracing::Scope trace(op);
  const bool same_mesh = mesh == tensor.mesh();
  const Placements to = spmd::checked_placements(op, tensor, mesh.shape(), placements,
                                                 same_mesh ? tensor.placements() : Placements{});
  if (same_mesh && tensor.state().kept_sum && !spmd::has_partial(to)) {
    const DistTensor sum =
        dist::reshard_within(op, "tensor", dist::in_use(op, "tensor", tensor), to);
    // A copy, because the caller may write into it.
    DistTensor result = with_piece(sum, sum.dtype(), sum.state().local.clone());
    trace.commit();
    return result;
  }
  const bool recuts = !same_mesh || to != tensor.placements();
  const bool unpacks = recuts && dist::has_unaligned_pieces(tensor);
  if (unpacks && is_quantized(tensor.dtype())) {
    fail(
        "{}: the pieces of {} do not start at whole blocks, so they cannot be joined; dequantize "
        "it first, or shard it with a granule",
        op, dist::describe_placed(tensor));
  }
  const DistTensor source =
      unpacks
          ? with_piece(tensor, tensor.dtype(), dequantize(tensor.state().local).to(tensor.dtype()))
          : tensor;
  DistTensor result = same_mesh ? dist::reshard_within(op, "tensor", source, to)
                                : dist::reshard_across(op, source, to, mesh);
  if (unpacks) result = pack(result);
  trace.commit();
  return result;
}

DistTensor reshard_in_step(std::string_view op, const DistTensor& tensor,
                           const Placements& placements, const ProcessMesh& mesh) {
  if (dist::Recorder* recorder = dist::recorder()) {
    return traced_reshard(op, recorder->import(tensor), placements, mesh);
  }
  return dist::in_step(dist::ranks_of_both(tensor.mesh(), mesh), op,
                       [&] { return traced_reshard(op, tensor, placements, mesh); });
}

/// Meets the other ranks, makes sure that copies are equal, and returns the joined pieces' lineage.
uint64_t join_pieces(const dist::Purpose& purpose, dist::State& state) {
  const ProcessMesh& mesh = state.mesh;
  if (mesh.size() == 1) return 0;
  const std::vector<int> copy_dims = spmd::dims_with_copies(mesh.shape(), state.placements);
  // Pieces without copies need not be read. A serial number tells them from other tensors'.
  static std::atomic<uint64_t> serial{0};
  const uint64_t mark = copy_dims.empty()
                            ? ++serial
                            : dist::settle_rounding(purpose.op, mesh, copy_dims, {&state.local, 1});
  const Shape marks =
      dist::Collective(purpose, mesh.ranks(), Shape(mesh.size(), static_cast<int64_t>(mark)))
          .counts();
  uint64_t lineage = 0;
  for (int position = 0; position < mesh.size(); ++position) {
    const int64_t original = dist::original_of(mesh.shape(), copy_dims, position);
    if (marks[position] != marks[original]) {
      fail<CommunicationError>("{}: ranks {} and {} disagree on the values of {}", purpose.op,
                               mesh.ranks()[original], mesh.ranks()[position], purpose.detail);
    }
    lineage = dist::mix(lineage, marks[position]);
  }
  return lineage;
}

}  // namespace

struct dist::Access {
  static Tensor make(const Dims& shape, DType dtype, State state) {
    Tensor tensor;
    tensor.dims_ = shape;
    tensor.storage_ = state.local.storage_;
    tensor.storage_.dtype = dtype;
    tensor.device_ = state.local.device_;
    state.kept_sum = nullptr;
    tensor.place_ = std::make_shared<const State>(std::move(state));
    return tensor;
  }

  static const State& state(const Tensor& tensor) {
    return *std::get<Tensor::Ranks>(tensor.place_);
  }
};

Tensor dist::make_tensor(const Dims& shape, DType dtype, State state) {
  return Access::make(shape, dtype, std::move(state));
}

Tensor dist::as_copies(const Tensor& array, const ProcessMesh& mesh, const Lineage& lineage) {
  State state{mesh, Placements(mesh.ndim()), mesh.coordinate(rank()), array, lineage};
  if (!state.coordinate) state.local = stand_in(array, array.dtype());
  return make_tensor(array.shape(), array.dtype(), std::move(state));
}

DistTensor dist::own_piece(const DistTensor& copies, const Placements& placements) {
  // Taking one's own piece is not a reshard, and the trace of an enclosing op does not list it.
  const std::string_view op = copies.state().lineage.last_op;
  const tracing::Scope untraced(op);
  return reshard_within(op, "array", copies,
                        spmd::checked_placements(op, copies, copies.mesh().shape(), placements));
}

const dist::State& dist::state_of(const Tensor& tensor) { return Access::state(tensor); }

dist::Key& dist::operator<<(Key& key, const Tensor& tensor) {
  return key << tensor.defined() << tensor.shape() << tensor.storage();
}

std::string dist::describe_placed(const Tensor& tensor) {
  if (!tensor.is_distributed()) return describe(tensor);
  const State& state = state_of(tensor);
  return fmt::format("{} as {} from {}", describe(tensor), placements_text(state.placements),
                     state.lineage.last_op);
}

bool dist::has_unaligned_pieces(const Tensor& tensor) {
  if (!tensor.is_distributed()) return false;
  const State& state = state_of(tensor);
  spmd::Spec spec = spmd::spec_of(tensor, {});
  if (state.own_scales && format_of(tensor.dtype()).kind == FormatKind::ScalesApart &&
      tensor.ndim() >= 2) {
    const ScaleBlock block = tensor.scale_block();
    // A scale for a piece's whole row may end where none can inside a longer row.
    if (block.cols < tensor.size(-1) && block.cols % format_of(tensor.dtype()).scale_values != 0) {
      return true;
    }
    // A scale that covers a whole dim allows any cut only if the pieces share it.
    if (block.rows >= tensor.size(-2)) spec.granules.end()[-2] = block.rows;
    if (block.cols >= tensor.size(-1)) spec.granules.end()[-1] = block.cols;
    for (const Side side : kSides) {
      for (const int dim : {-2, -1}) {
        if (!tensor.storage().side_dtype(side)) continue;
        if (tensor.storage().values_per_item(side, dim) > 0) continue;
        spec.granules.end()[dim] = std::max<int64_t>(tensor.size(dim), 1);
      }
    }
  }
  return spmd::first_bad_cut(spec, state.mesh.shape(), state.placements) >= 0;
}

DistTensor::DistTensor(const Tensor& tensor) : Tensor(tensor) {
  if (!is_distributed()) fail("expected a DistTensor; got {}", describe(tensor));
}

const dist::State& DistTensor::state() const { return dist::state_of(*this); }
const ProcessMesh& DistTensor::mesh() const { return state().mesh; }
const Placements& DistTensor::placements() const { return state().placements; }
DimsMapping DistTensor::dims_mapping() const { return moemesh::dims_mapping(placements(), ndim()); }

Tensor DistTensor::local() const { return state().coordinate ? state().local : Tensor(); }

Tensor DistTensor::full() const {
  return reshard_in_step("full", *this, Placements(mesh().ndim()), mesh()).local();
}

DistTensor shard_tensor(const Tensor& array, const ProcessMesh& mesh,
                        const Placements& placements) {
  constexpr std::string_view kOp = "shard_tensor";
  return dist::in_step(mesh.ranks(), kOp, [&] {
    require_plain_input(kOp, "array", array);
    spmd::checked_placements(kOp, array, mesh.shape(), placements);  // before the ranks meet
    Tensor whole = array;
    dist::Lineage lineage{kOp};
    if (mesh.size() > 1 && mesh.coordinate(rank())) {
      if (dist::Recorder* recorder = dist::recorder()) {
        recorder->settle(kOp, mesh, {&whole, 1});
      } else {
        lineage.fingerprint = dist::settle_rounding(kOp, mesh, {&whole, 1});
      }
    }
    return dist::own_piece(dist::as_copies(whole, mesh, lineage), placements);
  });
}

DistTensor from_local(const Tensor& piece, const ProcessMesh& mesh, const Placements& placements,
                      const Shape& shape) {
  constexpr std::string_view kOp = "from_local";
  return dist::in_step(mesh.ranks(), kOp, [&] {
    require_plain_input(kOp, "piece", piece);
    dist::State state{mesh, placements, mesh.coordinate(rank()), piece, {kOp}};
    state.own_scales = true;
    // The pieces exist, so any cuts will do: the check sees the tensor's shape without its blocks.
    const Tensor outline = Tensor::view(nullptr, shape, DType::UInt8);
    state.placements = spmd::checked_placements(kOp, outline, mesh.shape(), placements);
    spmd::check_terms(kOp, piece, state.placements);
    const DType dtype = spmd::local_dtype(piece.dtype(), state.placements);
    if (!state.coordinate) {
      state.local = dist::stand_in(piece, dtype);
      return dist::make_tensor(shape, piece.dtype(), std::move(state));
    }
    const Shape expected =
        spmd::box_shape(spmd::box_at(shape, mesh.shape(), state.placements, *state.coordinate));
    if (piece.shape() != expected) {
      fail("{}: rank {}'s piece of {} as {} must have shape {}; got {}", kOp, rank(),
           shape_text(shape), placements_text(state.placements), shape_text(expected),
           shape_text(piece.shape()));
    }
    if (dist::Recorder* recorder = dist::recorder()) {
      state.local = recorder->import(piece).to(dtype);
      state.local = recorder->join(dist::make_tensor(shape, piece.dtype(), state));
      return dist::make_tensor(shape, piece.dtype(), std::move(state));
    }
    state.local = piece.to(dtype);
    dist::Key key;
    key << kOp << shape << piece.storage() << placements << mesh.shape() << mesh.ranks();
    const std::string detail = fmt::format("{} {} as {}", dtype_name(piece.dtype()),
                                           shape_text(shape), placements_text(placements));
    state.lineage.fingerprint = join_pieces({kOp, detail, key.fingerprint()}, state);
    return dist::make_tensor(shape, piece.dtype(), std::move(state));
  });
}

DistTensor reshard(const DistTensor& tensor, const Placements& placements) {
  return reshard_in_step("reshard", tensor, placements, tensor.mesh());
}

DistTensor reshard(const DistTensor& tensor, const Placements& placements,
                   const ProcessMesh& mesh) {
  return reshard_in_step("reshard", tensor, placements, mesh);
}

DistTensor pack(const DistTensor& weight, const PackOptions& options) {
  return change_pieces("pack", weight, weight.dtype(), [&](const Tensor& piece) {
    if (spmd::has_partial(weight.placements())) {
      fail("pack: weight must not be Partial; got {}", dist::describe_placed(weight));
    }
    // Each piece is packed from its own first row, so the cuts need not fall between panels.
    return pack(piece, options);
  });
}

DistTensor dequantize(const DistTensor& weight) {
  return change_pieces("dequantize", weight, DType::Float32,
                       [](const Tensor& piece) { return dequantize(piece); });
}

DistTensor asarray(const DistTensor& array, Device device) {
  return change_pieces("asarray", array, array.dtype(),
                       [&](const Tensor& piece) { return piece.to(device); });
}

}  // namespace moemesh
