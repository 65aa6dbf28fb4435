// The checks of accuracy can fail.
#include "tests/layer_checks.h"

namespace ascend_test {
namespace {

void expect_one_percent_to_fail(const std::string& what, const std::vector<double>& result,
                                const Expected& expected) {
  expect_close(what, result, expected);
  for (const double factor : {1.01, 0.99}) {
    std::vector<double> planted = result;
    for (double& value : planted) value *= factor;
    const Accuracy accuracy = measure_accuracy(planted, expected);
    expect(!accuracy.passes(), what + " passes with a planted error: " + accuracy.text());
  }
}

}  // namespace

TEST(a_planted_error_of_one_percent_fails_in_each_operator) {
  for (const char* format : {"f16", "bf16", "int8", "q4_0"}) {
    for (const char* style : {"plain", "deepseek", "gpt-oss"}) {
      Problem problem = make_problem(parse_dimensions("small"), format);
      apply_style(problem, style);
      SimDevice device(soc_with(2));
      DeviceLayer layer(device, problem);
      layer.run_all();
      const std::string name = text_of(problem);
      expect_one_percent_to_fail("weights: " + name, layer.weights(),
                                 reference_weights(problem, layer.ids()));
      expect_one_percent_to_fail("expert_out: " + name, layer.expert_out(),
                                 reference_expert_out(problem, layer.ids(), layer.weights()));
      expect_one_percent_to_fail("y: " + name, layer.y(),
                                 reference_y(problem, layer.expert_out(), layer.weights()));
    }
  }
}

TEST(each_bound_fails_alone) {
  constexpr size_t kCount = 10000;
  const Expected ones{std::vector<double>(kCount, 1), std::vector<double>(kCount, 0.01), kCount};
  const auto with_errors = [&ones](double even, double odd, double first) {
    std::vector<double> result(kCount);
    for (size_t i = 0; i < kCount; ++i) result[i] = 1 + (i % 2 == 0 ? even : odd);
    result[0] = 1 + first;
    return measure_accuracy(result, ones);
  };
  CHECK(with_errors(0.01, -0.01, 0.05).passes());
  CHECK(!with_errors(0.01, -0.01, 0.07).passes());
  CHECK(!with_errors(0.014, -0.014, 0).passes());
  CHECK(!with_errors(0.001, 0.001, 0).passes());
  CHECK(!with_errors(0, 0, NAN).passes());
}

TEST(wrong_experts_fail) {
  const Problem problem = make_problem({1, 8, 1, 4, 2}, Type::kFloat16);
  CHECK(count_misrouted(problem, {1, 1}) == 1 && count_misrouted(problem, {0, 4}) == 1);
  int right = 0;
  for (int32_t pair = 0; pair < 16; ++pair) {
    if (count_misrouted(problem, {pair / 4, pair % 4}) == 0) ++right;
  }
  CHECK(right == 1);
}

}  // namespace ascend_test
