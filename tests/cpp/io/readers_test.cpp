// Headers that no ordinary tool would write. tests/python/test_files.py has the everyday damage.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "io/input_file.h"
#include "io/samples.h"
#include "moemesh/checkpoint.h"
#include "moemesh/error.h"
#include "moemesh/files.h"

namespace moemesh {
namespace {

using samples::bytes_of;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

template <class Read>
void expect_refusal(const std::string& name, const std::string& bytes, const std::string& words,
                    const Read& read) {
  const samples::Folder folder;
  const std::string path = folder.write(name, bytes);
  EXPECT_THAT([&] { read(path); },
              ThrowsMessage<InvalidArgument>(AllOf(HasSubstr(path), HasSubstr(words))));
}

void expect_bad_entries(const std::string& entries, size_t data_bytes, const std::string& words) {
  expect_refusal("x.safetensors",
                 samples::safetensors("{" + entries + "}", std::string(data_bytes, '\0')), words,
                 Checkpoint::open);
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets) {
  return '"' + name + R"(":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets +
         "}";
}

TEST(Safetensors, RefusesInconsistentEntries) {
  const std::string first = entry("a", "[1]", "[0,4]") + ",";
  expect_bad_entries(first + entry("b", "[1]", "[2,6]"), 6, "'b' overlaps");
  expect_bad_entries(first + entry("b", "[1]", "[8,12]"), 12, "'b' leaves a gap");
  expect_bad_entries(first + entry("b", "[1]", "[4,8]"), 9, "1 bytes follow");
  expect_bad_entries(first + entry("b", "[1]", "[4,8]"), 7, "before tensor 'b'");
  expect_bad_entries(entry("a", "[2]", "[0,4]"), 4, "takes 8 bytes");
  expect_bad_entries(entry("a", "[1]", "[4,0]"), 4, "a begin and an end");
  expect_bad_entries(entry("a", "[-1]", "[0,4]"), 4, "whole numbers");
  expect_bad_entries(entry("a", "[1.5]", "[0,4]"), 4, "whole numbers");
  expect_bad_entries(entry("a", "[4294967296,4294967296]", "[0,0]"), 0, "too large");
  expect_bad_entries(entry("a", "[1,1,1,1,1,1,1,1,1]", "[0,4]"), 4, "limit of 8");
  expect_bad_entries(R"("a":7)", 0, "'dtype'");
  expect_bad_entries(R"("a":)" + std::string(100, '['), 0, "nesting");
  expect_refusal("x.safetensors", bytes_of(~uint64_t{0}) + "{}", "limit", Checkpoint::open);
}

TEST(Safetensors, ViewsScalarsEmptyTensorsAndUnalignedData) {
  const samples::Folder folder;
  const Checkpoint checkpoint = Checkpoint::open(
      folder.write("x.safetensors",
                   samples::safetensors({{"empty", {0, 3}}, {"one", {}, "F32", bytes_of(1.5F)}})));
  EXPECT_THAT(checkpoint.tensor("empty").shape(), ElementsAre(0, 3));
  const Tensor one = checkpoint.tensor("one");
  EXPECT_EQ(reinterpret_cast<uintptr_t>(one.bytes()) % 2, 1);
  EXPECT_TRUE(is_mapped(one));
  drop_pages(one);
  const Tensor copy = one.clone();
  drop_pages(copy);
  EXPECT_FALSE(is_mapped(copy));
  EXPECT_EQ(*copy.data<float>(), 1.5F);
}

TEST(Gguf, RefusesDamagedHeaders) {
  const auto refuses = [](const std::string& bytes, const std::string& words) {
    expect_refusal("x.gguf", bytes, words, Checkpoint::open);
  };
  const auto with_key = [](uint32_t type, const std::string& value) {
    return samples::gguf({samples::gguf_key("general.alignment", type, value)}, {});
  };
  const std::string good = samples::gguf({}, {{"a", {8}}, {"b", {8}}});
  const auto patched = [&](size_t at, auto value) {
    return std::string(good).replace(at, sizeof value, bytes_of(value));
  };
  refuses(patched(4, uint32_t{1}), "version 1");
  refuses(patched(4, uint32_t{3} << 24), "big-endian");
  refuses(patched(8, uint64_t{1} << 40), "tensors; the limit");
  refuses(patched(16, uint64_t{1} << 40), "keys; the limit");
  refuses(patched(24, ~uint64_t{0}), "limit");
  refuses(patched(32, 'b'), "'b' comes a second time");
  refuses(patched(33, uint32_t{9}), "9 dims");
  refuses(patched(37, int64_t{-1}), "negative");
  refuses(patched(45, uint32_t{12}), "blocks of 256");
  refuses(patched(49, int64_t{-32}), "overlaps");
  refuses(patched(82, int64_t{0}), "overlaps");
  refuses(patched(82, int64_t{33}), "not aligned");
  refuses(patched(82, int64_t{1} << 62), "truncated");
  refuses(with_key(4, bytes_of(0)), "power of two");
  refuses(with_key(13, ""), "unknown value type 13");
  refuses(with_key(9, bytes_of(0) + bytes_of(uint64_t{1} << 40)), "values in arrays");
  std::string nested;
  for (int depth = 0; depth < 100; ++depth) nested += bytes_of(9) + bytes_of(uint64_t{1});
  refuses(with_key(9, nested), "nesting");
}

TEST(Gguf, ListsAnUnsupportedTypeAndRefusesOnlyItsUse) {
  const samples::Folder folder;
  const Checkpoint checkpoint = Checkpoint::open(
      folder.write("x.gguf", samples::gguf({}, {{"low", {256}, "TQ2_0", std::string(66, '\0')}})));
  EXPECT_EQ(checkpoint.tensors().front().type, "tq2_0");
  EXPECT_THAT([&] { return checkpoint.tensor("low"); },
              ThrowsMessage<InvalidArgument>(
                  AllOf(HasSubstr("'low'"), HasSubstr("tq2_0"), HasSubstr("q4_k, q5_k"))));
}

TEST(Npy, ReadsBigEndianFortranOrderAndWritesItBack) {
  std::string data;
  for (const char value : {1, 4, 2, 5, 3, 6}) data += std::string(3, '\0') + value;
  const samples::Folder folder;
  const std::string path = folder.write(
      "x.npy", samples::npy("{'descr': '>i4', 'fortran_order': True, 'shape': (2, 3)}", data));
  save_npy(path, load_npy(path));
  const Tensor array = load_npy(path);
  EXPECT_THAT(array.shape(), ElementsAre(2, 3));
  EXPECT_THAT(std::vector(array.data<int32_t>(), array.data<int32_t>() + 6),
              ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_EQ(std::filesystem::file_size(path) % 64, data.size());
}

TEST(Npy, RefusesWhatItCannotRead) {
  const auto refuses = [](const std::string& descr, const std::string& shape, const char* words) {
    const std::string header =
        "{'descr': " + descr + ", 'fortran_order': False, 'shape': " + shape + "}";
    expect_refusal("x.npy", samples::npy(header, "1234"), words, load_npy);
  };
  refuses("'<f4'", "(2,)", "truncated");
  refuses("'<f4'", "(-1,)", "negative");
  refuses("'<f4'", "(99999999999999999999,)", "a size");
  refuses("'<f4'", "(1,1,1,1,1,1,1,1,1)", "limit of 8");
  refuses("'|O'", "(1,)", "'|O'; expected one of float16");
  refuses("[('a', '<f4')]", "(1,)", "records");
  expect_refusal("x.npy", "PK\3\4 and so on", "zip archive", load_npy);
}

TEST(Printable, EscapesControlCodesAndKeepsText) {
  EXPECT_EQ(printable("modèle 模型 😀"), "modèle 模型 😀");
  EXPECT_EQ(printable("\x1b[2J\n\x7f"), R"(\x1b[2J\x0a\x7f)");
  EXPECT_EQ(printable("\xc2\x9b \xff \xc0\x80 \xe6\xa8"), R"(\xc2\x9b \xff \xc0\x80 \xe6\xa8)");
}

TEST(WriteFile, KeepsTheOldFileWhenWritingFails) {
  const samples::Folder folder;
  const std::string path = folder.write("y", "old");
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tiny = {.rlim_cur = 4, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tiny);
  EXPECT_THROW(write_file(path, {"new", " and longer"}), FileError);
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_EQ(io::map_file(path).bytes, "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(WriteFile, PassesOverTheDraftsOfAKilledProcessWithTheSameId) {
  const samples::Folder folder;
  const std::string path = folder.write("y", "old");
  // The name of a draft counts this process's writes, so there is one for each that a test made.
  for (int count = 0; count < 1000; ++count) {
    std::ofstream(folder.path() + "/.moemesh-" + std::to_string(getpid()) + "-" +
                  std::to_string(count) + ".partial");
  }
  write_file(path, {"new"});
  EXPECT_EQ(io::map_file(path).bytes, "new");
}

TEST(WriteFile, WritesThroughALinkAndKeepsTheMode) {
  const samples::Folder folder;
  const std::string path = folder.write("y", "old");
  chmod(path.c_str(), 0600);
  std::filesystem::create_symlink(path, folder.path() + "/link");
  write_file(folder.path() + "/link", {"n", "ew"});
  EXPECT_EQ(io::map_file(path).bytes, "new");
  EXPECT_EQ(static_cast<int>(std::filesystem::status(path).permissions()), 0600);
}

}  // namespace
}  // namespace moemesh
