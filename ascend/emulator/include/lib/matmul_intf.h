// Ascend C's MatmulImpl, for operands in GM, and float or int32 results.
#pragma once

#include "kernel_operator.h"

enum class CubeFormat : uint8_t { ND, NZ };

struct MatmulConfig {};
inline constexpr MatmulConfig CFG_MDL{};

namespace AscendC {

template <TPosition position, CubeFormat layout, typename Element, bool transposable = false>
struct MatmulType {
  static_assert(position == TPosition::GM, "a Cube core cannot reach UB");
  using T = Element;
  static constexpr CubeFormat format = layout;
  static constexpr bool isTrans = transposable;
};

template <typename A, typename B, typename C, typename Bias, const MatmulConfig& config>
class MatmulImpl {
  static_assert(std::is_same_v<typename A::T, typename B::T> && !A::isTrans);
  static_assert(A::format == CubeFormat::ND && C::format == CubeFormat::ND);
  static_assert(B::format == CubeFormat::ND ||
                (std::is_same_v<typename B::T, int8_t> && !B::isTrans));
  using Sum = std::conditional_t<std::is_same_v<typename A::T, int8_t>, int32_t, float>;
  static_assert(std::is_same_v<typename C::T, Sum> && std::is_same_v<typename Bias::T, Sum>);

 public:
  void SetSubBlockIdx(uint8_t /*index*/) {}

  void Init(const TCubeTiling* tiling, TPipe* /*pipe*/, ASCEND_SIM_SITE) {
    ascend_sim::init_matmul(state_, *tiling, site);
  }

  void SetOrgShape(int /*m*/, int n, int ka, int kb, int kc) {
    state_.org_n = n;
    state_.org_ka = ka;
    state_.org_kb = kb;
    state_.org_kc = kc;
  }

  void SetSingleShape(int m, int n, int k) {
    state_.m = m;
    state_.n = n;
    state_.k = k;
  }

  void SetTensorA(const GlobalTensor<typename A::T>& a, bool transposed) {
    state_.a = a.at();
    state_.transpose_a = transposed;
  }

  void SetTensorB(const GlobalTensor<typename B::T>& b, bool transposed) {
    state_.b = b.at();
    state_.transpose_b = transposed;
  }

  template <bool sync>
  void IterateAll(const GlobalTensor<Sum>& c, uint8_t atomic, ASCEND_SIM_SITE) {
    ascend_sim::run_matmul(state_, c.at(), atomic != 0, site);
  }

  void End(ASCEND_SIM_SITE) { ascend_sim::end_matmul(state_, site); }

 private:
  ascend_sim::Matmul state_{ascend_sim::kTypeOf<typename A::T>, B::isTrans,
                            B::format == CubeFormat::NZ};
};

}  // namespace AscendC
