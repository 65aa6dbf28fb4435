#include "emulator/kernels.h"

#include <stdexcept>

#include "kernel_operator.h"

template <typename... Addresses, size_t... index>
static void call_with(void (*entry)(Addresses...), const std::vector<uint8_t*>& addresses,
                      std::index_sequence<index...> /*indices*/) {
  entry(addresses[index]...);
}

template <typename... Addresses>
static void call_with(void (*entry)(Addresses...), const std::vector<uint8_t*>& addresses) {
  if (addresses.size() != sizeof...(Addresses)) {
    throw std::logic_error("a kernel's entry and its definition count their tensors differently");
  }
  call_with(entry, addresses, std::index_sequence_for<Addresses...>());
}

template <auto entry>
static void call_entry(const std::vector<uint8_t*>& addresses) {
  call_with(entry, addresses);
}

#define JOIN_NAME(name, type) name##type
#define ENTRY(name, type) JOIN_NAME(name, type)
#define moemesh_ffn ENTRY(moemesh_ffn_, DTYPE_UP)

// The toolkit defines one such macro for each tensor.
#define DTYPE_UP DTYPE_X
#define DTYPE_X half
#include "emulator/variant.inc"

#define DTYPE_X bfloat16_t
#include "emulator/variant.inc"

#define DTYPE_X int8_t
#include "op_kernel/moe_combine.cpp"
#include "op_kernel/moemesh_combine.cpp"
#include "op_kernel/moemesh_ffn.cpp"
#include "op_kernel/moemesh_quant_ffn.cpp"

std::vector<ascend_sim::CompiledKernel> ascend_sim::compiled_kernels() {
  std::vector<CompiledKernel> all = {{"MoeCombine", -1, {}, call_entry<moe_combine>},
                                     {"MoemeshCombine", -1, {}, call_entry<moemesh_combine>},
                                     {"MoemeshFfn", 2, Type::kInt8, call_entry<moemesh_ffn>},
                                     {"MoemeshQuantFfn", -1, {}, call_entry<moemesh_quant_ffn>}};
  add_kernels(all, half());
  add_kernels(all, bfloat16_t{});
  return all;
}
