// The main of every contender: reads a problem from the folder that harness/problem.py wrote, then
// answers each line of standard input with one line that starts with "=":
//
//   describe             key=value...
//   roofline             key=value...
//   run TOKENS FIRST...  the seconds of one call for each FIRST, an index into the inputs
//   save                 nothing; the last call's result is written to the file "output"
#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>

#include "contender.h"

namespace bench {
namespace {

template <class T>
std::vector<T> read_array(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::vector<T> values(static_cast<size_t>(file.tellg()) / sizeof(T));
  file.seekg(0).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

PooledWeight read_weight(const std::string& stem, int64_t rows, int64_t cols, size_t pool_rows) {
  auto pool = read_array<std::byte>(stem + ".pool");
  return {rows, cols, pool.size() / pool_rows, std::move(pool),
          read_array<int32_t>(stem + ".picks")};
}

Problem read_problem(const std::string& folder) {
  Problem problem;
  size_t pool_rows = 0;
  if (!(std::ifstream(folder + "/problem") >> problem.format >> problem.hidden >> problem.width >>
        problem.experts >> problem.top_k >> pool_rows)) {
    throw std::runtime_error("no problem in " + folder);
  }
  problem.router = read_array<float>(folder + "/router");
  problem.gate = read_weight(folder + "/gate", problem.width, problem.hidden, pool_rows);
  problem.up = read_weight(folder + "/up", problem.width, problem.hidden, pool_rows);
  problem.down = read_weight(folder + "/down", problem.hidden, problem.width, pool_rows);
  return problem;
}

void serve(const std::string& folder, const Problem& problem) {
  const auto contender = make_contender(problem);
  const auto inputs = read_array<float>(folder + "/inputs");
  int64_t tokens = 0;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    std::ostringstream reply;
    if (command == "run") {
      words >> tokens;
      for (int64_t first = 0; words >> first;) {
        contender->set_input(&inputs.at(first * problem.hidden), tokens);
        const auto start = std::chrono::steady_clock::now();
        contender->run();
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        reply << ' ' << elapsed.count();
      }
    } else if (command == "save") {
      std::vector<float> y(tokens * problem.hidden);
      contender->get_output(y.data());
      std::ofstream(folder + "/output", std::ios::binary)
          .write(reinterpret_cast<const char*>(y.data()), y.size() * sizeof(float));
    } else {
      const Facts facts = command == "roofline" ? contender->roofline() : contender->describe();
      for (const auto& [key, value] : facts) reply << ' ' << key << '=' << value;
    }
    std::cout << "\n=" << reply.str() << std::endl;
  }
}

}  // namespace

void PooledWeight::write_to(void* destination) const {
  auto* row = static_cast<std::byte*>(destination);
  for (const int32_t pick : picks) {
    std::memcpy(row, &pool[pick * row_bytes], row_bytes);
    row += row_bytes;
  }
}

std::shared_ptr<void> PooledWeight::expand() const {
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t length = (bytes() / kHugePage + 1) * kHugePage;
  std::shared_ptr<void> memory(std::aligned_alloc(kHugePage, length), std::free);
  if (!memory) throw std::bad_alloc();
  madvise(memory.get(), length, MADV_HUGEPAGE);
  write_to(memory.get());
  return memory;
}

}  // namespace bench

int main(int argc, char** argv) {
  try {
    if (argc < 3) throw std::runtime_error("expected FOLDER THREADS [OPTION...]");
    bench::Problem problem = bench::read_problem(argv[1]);
    problem.threads = std::stoi(argv[2]);
    problem.options = {argv + 3, argv + argc};
    problem.repack = !problem.options.contains("in-place");
    bench::serve(argv[1], problem);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << argv[0] << ": " << error.what() << '\n';
    return 1;
  }
}
