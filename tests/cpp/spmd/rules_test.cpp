// The choices of the rules, without ranks.
#include <gmock/gmock.h>

#include "dist/ranks.h"
#include "spmd/signature.h"

namespace moemesh::test {
namespace {

using testing::HasSubstr;

SpmdInput placed(const Shape& shape, const char* placements, std::optional<DType> dtype = {}) {
  return {.shape = shape, .dtype = dtype, .placements = parse_placements(placements)};
}

/// "[R] [S(1)] -> [S(1)]"
std::string layouts_text(const SpmdResult& result) {
  std::string text;
  for (const auto& input : result.inputs)
    text += input ? placements_text(input->placements) + " " : "";
  text += "->";
  for (const SpmdTensor& output : result.outputs) text += " " + placements_text(output.placements);
  return text;
}

std::string by_cost(const char* op, const Shape& mesh, const std::vector<SpmdInput>& inputs,
                    const std::map<std::string, SpmdAttribute>& attrs = {}) {
  return layouts_text(infer_spmd(op, mesh, inputs, attrs, "cost"));
}

TEST(Rules, FirstKeepsTheEarliestClaimAndCostMovesTheSmallerTensor) {
  const std::vector<SpmdInput> inputs = {placed({8, 1024}, "S0"), placed({1024, 4096}, "S1")};
  EXPECT_EQ(layouts_text(infer_spmd("matmul", {4}, inputs)), "[S(0)] [R] -> [S(0)]");
  EXPECT_EQ(by_cost("matmul", {4}, inputs), "[R] [S(1)] -> [S(1)]");
}

TEST(Rules, ACheapAllToAllOfWeightsPaysForItsReduction) {
  EXPECT_EQ(by_cost("matmul", {64}, {placed({64, 1024}, "S0"), placed({1024, 1024}, "S1")}),
            "[R] [S(1)] -> [S(1)]");
}

TEST(Rules, TwoClaimsOnOneAxisAreAnErrorOnlyForFirst) {
  const std::vector<SpmdInput> inputs = {placed({8, 64}, "S1,R"), placed({64, 512}, "R,S0")};
  EXPECT_THAT(message_of<InvalidArgument>([&] {
                infer_spmd("matmul", {2, 2}, inputs);
              }),
              HasSubstr("matmul: input 1 splits its dim 0"));
  EXPECT_THAT(by_cost("matmul", {2, 2}, inputs), HasSubstr("S(0)] ->"));
}

TEST(Rules, TermsPassOnlyWhereTheOpIsLinearInThem) {
  const SpmdInput terms = placed({8, 8}, "P");
  const SpmdInput copies = placed({8, 8}, "R");
  EXPECT_EQ(by_cost("add", {2}, {terms, copies}), "[P] [P] -> [P]");
  EXPECT_EQ(by_cost("multiply", {2}, {copies, terms}), "[R] [R] -> [R]");
  EXPECT_EQ(by_cost("multiply", {2}, {terms, terms}), "[R] [R] -> [R]");
  EXPECT_EQ(by_cost("sum", {2}, {terms}), "[P] -> [P]");
  // A sum is scattered only if another input is already split.
  EXPECT_EQ(by_cost("swiglu", {2}, {terms, copies}), "[R] [R] -> [R]");
  EXPECT_EQ(by_cost("swiglu", {2}, {terms, placed({8, 8}, "S0")}), "[S(0)] [S(0)] -> [S(0)]");
  EXPECT_EQ(by_cost("softmax", {2}, {placed({8}, "P")}), "[R] -> [R]");
  EXPECT_EQ(layouts_text(infer_spmd("add", {2}, {terms, copies})), "[R] [R] -> [R]");
}

TEST(Rules, AnUnevenReshapeKeepsItsPiecesByAGranule) {
  EXPECT_EQ(by_cost("reshape", {2}, {placed({5, 4}, "S0")}, {{"shape", Shape{20}}}),
            "[S(0)] -> [S(0/4)]");
  EXPECT_EQ(by_cost("reshape", {2}, {placed({10}, "S0")}, {{"shape", Shape{5, 2}}}),
            "[S(0/2)] -> [S(0)]");
}

TEST(Rules, QuantisedWeightsSetTheGranuleForAll) {
  const SpmdInput up = placed({4, 768, 256}, "S1", DType::Q4_K);
  const SpmdInput slots = placed({8, 2}, "R");
  EXPECT_EQ(
      by_cost("moe_expert_ffn", {2},
              {placed({8, 256}, "R"), slots, {}, up, placed({4, 256, 768}, "R", DType::Q4_K)}),
      "[R] [R] [S(1/256)] [S(2/256)] -> [P]");
}

TEST(Rules, BatchInvariantLayoutsDoNotDependOnTheBatch) {
  const auto layouts = [](int64_t tokens) {
    return by_cost("matmul", {2}, {placed({tokens, 64}, "S0"), placed({64, 64}, "S0")});
  };
  EXPECT_NE(layouts(2), layouts(4096));
  set_batch_invariant(true);
  EXPECT_EQ(layouts(1), layouts(4096));
  set_batch_invariant(false);
}

TEST(Rules, AnOpWithoutARuleReplicates) {
  const Tensor x = Tensor::view(nullptr, {4, 4}, DType::Float32);
  const spmd::Problem problem{
      "new_op", {2, 2}, {}, {spmd::spec_of(x, {Shard(0), Partial()})}, {spmd::spec_of(x, {})}};
  const spmd::Layouts layouts = spmd::infer_layouts(problem, spmd::TieBreak::Cost);
  EXPECT_EQ(layouts.inputs.at(0), Placements(2));
  EXPECT_EQ(layouts.outputs.at(0), Placements(2));
}

TEST(Rules, BadArgumentsAreNamed) {
  const auto complaint = [](const char* op, const std::map<std::string, SpmdAttribute>& attrs) {
    return message_of<InvalidArgument>([&] { infer_spmd(op, {2}, {placed({4}, "R")}, attrs); });
  };
  EXPECT_THAT(complaint("relu", {}), HasSubstr("unknown op 'relu'"));
  EXPECT_THAT(complaint("add", {}), HasSubstr("add: y is missing"));
  EXPECT_THAT(complaint("silu", {{"axis", int64_t{0}}}), HasSubstr("no attribute 'axis'"));
  EXPECT_THAT(complaint("softmax", {{"axis", true}}), HasSubstr("axis must be an integer"));
  EXPECT_THROW(dims_mapping({}, -1), InvalidArgument);
  EXPECT_THROW(placements_from({}, {}, -1), InvalidArgument);
}

}  // namespace
}  // namespace moemesh::test
