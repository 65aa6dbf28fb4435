#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "moemesh/device.h"
#include "moemesh/dtype.h"
#include "moemesh/export.h"

namespace moemesh {

namespace dist {
struct Access;
struct State;
}  // namespace dist

using Shape = std::vector<int64_t>;

/// Strided data is as the caller or the file holds it; packed data comes from pack().
enum class Layout : uint8_t { Strided, Packed };

/// The rows and columns of a weight that share one entry of its separate scales.
struct ScaleBlock {
  int64_t rows = 1;
  int64_t cols = 1;

  bool operator==(const ScaleBlock&) const = default;
};

/// A view of an n-dimensional array. Copies and slices share the data and keep it alive.
///
/// Strides count bytes, and data need not be aligned. Where values are stored in blocks, a
/// stride leads from one block to the next. Dims may be negative and then count from the end.
class MOEMESH_API Tensor {
 public:
  /// No tensor: an optional argument that is left out.
  Tensor() = default;

  static Tensor empty(Shape shape, DType dtype, Device device = {});
  /// Room on the CPU for the values of `model`, and for its separate scales, in `layout`.
  static Tensor empty_like(const Tensor& model, Layout layout);
  static Tensor zeros(Shape shape, DType dtype);

  /// Views the caller's memory, which `owner` may keep alive. No strides means row-major.
  static Tensor view(const void* data, Shape shape, DType dtype, Shape byte_strides = {},
                     std::shared_ptr<const void> owner = {}, Device device = {},
                     Layout layout = Layout::Strided);

  /// Views tensors of one shape and format as one with a new first dim, without copying them.
  static Tensor from_list(std::vector<Tensor> parts);

  [[nodiscard]] bool defined() const { return defined_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] int ndim() const { return static_cast<int>(shape_.size()); }
  [[nodiscard]] int64_t size(int dim) const;
  [[nodiscard]] int64_t numel() const;
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Layout layout() const { return layout_; }
  [[nodiscard]] Device device() const { return device_; }

  /// The bytes that the values take, separate scales included.
  [[nodiscard]] int64_t nbytes() const;

  /// The first value. A list or a distributed tensor has no single address, and throws.
  [[nodiscard]] std::byte* bytes() const;
  template <class T>
  [[nodiscard]] T* data() const {
    return reinterpret_cast<T*>(bytes());
  }
  [[nodiscard]] const Shape& strides() const { return strides_; }
  [[nodiscard]] int64_t stride(int dim) const;
  [[nodiscard]] bool is_contiguous() const;
  [[nodiscard]] const std::shared_ptr<const void>& owner() const { return owner_; }

  [[nodiscard]] bool is_list() const { return parts_ != nullptr; }
  [[nodiscard]] const std::vector<Tensor>& parts() const;

  /// The scales of a format that keeps them apart from its codes; otherwise no tensor.
  [[nodiscard]] const Tensor& scales() const;
  [[nodiscard]] ScaleBlock scale_block() const { return scale_block_; }
  [[nodiscard]] Tensor with_scales(Tensor scales, ScaleBlock block) const;

  /// A slice along `dim` starts at a multiple of this, and ends at one or at the dim's end.
  [[nodiscard]] int64_t granule(int dim) const;

  [[nodiscard]] Tensor slice(int dim, int64_t begin, int64_t end, int64_t step = 1) const;
  [[nodiscard]] Tensor select(int dim, int64_t index) const;
  [[nodiscard]] Tensor swap_dims(int first, int second) const;
  [[nodiscard]] Tensor unsqueeze(int dim) const;
  /// Repeats dims of size 1, and adds dims in front, by a stride of 0.
  [[nodiscard]] Tensor broadcast_to(const Shape& shape) const;
  /// A view where the data is contiguous, else a copy.
  [[nodiscard]] Tensor reshaped(Shape shape) const;

  /// These return the tensor itself when it already is what they ask for.
  [[nodiscard]] Tensor contiguous() const;
  [[nodiscard]] Tensor to(DType dtype) const;
  [[nodiscard]] Tensor to(Device device) const;

  /// A row-major copy.
  [[nodiscard]] Tensor clone() const;
  /// Overwrites the values with those of a CPU tensor of this shape, converting plain dtypes.
  /// The two must not overlap, and their separate scales must be of one dtype and block.
  void copy_from(const Tensor& source) const;

  /// Whether this is a DistTensor, whose shape is global and whose data is in its local piece.
  [[nodiscard]] bool is_distributed() const { return distributed_ != nullptr; }

 private:
  friend struct dist::Access;

  [[nodiscard]] int checked_dim(int dim) const;
  /// How many values along `dim` one stride spans.
  [[nodiscard]] int64_t values_per_stride(int dim) const;
  [[nodiscard]] int64_t values_per_scale(int dim) const;
  void require_local(const char* action) const;

  Shape shape_;
  Shape strides_;
  std::byte* data_ = nullptr;
  std::shared_ptr<const void> owner_;
  std::shared_ptr<const std::vector<Tensor>> parts_;
  std::shared_ptr<const Tensor> scales_;
  std::shared_ptr<const dist::State> distributed_;
  ScaleBlock scale_block_;
  Device device_;
  DType dtype_ = DType::Float32;
  Layout layout_ = Layout::Strided;
  bool defined_ = false;
};

/// The same values on `device`.
inline Tensor asarray(const Tensor& array, Device device = {}) { return array.to(device); }

}  // namespace moemesh
