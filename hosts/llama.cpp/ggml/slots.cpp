#include "slots.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "functions.h"

namespace moemesh::llama::ggml {
namespace {

using Word = uintptr_t;
using Words = std::array<Word, kMostWords>;

struct {
  int calls;
  int word;
  std::array<Word, 5> arguments;
  Word answer;
} probed;

// Arguments beyond a function's own are whatever the registers held.
template <int Number>
Word stub(Word first, Word second, Word third, Word fourth, Word fifth) {
  ++probed.calls;
  probed.word = Number;
  probed.arguments = {first, second, third, fourth, fifth};
  return probed.answer;
}

Words stubs() {
  return []<int... Numbers>(std::integer_sequence<int, Numbers...>) {
    return Words{reinterpret_cast<Word>(&stub<Numbers>)...};
  }
  (std::make_integer_sequence<int, kMostWords>());
}

[[noreturn]] void fail_probe(const char* name) {
  throw std::runtime_error(std::string("its ggml has changed how it calls ") + name);
}

template <class Argument>
bool was_passed(Word word, Argument argument) {
  if constexpr (std::is_pointer_v<Argument>) {
    return word == reinterpret_cast<Word>(argument);
  } else {
    return static_cast<Argument>(word) == argument;
  }
}

/// The word of the one stub that call() reaches, which must get these arguments.
template <class Call, class... Arguments>
int word_reached(const char* name, const Call& call, Arguments... arguments) {
  probed.calls = 0;
  call();
  size_t place = 0;
  if (probed.calls != 1 || !(was_passed(probed.arguments.at(place++), arguments) && ...))
    fail_probe(name);
  return probed.word;
}

/// For a public function that hands its arguments on as they are.
template <class Function, class... Arguments>
int word_of(const char* name, Function function, Arguments... arguments) {
  return word_reached(
      name, [&] { function(arguments...); }, arguments...);
}

/// A buffer of ggml's own making, with stubs for its functions. Its other fields stay real.
class StubBuffer {
 public:
  StubBuffer() : buffer_(backend_cpu_buffer_from_ptr(memory_.data(), sizeof memory_)) {
    auto* words = reinterpret_cast<Word*>(buffer_);
    const auto type = reinterpret_cast<Word>(backend_buffer_get_type(buffer_));
    while (type_word_ < kMostWords && words[type_word_] != type) ++type_word_;
    if (type_word_ == kMostWords) fail_probe("a buffer's type");
    std::copy_n(stubs().begin(), type_word_, words);
  }
  StubBuffer(const StubBuffer&) = delete;
  StubBuffer& operator=(const StubBuffer&) = delete;
  ~StubBuffer() { backend_buffer_free(buffer_); }

  [[nodiscard]] Buffer* get() const { return buffer_; }
  Buffer* release() { return std::exchange(buffer_, nullptr); }
  [[nodiscard]] void* memory() { return memory_.data(); }
  [[nodiscard]] int type_word() const { return type_word_; }

 private:
  alignas(64) std::array<float, 16> memory_{};
  Buffer* buffer_;
  int type_word_ = 0;
};

}  // namespace

DeviceSlots probe_device_slots() {
  Words fake = stubs();
  auto* backend = reinterpret_cast<Backend*>(fake.data());
  auto* device = reinterpret_cast<Device*>(fake.data());
  const OwnedContext context = make_context(1, 1);
  const Tensor* tensor = new_tensor_2d(context.get(), kFloat32, 1, 1);
  Graph* graph = new_graph_custom(context.get(), 1, false);
  const char* text = "";
  std::array<size_t, 2> memory{};
  probed.answer = 0;
  return {
      {word_of("graph_compute", backend_graph_compute_async, backend, graph)},
      {word_of("free", backend_free, backend)},
      {word_of("init_backend", backend_dev_init, device, text)},
      {word_of("supports_op", backend_dev_supports_op, device, tensor)},
      {word_of("supports_buft", backend_dev_supports_buft, device, backend_cpu_buffer_type())},
      {word_of("offload_op", backend_dev_offload_op, device, tensor)},
      {word_of("get_memory", backend_dev_memory, device, memory.data(), &memory[1])},
      {word_of("get_proc_address", backend_reg_get_proc_address,
               reinterpret_cast<Registry*>(fake.data()), text)},
      {word_of("alloc_buffer", backend_buft_alloc_buffer,
               reinterpret_cast<BufferType*>(fake.data()), size_t{64})},
      {word_of("free_buffer", backend_buffer_free, StubBuffer().release())},
  };
}

BufferSlots probe_buffer_slots() {
  BufferSlots found;
  Words fake = stubs();
  auto* type = reinterpret_cast<BufferType*>(fake.data());
  probed.answer = 0;
  found.get_name = {word_of("get_name", backend_buft_name, type)};
  found.get_alignment = {word_of("get_alignment", backend_buft_get_alignment, type)};
  const auto* device =
      std::ranges::find(fake, reinterpret_cast<Word>(backend_buft_get_device(type)));
  if (device == fake.end()) fail_probe("get_device");
  found.device = {static_cast<int>(device - fake.begin())};

  StubBuffer stubbed;
  Buffer* buffer = stubbed.get();
  const OwnedContext context = make_context(1, 1);
  Tensor* tensor = new_tensor_2d(context.get(), kFloat32, 4, 4);
  tensor->buffer = buffer;
  tensor->data = stubbed.memory();
  constexpr size_t kOffset = 4;
  constexpr size_t kBytes = 8;
  constexpr uint8_t kByte = 3;
  const auto access = [&](const char* name, auto function, auto data) {
    return word_reached(
        name, [&] { function(tensor, data, kOffset, kBytes); }, buffer, tensor, data, kOffset,
        kBytes);
  };
  found.type = {stubbed.type_word()};
  found.init_tensor = {word_of("init_tensor", backend_buffer_init_tensor, buffer, tensor)};
  found.clear = {word_of("clear", backend_buffer_clear, buffer, kByte)};
  found.set_tensor = {access("set_tensor", backend_tensor_set, stubbed.memory())};
  found.get_tensor = {access("get_tensor", backend_tensor_get, stubbed.memory())};
  found.memset_tensor = {access("memset_tensor", backend_tensor_memset, kByte)};
  probed.answer = reinterpret_cast<Word>(stubbed.memory());
  found.get_base = {word_of("get_base", backend_buffer_get_base, buffer)};
  return found;
}

}  // namespace moemesh::llama::ggml
