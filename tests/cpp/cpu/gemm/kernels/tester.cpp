#include "cpu/gemm/kernels/tester.h"

#include <cmath>

#include "cpu/gemm/isa.h"

namespace moemesh::cpu {

Offers emulated_kernels(std::string_view name);
#ifndef MOEMESH_SIMDE
Offers emulated_kernels(std::string_view) { return {}; }
#endif

namespace {

std::shared_ptr<KernelSet> completed(const KernelSet& offered, const KernelSet& all) {
  auto set = std::make_shared<KernelSet>(offered);
  const auto complete = [](GemmKernel& kernel, const GemmKernel& whole) {
    if (kernel.matrix.run != nullptr) kernel = whole;
  };
  for (size_t index = 0; index < kFormats.size(); ++index) {
    complete(set->formats[index].int8, all.formats[index].int8);
    complete(set->formats[index].bfloat16, all.formats[index].bfloat16);
    complete(set->fast[index].int8, all.fast[index].int8);
  }
  return set;
}

std::vector<SetUnderTest> sets_under_test() {
  std::vector<SetUnderTest> sets;
  auto below = std::make_shared<const AllKernels>();
  auto latest = below;
  const auto add = [&](const std::string& name, Offers offers) {
    const auto all = std::make_shared<AllKernels>(*below);
    all->take_over(offers);
    sets.push_back(
        {name, completed(*offers.kernels, all->products),
         offers.sequence != nullptr ? std::make_shared<SequenceKernels>(all->sequence) : nullptr,
         below, offers});
    latest = all;
  };
  for (const InstructionSet& set : instruction_sets()) {
    const std::string name(set.name);
    const Offers emulated = emulated_kernels(name);
    const bool runs = set.supported() && (set.switch_on == nullptr || set.switch_on());
    if (emulated.kernels != nullptr) add(name + "_simde", emulated);
    if (runs) add(name, kernels_of_set(name));
    if (!runs && emulated.kernels == nullptr) sets.push_back({name, {}, {}, {}, {}});
    below = latest;
  }
  return sets;
}

INSTANTIATE_TEST_SUITE_P(Each, Kernels, testing::ValuesIn(sets_under_test()),
                         testing::PrintToStringParamName());

/// A new member of the table needs a test here before its count is raised.
TEST(KernelTable, HasNoMemberThatTheTesterMisses) {
  constexpr size_t kWord = sizeof(void*);
  EXPECT_EQ(sizeof(GemmKernel), 12 * kWord + 3 * sizeof(TileSet));
  EXPECT_EQ(sizeof(FormatKernels), 6 * kWord + 3 * sizeof(GemmKernel));
  EXPECT_EQ(sizeof(RowKernels), 13 * kWord);
  EXPECT_EQ(sizeof(SequenceKernels), (19 + 9 * kCacheFormats.size()) * kWord);
  EXPECT_EQ(sizeof(KernelSet), kWord + 2 * kFormats.size() * sizeof(FormatKernels));
}

TEST_P(Kernels, OfferEverythingOrOnlyAddProducts) {
  const bool full = GetParam().kernels->rows != nullptr;
  int added = 0;
  for (const Format& format : kFormats) {
    SCOPED_TRACE(format.name);
    const FormatKernels& kernels = kernels_of(format.dtype);
    const bool offered = full && is_weight_format(format.dtype) && format.kernels == format.dtype;
    EXPECT_EQ(kernels.repack_rows != nullptr, offered);
    EXPECT_EQ(kernels.repack_columns != nullptr,
              offered && (format.block_values == 1 || format.block_bytes == 4) &&
                  format.dtype != DType::INT8_SCALED);
    const FormatKernels& fast = kernels_of(format.dtype, Layout::Fast);
    EXPECT_EQ(fast.from_compact != nullptr, offered && format.fast_bytes != 0);
    EXPECT_EQ(fast.to_float != nullptr, offered && format.fast_bytes != 0);
    EXPECT_EQ(kernels.to_float != nullptr, offered);
    EXPECT_EQ(kernels.exact.input.prepare != nullptr, offered);
    added +=
        kernels.int8.input.prepare != nullptr || kernels.bfloat16.input.prepare != nullptr ? 1 : 0;
  }
  EXPECT_GT(added, 0);
}

}  // namespace

void Kernels::SetUp() {
  if (GetParam().kernels != nullptr) return;
    // A run that could have reached every set must not pass without one.
#ifdef MOEMESH_SIMDE
  FAIL() << GetParam().name << " runs neither on this CPU nor through SIMDe";
#else
  GTEST_SKIP() << "this CPU lacks " << GetParam().name << "; see docs/instruction-sets.md";
#endif
}

testing::AssertionResult same_values(const std::vector<float>& actual,
                                     const std::vector<float>& expected, bool any_zero) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), 4 * actual.size()) == 0) {
    return testing::AssertionSuccess();
  }
  for (size_t index = 0; index < actual.size(); ++index) {
    const float left = actual[index];
    const float right = expected[index];
    if (left == right && (any_zero || std::signbit(left) == std::signbit(right))) continue;
    if (std::isnan(left) && std::isnan(right)) continue;
    return testing::AssertionFailure() << "value " << index << " is " << left << ", not " << right;
  }
  return testing::AssertionSuccess();
}

}  // namespace moemesh::cpu
