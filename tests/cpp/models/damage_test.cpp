// The fuzz targets on seeded damage. Whatever still describes a layer must also run.
#include <gtest/gtest.h>

#include <random>

#include "moemesh/error.h"
#include "targets.h"

namespace moemesh {
namespace {

/// Damage goes to the front, where the headers are.
std::string damaged(std::string bytes, std::mt19937& random) {
  const size_t at = random() % std::min<size_t>(bytes.size(), 1500);
  switch (random() % 4) {
    case 0:
      return bytes.substr(0, at);
    case 1:
      bytes[at] = static_cast<char>(random());
      return bytes;
    case 2:
      return bytes.replace(at, 4, "\xff\xff\xff\x7f");
    default:
      if (const size_t digit = bytes.find_first_of("0123456789", at); digit != std::string::npos) {
        bytes[digit] = static_cast<char>('0' + random() % 10);
      }
      return bytes;
  }
}

size_t read_and_run(const fuzz::Target& target, const std::string& bytes) {
  // Without a string's spare capacity, AddressSanitizer sees a read past the end.
  const std::vector<char> exact(bytes.begin(), bytes.end());
  const std::vector<LayerSpec> layers = target.read({exact.data(), exact.size()});
  for (const LayerSpec& spec : layers) {
    const Tensor x = Tensor::zeros({1, spec.hidden_size()}, DType::Float32);
    EXPECT_EQ(MoeLayer(spec, {.pack = bytes.size() % 2 == 0})(x).shape(), x.shape());
  }
  return layers.size();
}

TEST(Damage, IsRefusedCleanlyOrHarmless) {
  std::mt19937 random(1);
  size_t layers_from_seeds = 0;
  for (const fuzz::Target& target : fuzz::targets()) {
    SCOPED_TRACE(target.name);
    for (const std::string& seed : target.seeds()) {
      layers_from_seeds += read_and_run(target, seed);
      for (int round = 0; round < 40; ++round) read_and_run(target, damaged(seed, random));
    }
  }
  // Twelve models through their weights and through their configs, and three GGUF files.
  EXPECT_GE(layers_from_seeds, 27);
}

}  // namespace
}  // namespace moemesh
