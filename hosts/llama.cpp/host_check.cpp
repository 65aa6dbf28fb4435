#include "host_check.h"

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace moemesh::llama {
namespace {

/// Whether the host gives `name` the same number. Its table may be shorter than ours, so this
/// reads no further than the name.
template <class Op>
bool has_number(const char* (*name_of)(Op), Op op, std::string_view name) {
  int number = 0;
  while (number < op && name_of(static_cast<Op>(number)) != name) ++number;
  return number == op && name_of(op) == name;
}

#define MOEMESH_SAME(name_of, prefix, name) has_number(name_of, prefix##name, #name)

bool has_same_ops() {
#define MOEMESH_SAME_OP(name) MOEMESH_SAME(ggml_op_name, GGML_OP_, name)
  return MOEMESH_SAME_OP(ADD) && MOEMESH_SAME_OP(ADD_ID) && MOEMESH_SAME_OP(MUL) &&
         MOEMESH_SAME_OP(DIV) && MOEMESH_SAME_OP(SQR) && MOEMESH_SAME_OP(REPEAT) &&
         MOEMESH_SAME_OP(MUL_MAT) && MOEMESH_SAME_OP(MUL_MAT_ID) && MOEMESH_SAME_OP(CONT) &&
         MOEMESH_SAME_OP(VIEW) && MOEMESH_SAME_OP(TRANSPOSE) && MOEMESH_SAME_OP(GET_ROWS) &&
         MOEMESH_SAME_OP(UNARY) && MOEMESH_SAME_OP(GLU) &&
         MOEMESH_SAME(ggml_unary_op_name, GGML_UNARY_OP_, RELU) &&
         MOEMESH_SAME(ggml_unary_op_name, GGML_UNARY_OP_, GELU) &&
         MOEMESH_SAME(ggml_unary_op_name, GGML_UNARY_OP_, SILU) &&
         MOEMESH_SAME(ggml_unary_op_name, GGML_UNARY_OP_, EXP) &&
         MOEMESH_SAME(ggml_glu_op_name, GGML_GLU_OP_, GEGLU) &&
         MOEMESH_SAME(ggml_glu_op_name, GGML_GLU_OP_, SWIGLU) &&
         MOEMESH_SAME(ggml_glu_op_name, GGML_GLU_OP_, SWIGLU_OAI) &&
         MOEMESH_SAME(ggml_glu_op_name, GGML_GLU_OP_, SWIGLU_CLAMP);
}

/// ggml records a short hash, "-dirty" or not, or "unknown". An unknown one proves nothing.
bool may_be_same_commit(std::string_view host, std::string_view source) {
  host = host.substr(0, host.find('-'));
  source = source.substr(0, source.find('-'));
  return host == "unknown" || source == "unknown" || host.starts_with(source) ||
         source.starts_with(host);
}

std::string difference() {
  const std::string version = ggml_version();
  const std::string commit = ggml_commit();
  if (version != MOEMESH_GGML_VERSION || !may_be_same_commit(commit, MOEMESH_GGML_COMMIT)) {
    return "it is " + version + " (" + commit +
           "), and the source is " MOEMESH_GGML_VERSION " (" MOEMESH_GGML_COMMIT ")";
  }
  if (!has_same_ops()) return "they number their ops differently";
  if (ggml_tensor_overhead() - sizeof(ggml_tensor) != 4 * sizeof(void*)) {
    return "their tensors differ in size";
  }
  return {};
}

}  // namespace

void check_host() {
  const std::string problem = difference();
  if (problem.empty()) return;
  throw std::runtime_error(
      "this ggml was not built from the source that the back end was "
      "compiled against: " +
      problem +
      ". Rebuild llama.cpp, or compile against its own source with "
      "`moemesh llama --source DIR`");
}

}  // namespace moemesh::llama

const char* moemesh_llama_mismatch() {
  static std::string message;
  try {
    moemesh::llama::check_host();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}
