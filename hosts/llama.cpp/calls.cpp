#include "calls.h"

#include <algorithm>
#include <cstring>

#include "weight_store.h"

namespace moemesh::llama {

Calls::Calls(Mode mode, moemesh_context* context, Temporaries temporaries)
    : mode_(mode), context_(context) {
  for (size_t number = 0; number < temporaries.size(); ++number)
    temporaries_[temporaries[number]] = number;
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
  const auto found = temporaries_.find(&tensor.root());
  return found == temporaries_.end() ? argument(part)
                                     : part_of_temporary(tensor.root(), found->second, part);
}

Calls::Array Calls::argument(const moemesh_array& array) {
  for (auto [known, end] = arrays_.equal_range(array.data); known != end; ++known) {
    if (std::memcmp(&known->second.first, &array, sizeof array) == 0) return known->second.second;
  }
  auto& [kept, operand] = arrays_.emplace(array.data, std::pair(array, nullptr))->second;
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

Calls::Array Calls::part_of_temporary(const Tensor& node, size_t number, moemesh_array part) {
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

void* Calls::keep(std::span<const std::byte> bytes) {
  return const_cast<char*>(
      constants_.emplace(reinterpret_cast<const char*>(bytes.data()), bytes.size()).first->data());
}

Calls::Array Calls::scratch(std::initializer_list<int64_t> shape) {
  moemesh_array array{nullptr, MOEMESH_FLOAT32, 0, {}, {}};
  int64_t count = 1;
  for (const int64_t size : shape) count *= array.shape[array.ndim++] = size;
  if (mode_ == Mode::AtOnce) {
    array.data = scratch_.emplace_back(count).data();
    return argument(array);
  }
  if (mode_ == Mode::Described) {
    describe(int64_t{-3}, array);
    return place_in_key<moemesh_array>();
  }
  Array made = nullptr;
  check(moemesh_recorder_temporary(recorder_.get(), &array, &made));
  return made;
}

Calls::Array Calls::constant(std::span<const std::byte> bytes, moemesh_dtype dtype,
                             std::initializer_list<int64_t> shape) {
  constexpr int64_t kItemBytes = 4;
  moemesh_array array{keep(bytes), dtype, 0, {}, {}};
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
           packed == nullptr || packed->is_spread() ? -1 : packed->extra_bytes());
  return place_in_key<moemesh_weights>();
}

const moemesh_weights* Calls::row_of_ones(int64_t size) {
  const moemesh_weights*& known = rows_of_ones_[size];
  if (known != nullptr) return known;
  const std::vector<float> ones(size, 1);
  Tensor row{};
  row.ne = {size, 1, 1, 1};
  row.data = keep(std::as_bytes(std::span(ones)));
  return known = weights(row, 0, 1);
}

OwnedProgram Calls::finish() {
  moemesh_program* program = nullptr;
  check(moemesh_recorder_finish(recorder_.get(), &program));
  return OwnedProgram(program);
}

}  // namespace moemesh::llama
