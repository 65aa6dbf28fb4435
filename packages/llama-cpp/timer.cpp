// A whole model behind llama.h, for `moemesh compare` and bench/llama_speed.py. With -DIK it is
// ik_llama.cpp's llama.h.
//
//   moemesh-timer MODEL.gguf THREADS TOKENS_OF_CONTEXT [SETTING...]
//
// It answers each line of its input with a line that begins with "=":
//   facts             its instruction sets, and its peak memory in MiB
//   time DEPTH FILE   the ms of a batch of 512 tokens, of one and of four, after DEPTH tokens. FILE
//                     keeps the context at that depth, so that it is computed only once.
//   score TEXT        writes logits for the end of the file TEXT to the file on the next line, and
//                     answers with the size of the vocabulary
#include <llama.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <regex>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int kPrompt = 512;
using Settings = std::set<std::string>;

void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

#ifndef IK
/// As llama-server does. Without OpenMP, ggml would start threads for every graph.
void keep_threads(llama_context* context, int threads) {
  auto* cpu = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
  auto* make = reinterpret_cast<decltype(&ggml_threadpool_new)>(
      ggml_backend_reg_get_proc_address(cpu, "ggml_threadpool_new"));
  ggml_threadpool_params options = ggml_threadpool_params_default(threads);
  llama_attach_threadpool(context, make(&options), nullptr);
}

/// Those of the settings such as rpc=127.0.0.1:50052. Returns whether there are any.
bool add_rpc_servers(const Settings& settings) {
  bool has_any = false;
  for (const std::string& setting : settings) {
    if (!setting.starts_with("rpc=")) continue;
    ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
    require(rpc != nullptr, "this llama.cpp has no RPC back end");
    auto* add = reinterpret_cast<ggml_backend_reg_t (*)(const char*)>(
        ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
    ggml_backend_reg_t server = add(setting.substr(4).c_str());
    require(server != nullptr, "cannot reach " + setting);
    ggml_backend_register(server);
    has_any = true;
  }
  return has_any;
}
#endif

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
  if (add_rpc_servers(settings)) loading.split_mode = LLAMA_SPLIT_MODE_TENSOR;
  options.flash_attn_type =
      settings.contains("flash") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  options.swa_full = false;
  options.kv_unified = settings.contains("unified");
  options.n_seq_max = options.kv_unified ? 4 : 1;
#endif
  llama_backend_init();
  if (settings.contains("distribute")) llama_numa_init(GGML_NUMA_STRATEGY_DISTRIBUTE);
  llama_model* model = llama_model_load_from_file(path, loading);
  require(model != nullptr, "cannot load the model");
  llama_context* context = llama_init_from_model(model, options);
  require(context != nullptr, "cannot make a context");
#ifndef IK
  keep_threads(context, threads);
#endif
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
      while (position_ < depth) decode_random(std::min(kPrompt, depth - position_));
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
    for (int done = 0; done < count; ++done) decode_random(tokens);
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
               .count() /
           count;
  }

  /// A prompt and single tokens take different kernels, so both are scored.
  void score(const std::string& text_file, const std::string& logits_file) {
    constexpr int kInPrompt = 192;
    constexpr int kSingle = 64;
    const std::vector<llama_token> text = tokens_of(text_file);
    require(text.size() > kInPrompt + kSingle, "the text is too short");
    const std::span tokens(text.data(), std::min<size_t>(text.size(), kPrompt));
    std::ofstream logits(logits_file, std::ios::binary);
    const auto add = [&](std::span<const llama_token> batch, int scored) {
      decode(batch, scored);
      logits.write(reinterpret_cast<const char*>(llama_get_logits(context_)),
                   static_cast<std::streamsize>(sizeof(float)) * words() * scored);
    };
    start_at(0, "");
    add(tokens.first(tokens.size() - kSingle), kInPrompt);
    for (const llama_token& token : tokens.last(kSingle)) add({&token, 1}, 1);
    require(logits.flush().good(), "cannot write " + logits_file);
  }

  [[nodiscard]] int words() const { return llama_vocab_n_tokens(vocabulary()); }

 private:
  [[nodiscard]] const llama_vocab* vocabulary() const {
    return llama_model_get_vocab(llama_get_model(context_));
  }

  [[nodiscard]] std::vector<llama_token> tokens_of(const std::string& file) const {
    std::string text;
    std::getline(std::ifstream(file), text, '\0');
    std::vector<llama_token> tokens;
    for (const unsigned char byte : text) tokens.push_back(byte % words());
#ifndef IK
    if (llama_vocab_type(vocabulary()) == LLAMA_VOCAB_TYPE_NONE) return tokens;
    const int length = static_cast<int>(text.size());
    tokens.resize(4 * text.size());
    tokens.resize(std::max(llama_tokenize(vocabulary(), text.data(), length, tokens.data(),
                                          4 * length, /*add_special=*/true, false),
                           0));
#endif
    return tokens;
  }

  /// Equal tokens would all go to the same experts. A small batch wants all logits, as a draft
  /// does.
  void decode_random(int count) {
    std::vector<llama_token> tokens(count);
    for (llama_token& token : tokens) token = static_cast<llama_token>(random_() % words());
    decode(tokens, count < 8 ? count : 1);
  }

  /// The last `scored` tokens get logits.
  void decode(std::span<const llama_token> tokens, int scored) {
    batch_.n_tokens = static_cast<int>(tokens.size());
    for (int index = 0; index < batch_.n_tokens; ++index) {
      batch_.token[index] = tokens[index];
      batch_.pos[index] = position_++;
      batch_.n_seq_id[index] = 1;
      batch_.seq_id[index][0] = 0;
      batch_.logits[index] = index >= batch_.n_tokens - scored ? 1 : 0;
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
    if (command == "score") {
      std::string text;
      std::getline(std::getline(std::cin >> std::ws, text), file);
      conversation.score(text, file);
      std::cout << "\n= " << conversation.words() << std::endl;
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
  std::cerr << "moemesh-timer: " << error.what() << '\n';
  return 1;
}
