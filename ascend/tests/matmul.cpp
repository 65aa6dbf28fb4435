// MoemeshMatmul, and MoemeshCombine as a sum of two arrays. Small integers make both exact.
#include "tests/layer_checks.h"

namespace ascend_test {
namespace {

float small_integer(int64_t index) { return static_cast<float>(index * index % 7 - 3); }

std::vector<uint16_t> small_integers(Type type, int64_t count) {
  std::vector<uint16_t> values;
  values.reserve(static_cast<size_t>(count));
  for (int64_t i = 0; i < count; ++i) {
    values.push_back(static_cast<uint16_t>(encode(type, small_integer(i))));
  }
  return values;
}

void check_product(Type type, int64_t rows, int64_t columns, int64_t depth, bool transposed) {
  std::vector<uint16_t> values = small_integers(type, std::max(rows, columns) * depth);
  std::vector<float> y(static_cast<size_t>(rows * columns));
  SimDevice(soc_with(3))
      .launch(MatmulCall{{values.data(), type, {rows, depth}},
                         {values.data(), type,
                          transposed ? Shape{columns, depth} : Shape{depth, columns}},
                         transposed,
                         {y.data(), Type::kFloat32, {rows, columns}}},
              nullptr, {});
  for (int64_t at = 0; at < rows * columns; ++at) {
    float sum = 0;
    for (int64_t d = 0; d < depth; ++d) {
      sum += small_integer(at / columns * depth + d) *
             small_integer(transposed ? at % columns * depth + d : d * columns + at % columns);
    }
    CHECK(y[static_cast<size_t>(at)] == sum);
  }
}

}  // namespace

TEST(matmul_either_way_round) {
  for (const bool transposed : {false, true}) {
    check_product(Type::kFloat16, 1, 1, 1, transposed);
    check_product(Type::kBfloat16, 3, 900, 33, transposed);
    check_product(Type::kFloat16, 150, 70, 20, transposed);
  }
}

TEST(combine_adds_two_arrays) {
  constexpr int64_t kCount = 1000;
  std::vector<uint16_t> values = small_integers(Type::kBfloat16, kCount + 1);
  std::vector<float> y(kCount);
  SimDevice(soc_with(2))
      .launch(CombineCall<>{{values.data(), Type::kBfloat16, {1, 1, kCount}},
                            {},
                            {},
                            {values.data() + 1, Type::kBfloat16, {1, kCount}},
                            {y.data(), Type::kFloat32, {1, kCount}}},
              nullptr, {});
  for (int64_t i = 0; i < kCount; ++i) {
    CHECK(y[static_cast<size_t>(i)] == small_integer(i) + small_integer(i + 1));
  }
}

}  // namespace ascend_test
