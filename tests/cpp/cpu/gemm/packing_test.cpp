#include <gtest/gtest.h>

#include "cpu/random_tensors.h"

namespace moemesh::test {
namespace {

class Packing : public ::testing::TestWithParam<Storage> {
 protected:
  [[nodiscard]] static std::vector<std::byte> codes_of(const Tensor& rows) {
    return {rows.bytes(), rows.bytes() + rows.storage().value_bytes(rows.shape())};
  }

  std::mt19937 random_{3};
  const DType format_ = GetParam().dtype;
  const PackOptions options_{.layout = GetParam().layout};
  const int64_t depth_ = depth_for(format_, format_of(format_).block_values < 32 ? 77 : 512);
  const Tensor weight_ = random_weights({2, rows_for(format_, 70), depth_}, format_, random_);
};

TEST_P(Packing, GivesBackTheOriginalBytes) {
  const Tensor listed = Tensor::from_list({weight_.select(0, 0), weight_.select(0, 1)});
  for (const Tensor& source : {weight_, listed}) {
    const Tensor back = unpack(pack(source, options_));
    EXPECT_EQ(back.storage(), weight_.storage());
    EXPECT_EQ(codes_of(back), codes_of(weight_));
    EXPECT_TRUE(same_bits(dequantize(back), dequantize(weight_)));
  }
}

TEST_P(Packing, StaysWithinTheCallersMemory) {
  std::vector<std::byte> memory(packed_bytes(weight_, options_));
  PackOptions options = options_;
  options.memory = memory;
  const Tensor packed = pack(weight_, options);
  EXPECT_EQ(packed.layout(), options.layout);
  EXPECT_EQ(packed.bytes(), memory.data());
  EXPECT_EQ(packed.nbytes(), std::ssize(memory));
  EXPECT_TRUE(same_bits(dequantize(packed), dequantize(weight_)));
  EXPECT_THROW(pack(packed, options), InvalidArgument);
  options.memory = options.memory.subspan(1);
  EXPECT_THROW(pack(weight_, options), InvalidArgument);
}

TEST_P(Packing, TakesAndGivesAnyRangeOfBytes) {
  const std::vector<std::byte> codes = codes_of(weight_);
  const auto total = static_cast<int64_t>(codes.size());
  const Tensor packed = reserve_packed(weight_, options_);
  std::vector<int64_t> cuts = {0, total / 140 * 32, total};
  for (int cut = 0; cut < 4; ++cut) cuts.push_back(static_cast<int64_t>(random_() % total));
  std::ranges::sort(cuts);
  for (size_t cut = cuts.size() - 1; cut-- > 0;) {
    write_bytes(packed, cuts[cut], {codes.begin() + cuts[cut], codes.begin() + cuts[cut + 1]});
  }
  EXPECT_TRUE(same_bits(dequantize(packed), dequantize(weight_)));
  for (size_t first = 0; first + 3 < cuts.size(); ++first) {
    std::vector<std::byte> part(cuts[first + 3] - cuts[first]);
    read_bytes(packed, cuts[first], part);
    EXPECT_TRUE(std::equal(part.begin(), part.end(), codes.begin() + cuts[first]));
  }
  EXPECT_THROW(write_bytes(packed, 1, codes), InvalidArgument);
  EXPECT_THROW(write_bytes(packed, -1, {}), InvalidArgument);
  EXPECT_THROW(write_bytes(weight_, 0, codes), InvalidArgument);
}

std::vector<Storage> packed_storages() {
  std::vector<Storage> storages;
  for (const DType format : weight_formats()) {
    storages.push_back({format, Layout::Packed});
    if (format_of(format).fast_bytes != 0) storages.push_back({format, Layout::Fast});
  }
  return storages;
}

INSTANTIATE_TEST_SUITE_P(Formats, Packing, ::testing::ValuesIn(packed_storages()),
                         [](const auto& info) {
                           return std::string(dtype_name(info.param.dtype)) +
                                  (info.param.layout == Layout::Fast ? "_fast" : "");
                         });

}  // namespace
}  // namespace moemesh::test
