#include "calls.h"

#include "weight_store.h"

namespace moemesh::llama {

Calls::Calls(Mode mode, moemesh_context* context) : mode_(mode), context_(context) {
  if (mode != Mode::Recorded) return;
  moemesh_recorder* recorder = nullptr;
  check(moemesh_recorder_create(context, &recorder));
  recorder_.reset(recorder);
}

const moemesh_array* Calls::array(const moemesh_array& array) {
  for (const auto& [known, operand] : arrays_) {
    if (known.data == array.data && std::memcmp(&known, &array, sizeof array) == 0) return operand;
  }
  auto& [kept, operand] = arrays_.emplace_back(array, nullptr);
  arguments_.push_back({&kept, nullptr});
  if (mode_ == Mode::AtOnce) return operand = &kept;
  if (mode_ == Mode::Recorded) {
    check(moemesh_recorder_argument(recorder_.get(), &kept, &operand));
    return operand;
  }
  moemesh_array outline = array;
  outline.data = nullptr;
  describe(outline);
  return operand = number_of_latest<moemesh_array>();
}

const moemesh_weights* Calls::weights(const Tensor& tensor, int64_t first_row, int64_t rows) {
  const Packed* packed = weight_store().state_of(tensor).packed;
  const moemesh_weights* handle = weights_.emplace_back(tensor, packed, first_row, rows).get();
  arguments_.push_back({nullptr, handle});
  has_spread_weights_ |= packed != nullptr && packed->is_spread();
  if (mode_ == Mode::AtOnce) return handle;
  if (mode_ == Mode::Recorded) {
    moemesh_weights* placeholder = nullptr;
    check(moemesh_recorder_weights_argument(recorder_.get(), handle, &placeholder));
    return placeholders_.emplace_back(placeholder).get();
  }
  describe(tensor.ne);
  key_.insert(key_.end(), {tensor.type, rows, packed == nullptr ? -1 : packed->extra_bytes()});
  return number_of_latest<moemesh_weights>();
}

OwnedProgram Calls::finish() {
  moemesh_program* program = nullptr;
  check(moemesh_recorder_finish(recorder_.get(), &program));
  return OwnedProgram(program);
}

}  // namespace moemesh::llama
