#include <gtest/gtest.h>

#include "cpu/random_tensors.h"
#include "moemesh/moemesh.h"

namespace moemesh::test {
namespace {

// matmul is held to float64 in every format by gemm/linear_test.cpp.
TEST(GroupedMatmul, GivesEachSlotTheBitsOfMatmulInEveryFormat) {
  const ContextScope scope(Context({.threads = 3, .batch_invariant = true}));
  std::mt19937 random(5);
  const int32_t chosen[4][2] = {{2, 0}, {2, 2}, {-1, 0}, {-1, -1}};
  const Tensor ids = Tensor::view(chosen, {4, 2}, DType::Int32);
  for (const DType format : weight_formats()) {
    const Tensor w = random_weights({3, 40, 256}, format, random);
    for (const Shape& shape : {Shape{4, 256}, Shape{4, 2, 256}}) {
      const Tensor x = random_floats(shape, random);
      const Tensor y = grouped_matmul(x, ids, x.ndim() == 2 ? w : pack(w));
      for (int slot = 0; slot < 8; ++slot) {
        const int32_t expert = chosen[slot / 2][slot % 2];
        const Tensor row = x.reshaped({x.numel() / 256, 256}).select(0, slot / (4 - x.ndim()));
        EXPECT_TRUE(same_bits(y.reshaped({8, 40}).select(0, slot),
                              expert < 0 ? Tensor::zeros({40}, DType::Float32)
                                         : matmul(row, w.select(0, expert), false, true)))
            << dtype_name(format) << ", slot " << slot;
      }
    }
  }
}

}  // namespace
}  // namespace moemesh::test
