// A program on llama.cpp's public API, which knows nothing of moemesh. For each model it writes the
// logits of fixed tokens to MODEL.TAG, as float32 [context, 2, token, word]: first from one batch,
// then token by token.
//
//   driver [NAME=VALUE...] TAG MODEL...
#include <ggml-backend-impl.h>
#include <ggml-rpc.h>
#include <llama-cpp.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <future>
#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace {

constexpr int kLargeBatch = 32;

std::map<std::string, std::string> options = {
    {"tokens", "12"},
    {"threads", "1"},
    {"contexts", "1"},  // side by side, each on a
                        // thread of its own
    {"loads", "1"},
    {"second_context", ""},  // the logits are those of a later context with
                             // this many tokens
    {"save", ""},            // the model is written to this file after its work
    {"op_offload", "1"},
    {"mode", "mmap"},
    {"repack", "1"},
    {"lora", ""},
    {"watch", ""},  // a callback prints the norm of src[1] of the nodes whose names begin so
    {"block", ""},  // writes the input and the output of the first MoE block to MODEL.x and MODEL.y
    {"rpc", ""},    // all but the experts go to this server
    {"offload", ""},  // the server asks for large batches, by the rule of ggml's GPU back ends
    {"flash", "-1"},
    {"cache", "1"},  // ggml's number of its type
    {"unified", "0"},
    {"snapshots", "0"},  // of recurrent states
    {"slots", ""},       // the logits are those of serve_slots()
    {"advice", ""},      // prints each request to read ahead
};

int number(const char* name) { return std::stoi(options.at(name)); }
bool has(const char* name) { return !options.at(name).empty(); }

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

bool watch(ggml_tensor* node, bool is_asking, void*) {
  if (is_asking) return std::string(node->name).starts_with(options.at("watch"));
  std::vector<float> values(ggml_nelements(node->src[1]));
  ggml_backend_tensor_get(node->src[1], values.data(), 0, values.size() * sizeof(float));
  double squares = 0;
  for (const float value : values) squares += value * value;
  std::printf("watched %g\n", std::sqrt(squares));
  return true;
}

/// Follows the first MoE block of the first batch, by the weights that its nodes read.
struct BlockWatch {
  std::string path;
  std::set<const ggml_tensor*> from_routed, from_shared;
  int routers = 0;
  bool has_routed_sum = false, has_sum = false;

  void write(const ggml_tensor* node, const char* ending) const {
    std::vector<char> bytes(ggml_nbytes(node));
    ggml_backend_tensor_get(node, bytes.data(), 0, bytes.size());
    std::ofstream(path + ending, std::ios::binary).write(bytes.data(), bytes.size());
  }

  void see(const ggml_tensor* node) {
    const std::string weights = node->src[0] == nullptr ? "" : node->src[0]->name;
    if (weights.ends_with("ffn_gate_inp.weight") && routers++ == 0) write(node->src[1], ".x");
    if (routers > 1 || has_sum) return;
    if (weights.ends_with("down_exps.weight")) from_routed.insert(node);
    if (weights.ends_with("down_shexp.weight")) from_shared.insert(node);
    for (auto* nodes : {&from_routed, &from_shared}) {
      for (const ggml_tensor* source : node->src) {
        if (nodes->contains(source)) nodes->insert(node);
      }
    }
    has_sum = from_routed.contains(node) && from_shared.contains(node);
    const bool adds_a_slot =
        node->op == GGML_OP_ADD && node->src[1]->op == GGML_OP_VIEW && node->src[1]->view_offs > 0;
    const bool copies_the_only_slot =
        node->op == GGML_OP_CONT && node->src[0]->op == GGML_OP_VIEW && !has_routed_sum;
    const bool is_routed_sum = from_routed.contains(node) && (adds_a_slot || copies_the_only_slot);
    has_routed_sum |= is_routed_sum;
    if (has_sum || is_routed_sum || weights.ends_with("ffn_latent_up.weight")) write(node, ".y");
  }
} block_watch;

bool watch_block(ggml_tensor* node, bool is_asking, void*) {
  if (!is_asking) block_watch.see(node);
  return true;
}

void add_rpc_device() {
  ggml_backend_reg_t server = ggml_backend_rpc_add_server(options.at("rpc").c_str());
  require(server != nullptr, "cannot reach the server");
  if (has("offload")) {
    ggml_backend_reg_dev_get(server, 0)->iface.offload_op = [](ggml_backend_dev_t,
                                                               const ggml_tensor* node) {
      return node->op == GGML_OP_MUL_MAT_ID && node->ne[2] >= kLargeBatch;
    };
  }
  ggml_backend_register(server);
}

/// The positions from `begin` to `end` of each of those sequences.
void decode(llama_context* context, int begin, int end, std::vector<float>& logits,
            const std::vector<int>& sequences = {0}) {
  const int words = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (const int sequence : sequences) {
    for (int position = begin; position < end; ++position) {
      const int word = (37 * position + 11 + 5 * sequence) % words;
      const int index = llama_batch_ext_add_token(batch, sequence, word);
      llama_batch_ext_set_pos(batch, index, &position);
      llama_batch_ext_set_output_logits(batch, index, true);
    }
  }
  const int status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
  llama_batch_ext_free(batch);
  require(status == 0, "cannot decode");
  for (int index = 0; index < (end - begin) * std::ssize(sequences); ++index) {
    const float* row = llama_get_logits_ith(context, index);
    require(row != nullptr, "no logits");
    logits.insert(logits.end(), row, row + words);
  }
}

/// What a server does with its slots, in 2 * 37 tokens.
void serve_slots(llama_context* context, std::vector<float>& logits) {
  llama_memory_t memory = llama_get_memory(context);
  decode(context, 0, 16, logits, {1, 0, 3});
  decode(context, 16, 17, logits, {3, 1});

  llama_memory_seq_cp(memory, 1, 2, -1, -1);
  decode(context, 17, 18, logits, {1, 2, 3});

  std::vector<uint8_t> session(llama_state_seq_get_size(context, 0));
  llama_state_seq_get_data(context, session.data(), session.size(), 0);
  llama_memory_seq_rm(memory, 1, -1, -1);
  require(llama_state_seq_set_data(context, session.data(), session.size(), 1) > 0,
          "cannot restore");
  decode(context, 16, 18, logits, {0, 1});

  // A draft of which two tokens are refused. Without snapshots, a recurrent state cannot go back.
  decode(context, 18, 22, logits, {2});
  const int next = llama_memory_seq_rm(memory, 2, 20, -1) ? 20 : 22;
  decode(context, next, next + 1, logits, {2});

  const bool shifts = llama_memory_can_shift(memory) && llama_memory_seq_rm(memory, 3, 2, 8);
  if (shifts) llama_memory_seq_add(memory, 3, 8, -1, -6);
  decode(context, shifts ? 12 : 18, shifts ? 20 : 26, logits, {3});

  llama_memory_seq_rm(memory, 0, -1, -1);
  for (int token = 0; token < 4; ++token) decode(context, token, token + 1, logits);
  std::printf("went back %d, shifted %d\n", next == 20, shifts);
}

/// What malloc has handed out, and the bytes that are resident, locked and mapped.
void print_memory() {
  malloc_trim(0);
  std::map<std::string, size_t> bytes;
  std::ifstream status("/proc/self/status");
  for (std::string name, rest; status >> name && std::getline(status, rest);) {
    bytes[name] = 1024 * std::strtoul(rest.c_str(), nullptr, 10);
  }
  const struct mallinfo2 heap = mallinfo2();
  std::printf("memory %zu %zu %zu %zu\n", heap.uordblks + heap.hblkhd, bytes["VmRSS:"],
              bytes["VmLck:"], bytes["VmSize:"]);
}

std::vector<float> run_context(llama_model* model, llama_adapter_lora* lora, int length) {
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = length;
  settings.op_offload = number("op_offload") != 0;
  settings.n_batch = settings.n_ubatch = 64;
  settings.n_threads = settings.n_threads_batch = number("threads");
  settings.flash_attn_type = static_cast<llama_flash_attn_type>(number("flash"));
  settings.type_k = settings.type_v = static_cast<ggml_type>(number("cache"));
  settings.kv_unified = number("unified") != 0;
  settings.n_seq_max = has("slots") ? 4 : 1;
  settings.n_rs_seq = number("snapshots");
  if (has("watch")) settings.cb_eval = watch;
  if (has("block")) settings.cb_eval = watch_block;
  const llama_context_ptr context(llama_init_from_model(model, settings));
  require(context != nullptr, "cannot make a context");
  float strength = 1;
  if (lora != nullptr) llama_set_adapters_lora(context.get(), &lora, 1, &strength);

  std::vector<float> logits;
  if (has("slots")) return serve_slots(context.get(), logits), logits;
  decode(context.get(), 0, number("tokens"), logits);
  llama_memory_clear(llama_get_memory(context.get()), true);
  for (int token = 0; token < number("tokens"); ++token) {
    decode(context.get(), token, token + 1, logits);
  }
  print_memory();
  return logits;
}

void run_model(const std::string& path, const std::string& output) {
  block_watch = {};
  block_watch.path = path;
  const llama_model_tensor_buft_override experts_on_cpu[] = {
      {"_exps", ggml_backend_cpu_buffer_type()}, {nullptr, nullptr}};
  llama_model_params settings = llama_model_default_params();
  settings.load_mode = llama_load_mode_from_str(options.at("mode").c_str());
  settings.use_extra_bufts = number("repack") != 0;
  if (has("rpc")) settings.tensor_buft_overrides = experts_on_cpu;
  const llama_model_ptr model(llama_model_load_from_file(path.c_str(), settings));
  require(model != nullptr, "cannot load the model");
  llama_adapter_lora* lora =
      has("lora") ? llama_adapter_lora_init(model.get(), options.at("lora").c_str()) : nullptr;
  require(lora != nullptr || !has("lora"), "cannot load the adapter");

  int length = 256;
  if (has("second_context")) {
    run_context(model.get(), lora, std::exchange(length, number("second_context")));
  }
  std::vector<std::future<std::vector<float>>> runs(number("contexts"));
  for (auto& run : runs) {
    run = std::async(std::launch::async, run_context, model.get(), lora, length);
  }
  std::ofstream file(output, std::ios::binary);
  for (auto& run : runs) {
    const std::vector<float> logits = run.get();
    file.write(reinterpret_cast<const char*>(logits.data()), logits.size() * sizeof(float));
  }
  if (has("save")) llama_model_save_to_file(model.get(), options.at("save").c_str());
}

void log_message(ggml_log_level, const char* text, void*) { std::fputs(text, stderr); }

}  // namespace

extern "C" int madvise(void* address, size_t bytes, int advice) noexcept {
  if (advice == MADV_WILLNEED && has("advice")) std::printf("advice %p %zu\n", address, bytes);
  return static_cast<int>(syscall(SYS_madvise, address, bytes, advice));
}

int main(int argc, char** argv) try {
  int word = 1;
  for (; word < argc && std::strchr(argv[word], '=') != nullptr; ++word) {
    const char* equals = std::strchr(argv[word], '=');
    options.at(std::string(argv[word], equals - argv[word])) = equals + 1;
  }
  llama_log_set(log_message, nullptr);
  ggml_backend_load_all_from_path(BACKENDS);
  llama_backend_init();
  if (has("rpc")) add_rpc_device();
  for (int model = word + 1; model < argc; ++model) {
    for (int load = 0; load < number("loads"); ++load) {
      run_model(argv[model], std::string(argv[model]) + "." + argv[word]);
    }
    std::fputs("driver: a model is done\n", stderr);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "driver: %s\n", error.what());
  return 1;
}
