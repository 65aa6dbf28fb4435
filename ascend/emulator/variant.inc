// Compiles the entries that have 16-bit operands once more, for DTYPE_X.
#define moe_routing_top_k ENTRY(moe_routing_top_k_, DTYPE_X)
#define moe_expert_ffn ENTRY(moe_expert_ffn_, DTYPE_X)
#define moemesh_route ENTRY(moemesh_route_, DTYPE_X)
#define moemesh_matmul ENTRY(moemesh_matmul_, DTYPE_X)

#include "op_kernel/moe_expert_ffn.cpp"
#include "op_kernel/moe_routing_top_k.cpp"
#include "op_kernel/moemesh_ffn.cpp"
#include "op_kernel/moemesh_matmul.cpp"
#include "op_kernel/moemesh_route.cpp"

static void add_kernels(std::vector<ascend_sim::CompiledKernel>& all, DTYPE_X /*tag*/) {
  constexpr auto kType = ascend_sim::kTypeOf<DTYPE_X>;
  all.push_back({"MoeRoutingTopK", 0, kType, call_entry<moe_routing_top_k>});
  all.push_back({"MoeExpertFfn", 0, kType, call_entry<moe_expert_ffn>});
  all.push_back({"MoemeshRoute", 0, kType, call_entry<moemesh_route>});
  all.push_back({"MoemeshMatmul", 0, kType, call_entry<moemesh_matmul>});
  all.push_back({"MoemeshFfn", 2, kType, call_entry<moemesh_ffn>});
}

#undef DTYPE_X
