#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "moemesh/device.h"
#include "moemesh/dims.h"
#include "moemesh/dtype.h"
#include "moemesh/export.h"
#include "moemesh/storage.h"

namespace moemesh {

namespace dist {
struct Access;
struct State;
}  // namespace dist
struct Indirect;
struct Slot;

/// A view of an n-dimensional array: a shape, a Storage, and where the cells lie. That is one
/// strided stretch of memory, a list of such tensors, or the ranks of a mesh. Copies and slices
/// share the data and keep it alive.
///
/// Strides count bytes, and data need not be aligned. Dims may be negative and then count from the
/// end.
class MOEMESH_API Tensor {
 public:
  /// No tensor: an optional argument that is left out.
  // Not defaulted, which would have each `{}` clear all its bytes first.
  Tensor() noexcept {}

  static Tensor empty(const Dims& shape, DType dtype, Device device = {});
  /// Room on the CPU for values, and for the sides that `storage` has.
  static Tensor empty(const Dims& shape, const Storage& storage);
  static Tensor empty_like(const Tensor& model, Layout layout);
  static Tensor zeros(const Dims& shape, DType dtype);

  /// Views the caller's memory, which `owner` may keep alive. No strides means row-major.
  static Tensor view(const void* data, const Dims& shape, DType dtype,
                     const Dims& byte_strides = {}, std::shared_ptr<const void> owner = {},
                     Device device = {}, Layout layout = Layout::Strided);

  /// Views tensors of one shape and storage as one with a new first dim, without copying them.
  static Tensor from_list(std::vector<Tensor> parts);

  [[nodiscard]] bool defined() const { return place_.index() != 0; }
  [[nodiscard]] const Dims& shape() const { return dims_; }
  [[nodiscard]] int ndim() const { return static_cast<int>(dims_.size()); }
  [[nodiscard]] int64_t size(int dim) const { return dims_[checked_dim(dim)]; }
  [[nodiscard]] int64_t numel() const;
  [[nodiscard]] const Storage& storage() const { return storage_; }
  [[nodiscard]] DType dtype() const { return storage_.dtype; }
  [[nodiscard]] Layout layout() const { return storage_.layout; }
  [[nodiscard]] Device device() const { return device_; }

  /// The bytes that the values take, sides included.
  [[nodiscard]] int64_t nbytes() const;

  /// The first value. A list or a distributed tensor has no single address, and throws. So does a
  /// placeholder, which stands for values in a program that is being recorded.
  [[nodiscard]] std::byte* bytes() const;
  template <class T>
  [[nodiscard]] T* data() const {
    return reinterpret_cast<T*>(bytes());
  }
  [[nodiscard]] const Dims& byte_strides() const { return strides_; }
  [[nodiscard]] int64_t stride(int dim) const;
  [[nodiscard]] bool is_contiguous() const;
  [[nodiscard]] const std::shared_ptr<const void>& owner() const;

  [[nodiscard]] bool is_list() const { return std::holds_alternative<Parts>(place_); }
  [[nodiscard]] const std::vector<Tensor>& parts() const;

  /// The scales of a format that keeps them apart from its codes; otherwise no tensor.
  [[nodiscard]] const Tensor& scales() const { return side(Side::Scales); }
  [[nodiscard]] const Tensor& side(Side which) const;
  [[nodiscard]] ScaleBlock scale_block() const { return storage_.scale_block; }
  [[nodiscard]] Tensor with_scales(Tensor scales, ScaleBlock block) const;
  /// All that the format needs, in the order of kSides. On a device, the columns of int4_reordered
  /// are sorted by group, and its last side says where each came from. to() converts.
  using Sides = std::array<Tensor, kSides.size()>;
  [[nodiscard]] Tensor with_sides(Sides sides, ScaleBlock block) const;

  /// A slice along `dim` starts at a multiple of this, and ends at one or at the dim's end.
  [[nodiscard]] int64_t granule(int dim) const;

  [[nodiscard]] Tensor slice(int dim, int64_t begin, int64_t end, int64_t step = 1) const;
  [[nodiscard]] Tensor select(int dim, int64_t index) const;
  [[nodiscard]] Tensor swap_dims(int first, int second) const;
  [[nodiscard]] Tensor unsqueeze(int dim) const;
  /// Repeats dims of size 1, and adds dims in front, by a stride of 0.
  [[nodiscard]] Tensor broadcast_to(const Dims& shape) const;
  /// A view where the data is contiguous, else a copy.
  [[nodiscard]] Tensor reshaped(const Dims& shape) const;

  /// These return the tensor itself when it already is what they ask for.
  [[nodiscard]] Tensor contiguous() const;
  [[nodiscard]] Tensor to(DType dtype) const;
  [[nodiscard]] Tensor to(Device device) const;

  /// A row-major copy.
  [[nodiscard]] Tensor clone() const;
  /// Overwrites the values with those of a CPU tensor of this shape, converting plain dtypes.
  /// The two must not overlap, and their separate scales must be of one dtype and block.
  void copy_from(const Tensor& source) const;

  /// Whether this stands for values in a program that is being recorded, and so has none itself.
  [[nodiscard]] bool is_placeholder() const;

  /// Whether this is a DistTensor, whose shape is global and whose data is in its local piece.
  [[nodiscard]] bool is_distributed() const { return std::holds_alternative<Ranks>(place_); }

 private:
  friend struct dist::Access;
  friend struct Indirect;

  struct Memory {
    Memory(std::byte* first, std::shared_ptr<const void> keeper) noexcept
        : data(first), owner(std::move(keeper)) {}
    std::byte* data;
    const Slot* slot = nullptr;  // with `offset`, in the place of `data`
    int64_t offset = 0;
    std::shared_ptr<const void> owner;
    std::shared_ptr<const Sides> sides;
  };
  using Parts = std::shared_ptr<const std::vector<Tensor>>;
  using Ranks = std::shared_ptr<const dist::State>;

  [[nodiscard]] int checked_dim(int dim) const {
    if (dim < -ndim() || dim >= ndim()) fail_dim(dim);
    return dim < 0 ? dim + ndim() : dim;
  }
  [[noreturn]] void fail_dim(int dim) const;
  void require_local(const char* action) const;
  /// Lets the sides follow a view of their values.
  template <class View>
  void view_sides(const View& view);

  Dims dims_;
  Dims strides_;
  Storage storage_;
  Device device_;
  std::variant<std::monostate, Memory, Parts, Ranks> place_;
};

/// The same values on `device`.
inline Tensor asarray(const Tensor& array, Device device = {}) { return array.to(device); }

}  // namespace moemesh
