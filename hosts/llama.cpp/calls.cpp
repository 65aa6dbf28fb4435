#include "calls.h"

#include <algorithm>
#include <cstring>

#include "weight_store.h"

namespace moemesh::llama {

Calls::Calls(Mode mode, moemesh_context* context, Temporaries temporaries)
    : mode_(mode), context_(context), temporaries_(temporaries) {
  if (mode != Mode::Recorded) return;
  moemesh_recorder* recorder = nullptr;
  check(moemesh_recorder_create(context, &recorder));
  recorder_.reset(recorder);
  for (const Tensor* node : temporaries) {
    const moemesh_array whole = array_of(*node, {3, 2, 1, 0});
    check(moemesh_recorder_temporary(recorder, &whole, &made_.emplace_back()));
  }
}

Calls::Array Calls::array(const Tensor& tensor, const moemesh_array& part) {
  const auto found = std::ranges::find(temporaries_, &tensor.root());
  return found == temporaries_.end() ? argument(part)
                                     : part_of_temporary(found - temporaries_.begin(), part);
}

Calls::Array Calls::argument(const moemesh_array& array) {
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
  describe(int64_t{-1}, outline);
  return operand = place_in_key<moemesh_array>();
}

void Calls::append_to_key(std::span<const std::byte> bytes) {
  const size_t next = key_.size();
  key_.resize(next + (bytes.size() + sizeof(int64_t) - 1) / sizeof(int64_t));
  std::memcpy(&key_[next], bytes.data(), bytes.size());
}

Calls::Array Calls::part_of_temporary(size_t number, moemesh_array part) {
  const Tensor& node = *temporaries_[number];
  const int64_t offset =
      static_cast<char*>(std::exchange(part.data, nullptr)) - static_cast<char*>(node.data);
  if (mode_ == Mode::Described) {
    describe(number, node.count(), offset, part);
    return place_in_key<moemesh_array>();
  }
  Array view = nullptr;
  check(moemesh_recorder_view(recorder_.get(), made_[number], offset, &part, &view));
  return view;
}

Calls::Array Calls::constant(std::span<const std::byte> bytes, moemesh_dtype dtype,
                             std::initializer_list<int64_t> shape) {
  constexpr int64_t kItemBytes = 4;
  moemesh_array array{constants_.emplace_back(bytes.begin(), bytes.end()).data(), dtype, 0, {}, {}};
  int64_t count = 1;
  for (const int64_t size : shape) count *= array.shape[array.ndim++] = size;
  if (count * kItemBytes > std::ssize(bytes)) array.strides[array.ndim - 1] = kItemBytes;
  return argument(array);
}

const moemesh_weights* Calls::weights(const Tensor& tensor, int64_t first_row, int64_t rows) {
  const Packed* packed = weight_store().state_of(tensor).packed;
  const moemesh_weights* handle = weights_.emplace_back(tensor, packed, first_row, rows).get();
  arguments_.push_back({nullptr, handle});
  if (mode_ == Mode::AtOnce) return handle;
  if (mode_ == Mode::Recorded) {
    moemesh_weights* placeholder = nullptr;
    check(moemesh_recorder_weights_argument(recorder_.get(), handle, &placeholder));
    return placeholders_.emplace_back(placeholder).get();
  }
  describe(int64_t{-2}, tensor.ne, int64_t{tensor.type}, rows,
           packed == nullptr ? -1 : packed->extra_bytes());
  return place_in_key<moemesh_weights>();
}

const moemesh_weights* Calls::row_of_ones(int64_t size) {
  const std::vector<float> ones(size, 1);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(ones));
  Tensor row{};
  row.ne = {size, 1, 1, 1};
  row.data = constants_.emplace_back(bytes.begin(), bytes.end()).data();
  return weights(row, 0, 1);
}

OwnedProgram Calls::finish() {
  moemesh_program* program = nullptr;
  check(moemesh_recorder_finish(recorder_.get(), &program));
  return OwnedProgram(program);
}

}  // namespace moemesh::llama
