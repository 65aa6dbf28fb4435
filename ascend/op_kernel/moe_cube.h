// The Cube core's matmul.
#pragma once

#include "kernel_operator.h"
#include "lib/matmul_intf.h"
#include "moe_common.h"

namespace moe_ascend {

template <typename T>
struct SumOf {
  using Type = float;
};

template <>
struct SumOf<int8_t> {
  using Type = int32_t;
};

// An operand in GM whose rows, as they are stored, start `pitch` elements apart.
template <typename T>
struct Matrix {
  GlobalTensor<T> first;
  int32_t pitch;
};

struct ProductSize {
  int32_t rows;
  int32_t columns;
  int32_t depth;
};

// With may_transpose, B can be stored [N, K]; for int8 it then must be. `format` is B's.
// Multipliers share L1 and L0, so one must finish before the next starts.
template <typename T, bool may_transpose, CubeFormat format = CubeFormat::ND>
class Multiplier {
 public:
  using Sum = typename SumOf<T>::Type;

  __aicore__ inline Multiplier(const TCubeTiling& tiling, TPipe& pipe) {
    matmul_.SetSubBlockIdx(0);
    matmul_.Init(&tiling, &pipe);
  }

  __aicore__ inline void multiply(const Matrix<Sum>& c, const Matrix<T>& a, const Matrix<T>& b,
                                  const ProductSize& size, bool transposed = may_transpose) {
    matmul_.SetOrgShape(size.rows, transposed ? size.columns : b.pitch, a.pitch,
                        transposed ? b.pitch : size.depth, c.pitch);
    matmul_.SetSingleShape(size.rows, size.columns, size.depth);
    matmul_.SetTensorA(a.first, false);
    matmul_.SetTensorB(b.first, transposed);
    matmul_.template IterateAll<false>(c.first, 0);
  }

  __aicore__ inline void finish() { matmul_.End(); }

 private:
  MatmulImpl<MatmulType<TPosition::GM, CubeFormat::ND, T>,
             MatmulType<TPosition::GM, format, T, may_transpose>,
             MatmulType<TPosition::GM, CubeFormat::ND, Sum>,
             MatmulType<TPosition::GM, CubeFormat::ND, Sum>, CFG_MDL>
      matmul_;
};

}  // namespace moe_ascend
