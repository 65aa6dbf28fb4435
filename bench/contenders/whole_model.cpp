// A whole model behind llama.h, for llama_speed.py. With -DIK it is ik_llama.cpp's llama.h.
//
//   whole_model MODEL.gguf THREADS TOKENS_OF_CONTEXT [SETTING...]
//
// It answers each line of its input with a line that begins with "=":
//   facts             its instruction sets, and its peak memory in MiB
//   time DEPTH FILE   the ms of a batch of 512 tokens, of one and of four, after DEPTH tokens. FILE
//                     keeps the context at that depth, so that it is computed only once.
#include <llama.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <random>
#include <regex>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int kPrompt = 512;
using Settings = std::set<std::string>;

void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

llama_context* load(const char* path, int threads, int tokens, const Settings& settings) {
  llama_model_params loading = llama_model_default_params();
  llama_context_params options = llama_context_default_params();
  options.n_ctx = tokens;
  options.n_threads = options.n_threads_batch = threads;
  options.type_k = options.type_v = settings.contains("q8_0") ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
  // What is not a setting has the default of the host's own programs.
#ifdef IK
  loading.repack_tensors = settings.contains("repack");
  loading.merge_qkv = loading.merge_up_gate_exps = settings.contains("merge");
  loading.use_mmap = !loading.repack_tensors && !loading.merge_qkv;
  loading.mla = options.mla_attn;
  loading.flash_attn = options.flash_attn = settings.contains("flash");
  options.only_active_experts = true;
  options.attn_max_batch = 0;
#else
  ggml_backend_load_all();
  loading.use_extra_bufts = settings.contains("repack");
  options.flash_attn_type =
      settings.contains("flash") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  options.swa_full = false;
  options.kv_unified = settings.contains("unified");
  options.n_seq_max = options.kv_unified ? 4 : 1;
#endif
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(path, loading);
  require(model != nullptr, "cannot load the model");
  llama_context* context = llama_init_from_model(model, options);
  require(context != nullptr, "cannot make a context");
  return context;
}

class Conversation {
 public:
  explicit Conversation(llama_context* context) : context_(context) {}

  void start_at(int depth, const std::string& file) {
#ifdef IK
    llama_kv_cache_clear(context_);
#else
    llama_memory_clear(llama_get_memory(context_), false);
#endif
    position_ = 0;
    size_t tokens = 0;
    if (depth > 0 && !std::filesystem::exists(file)) {
      while (position_ < depth) decode(std::min(kPrompt, depth - position_));
      require(llama_state_seq_save_file(context_, (file + ".part").c_str(), 0, batch_.token, 0) > 0,
              "cannot write " + file);
      std::filesystem::rename(file + ".part", file);
    } else if (depth > 0) {
      require(llama_state_seq_load_file(context_, file.c_str(), 0, batch_.token, 0, &tokens) > 0,
              "cannot read " + file);
    }
    position_ = depth;
  }

  /// The mean of `count` batches, in ms.
  double time(int tokens, int count) {
    const auto start = std::chrono::steady_clock::now();
    for (int done = 0; done < count; ++done) decode(tokens);
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
               .count() /
           count;
  }

 private:
  /// Equal tokens would all go to the same experts. A small batch wants all logits, as a draft
  /// does.
  void decode(int tokens) {
    const int words = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context_)));
    batch_.n_tokens = tokens;
    for (int index = 0; index < tokens; ++index) {
      batch_.token[index] = static_cast<llama_token>(random_() % words);
      batch_.pos[index] = position_++;
      batch_.n_seq_id[index] = 1;
      batch_.seq_id[index][0] = 0;
      batch_.logits[index] = tokens < 8 || index == tokens - 1 ? 1 : 0;
    }
    require(llama_decode(context_, batch_) == 0, "cannot decode");
    llama_synchronize(context_);
  }

  llama_context* context_;
  llama_batch batch_ = llama_batch_init(kPrompt, 0, 1);
  std::mt19937 random_{1};
  int position_ = 0;
};

void print_facts() {
  const std::string said = llama_print_system_info();
  const std::regex feature(R"((\w+) = 1)");
  std::cout << "= features=";
  for (std::sregex_iterator found(said.begin(), said.end(), feature), end; found != end; ++found) {
    std::cout << (*found)[1] << ',';
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::cout << " peak_mib=" << usage.ru_maxrss / 1024 << std::endl;
}

}  // namespace

int main(int argc, char** argv) try {
  require(argc >= 4, "expected a model, the threads and the context's size");
  Conversation conversation(
      load(argv[1], std::stoi(argv[2]), std::stoi(argv[3]), {argv + 4, argv + argc}));
  // The first batch reads and repacks the weights.
  conversation.time(kPrompt, 1);
  for (std::string command, file; std::cin >> command;) {
    if (command == "facts") {
      print_facts();
      continue;
    }
    int depth = 0;
    std::getline(std::cin >> depth >> std::ws, file);
    conversation.start_at(depth, file);
    const double prompt = conversation.time(kPrompt, 1);
    conversation.time(1, 2);
    const double one = conversation.time(1, 24);
    conversation.time(4, 1);
    const double four = conversation.time(4, 8);
    std::cout << "\n= " << prompt << ' ' << one << ' ' << four << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << "whole_model: " << error.what() << '\n';
  return 1;
}
