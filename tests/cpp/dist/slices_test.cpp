// A transformer block that ranks share by its roles, through the C interface.
#include <gmock/gmock.h>

#include <deque>
#include <random>
#include <set>

#include "c_api/arrays.h"
#include "dist/ranks.h"
#include "lead/byte_set.h"
#include "lead/cuts.h"

namespace moemesh::test {
namespace {

using lead::ByteSet;
using Bytes = std::set<int64_t>;

Bytes members_of(const ByteSet& set) {
  Bytes bytes;
  for (const auto [begin, end] : set.ranges()) {
    for (int64_t byte = begin; byte < end; ++byte) bytes.insert(byte);
  }
  return bytes;
}

std::pair<ByteSet, Bytes> random_view(std::mt19937& random) {
  const auto below = [&](int bound) { return static_cast<int64_t>(random() % bound); };
  program::Value view{0,
                      below(40),
                      {1 + below(9), 1 + below(4), 1 + below(6)},
                      {4 * below(16), below(14), 1 + below(2)},
                      {DType::UInt8}};
  Bytes bytes;
  for (int64_t row = 0; row < view.shape[0]; ++row) {
    for (int64_t head = 0; head < view.shape[1]; ++head) {
      for (int64_t item = 0; item < view.shape[2]; ++item)
        bytes.insert(view.offset + row * view.strides[0] + head * view.strides[1] +
                     item * view.strides[2]);
    }
  }
  return {ByteSet(view), bytes};
}

TEST(Slices, SetsOfBytesAgreeWithPlainSets) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    auto [set, bytes] = random_view(random);
    for (int step = 0; step < 4; ++step) {
      const auto [other, others] = random_view(random);
      const unsigned kind = random() % 3;
      set = kind == 0 ? set | other : kind == 1 ? set & other : set - other;
      if (kind == 0) bytes.insert(others.begin(), others.end());
      for (auto byte = bytes.begin(); kind != 0 && byte != bytes.end();)
        byte = others.contains(*byte) == (kind == 2) ? bytes.erase(byte) : std::next(byte);
      ASSERT_EQ(members_of(set), bytes) << trial;
      ASSERT_EQ(set.empty(), bytes.empty());
    }
  }
}

TEST(Slices, EachBlockOfEachExpertHasOneHolderAndTheSharesFollowThePortions) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 200; ++trial) {
    const auto experts = static_cast<int64_t>(32 + random() % 33);
    const auto blocks = static_cast<int64_t>(1 + random() % 8);
    std::vector<double> portions(1 + random() % 9);
    double all = 0;
    for (double& portion : portions) all += portion = static_cast<double>(1 + random() % 3);
    std::vector<int> holders(experts * blocks);
    std::vector<double> held(portions.size());
    for (const auto& [slice, box] :
         lead::cut_experts({experts, 32 * blocks, 8}, 1, 32, false, portions)) {
      for (int64_t expert = box[0].begin; expert < box[0].end; ++expert) {
        for (int64_t row = box[1].begin; row < box[1].end; row += 32, ++held[slice])
          ++holders.at(expert * blocks + row / 32);
      }
    }
    EXPECT_THAT(holders, testing::Each(1));
    for (size_t slice = 0; slice < held.size(); ++slice)
      EXPECT_LE(held[slice],
                1.05 * static_cast<double>(experts * blocks) * portions[slice] / all + 1);
  }
}

constexpr int64_t kTokens = 3, kHead = 16, kHidden = 64, kCells = 8;

class SharedBlock {
 public:
  SharedBlock(int64_t heads, int64_t key_heads)
      : query_(sixteenths({heads * kHead, kHidden}, 1)),
        key_(sixteenths({key_heads * kHead, kHidden}, 2)),
        output_(sixteenths({kHidden, heads * kHead}, 3)),
        cache_(sixteenths({kCells, key_heads * kHead}, 4)),
        expected_cache_(cache_.clone()) {
    Array x = argument(x_);
    Array cells = argument(cells_);
    Array cache = argument(cache_);
    Array q = nullptr, k = nullptr, attended = nullptr, y = nullptr;
    auto product = moemesh_matmul_options_default();
    product.transpose_y = 1;
    expect_ok(moemesh_record_matmul(recorder_, x, spread(query_, MOEMESH_ROLE_ROWS), &product, &q));
    expect_ok(moemesh_record_matmul(recorder_, x, spread(key_, MOEMESH_ROLE_ROWS), &product, &k));
    expect_ok(moemesh_record_set_rows(recorder_, cache, cells, k, nullptr, &cache));
    Array keys = view(cache, {kCells, key_heads, kHead});
    expect_ok(moemesh_record_attention(recorder_, view(q, {kTokens, heads, kHead}), keys, keys,
                                       nullptr, &attended));
    expect_ok(moemesh_record_matmul(recorder_, view(attended, {kTokens, heads * kHead}),
                                    spread(output_, MOEMESH_ROLE_BY_HEAD), &product, &y));
    expect_ok(moemesh_record_add(recorder_, x, y, nullptr, &x));
    program_.emplace(
        [&](moemesh_program** made) { return moemesh_recorder_finish(recorder_, made); });
    state_ = spread(cache_, MOEMESH_ROLE_STATE);
  }

  moemesh_sharing check_a_step(unsigned seed) {
    const Tensor x = sixteenths(x_.shape(), seed);
    x_.copy_from(x);
    const std::array<moemesh_array, 3> arrays = {CArray(x_), CArray(cells_), CArray(cache_)};
    const std::array<moemesh_argument, 3> arguments = {
        {{arrays.data(), nullptr}, {&arrays[1], nullptr}, {&arrays[2], nullptr}}};
    moemesh_sharing sharing{};
    expect_ok(moemesh_program_share(nullptr, *program_, arguments.data(), 3, &sharing));
    expect_ok(moemesh_program_run(nullptr, *program_, arguments.data(), 3));

    expected_cache_ = set_rows(expected_cache_, cells_, matmul(x, key_, false, true));
    const Tensor keys = reshape(expected_cache_, {kCells, -1, kHead});
    const Tensor attended =
        attention(reshape(matmul(x, query_, false, true), {kTokens, -1, kHead}), keys, keys);
    EXPECT_LT(
        relative_error(x_, add(x, matmul(reshape(attended, {kTokens, -1}), output_, false, true))),
        1e-4);
    const Tensor held = Tensor::zeros(cache_.shape(), DType::Float32);
    expect_ok(moemesh_weights_read(nullptr, state_, 0, held.bytes(), held.nbytes()));
    EXPECT_LT(relative_error(held, expected_cache_), 1e-5);
    return sharing;
  }

  void overwrite_the_cache() {
    expected_cache_ = sixteenths(cache_.shape(), 9);
    expect_ok(moemesh_weights_write(nullptr, state_, 0, expected_cache_.bytes(), cache_.nbytes()));
  }

 private:
  using Array = const moemesh_array*;

  static void expect_ok(moemesh_status status) {
    EXPECT_EQ(status, MOEMESH_OK) << moemesh_last_error();
  }

  [[nodiscard]] Array argument(const Tensor& like) const {
    Array placeholder = nullptr;
    expect_ok(moemesh_recorder_argument(recorder_, CArray(like), &placeholder));
    return placeholder;
  }

  [[nodiscard]] Array view(Array whole, const Dims& shape) const {
    Array part = nullptr;
    expect_ok(moemesh_recorder_view(recorder_, whole, 0,
                                    CArray(Tensor::view(nullptr, shape, DType::Float32)), &part));
    return part;
  }

  moemesh_weights* spread(const Tensor& memory, moemesh_role role) {
    moemesh_memory_options options = moemesh_memory_options_default();
    options.role = role;
    return spreads_.emplace_back([&](moemesh_weights** made) {
      return moemesh_memory_spread(CArray(memory), &options, made);
    });
  }

  Tensor query_, key_, output_, cache_, expected_cache_;
  Tensor x_ = sixteenths({kTokens, kHidden}, 0);
  std::array<int32_t, kTokens> cell_numbers_ = {5, 0, 2};
  Tensor cells_ = Tensor::view(cell_numbers_.data(), {kTokens}, DType::Int32);
  Owned<moemesh_recorder, moemesh_recorder_free> recorder_{
      [](moemesh_recorder** made) { return moemesh_recorder_create(nullptr, made); }};
  std::deque<CWeights> spreads_;
  moemesh_weights* state_ = nullptr;
  std::optional<Owned<moemesh_program, moemesh_program_free>> program_;
};

TEST(Slices, AttentionTakesOneReductionWhateverTheHeads) {
  for (const auto& [ranks, heads, key_heads] :
       {std::tuple{2, 4, 2}, {3, 10, 5}, {4, 6, 2}, {3, 4, 1}, {5, 2, 2}}) {
    on_ranks(ranks, [heads = heads, key_heads = key_heads] {
      if (rank() != 0) return static_cast<void>(moemesh_follow(nullptr));
      ASSERT_EQ(moemesh_lead(nullptr, nullptr), MOEMESH_OK);
      const ContextScope exact(Context({.exact_activations = true}));
      SharedBlock block(heads, key_heads);
      const moemesh_sharing sharing = block.check_a_step(5);
      EXPECT_EQ(std::tuple(sharing.reductions, sharing.gathers, sharing.unshared_ops),
                std::tuple(1, 0, 0));
      EXPECT_LT(sharing.busiest_bytes, 0.6 * sharing.weight_bytes);
      block.overwrite_the_cache();
      block.check_a_step(6);
    });
  }
}

}  // namespace
}  // namespace moemesh::test
