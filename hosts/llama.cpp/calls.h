// The library's ops on ggml's tensors. The same code makes the calls, records them, or tells which
// program they would be.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "packed.h"

/// Both functions of an op, for Calls::call.
#define MOEMESH_OP(name) moemesh_##name, moemesh_record_##name
/// The same with the op's default options.
#define MOEMESH_PLAIN_OP(name) MOEMESH_OP(name), moemesh_##name##_options_default()

namespace moemesh::llama {

using OwnedProgram = std::unique_ptr<moemesh_program, FreeWith<moemesh_program_free>>;

class Calls {
 public:
  /// An op's operand. Only call() may look behind the pointer.
  using Array = const moemesh_array*;
  using Temporaries = std::span<const Tensor* const>;

  static Calls at_once(moemesh_context* context) { return {Mode::AtOnce, context, {}}; }
  /// For key() and arguments().
  static Calls described(Temporaries temporaries) {
    return {Mode::Described, nullptr, temporaries};
  }
  /// For finish().
  static Calls recorded(moemesh_context* context, Temporaries temporaries) {
    return {Mode::Recorded, context, temporaries};
  }

  /// `part` lies in the memory of `tensor`.
  Array array(const Tensor& tensor, const moemesh_array& part);
  /// `dims` are the ggml dims to keep, outermost first.
  Array array(const Tensor& tensor, std::initializer_list<int> dims = {3, 2, 1, 0}) {
    return array(tensor, array_of(tensor, dims));
  }
  /// Values of our own, in that shape. They are one row that repeats if they do not fill it.
  Array constant(std::span<const float> values, std::initializer_list<int64_t> shape) {
    return constant(std::as_bytes(values), MOEMESH_FLOAT32, shape);
  }
  Array constant(std::span<const int32_t> values, std::initializer_list<int64_t> shape) {
    return constant(std::as_bytes(values), MOEMESH_INT32, shape);
  }
  Array scalar(float value) { return constant(std::span(&value, 1), {1}); }

  /// Floats that an op fills before any reads them.
  Array scratch(std::initializer_list<int64_t> shape);

  /// These rows of each matrix.
  const moemesh_weights* weights(const Tensor& tensor, int64_t first_row, int64_t rows);
  const moemesh_weights* row_of_ones(int64_t size);

  /// `make` and `record` are the op's two functions.
  template <class Make, class Record, class Options, size_t Results, class... Operands>
  void call(Make make, Record record, const Options& options, std::array<Array, Results> results,
            Operands... operands) {
    if (mode_ == Mode::Described) {
      describe(make, options, results, operands...);
    } else if (mode_ == Mode::AtOnce) {
      check(std::apply([&](auto... each) { return make(context_, operands..., &options, each...); },
                       results));
    } else {
      check(std::apply(
          [&](auto&... each) { return record(recorder_.get(), operands..., &options, &each...); },
          results));
    }
  }
  template <class Make, class Record, class Options, class... Operands>
  void call(Make make, Record record, const Options& options, Array result, Operands... operands) {
    call(make, record, options, std::array{result}, operands...);
  }

  /// Equal for calls that differ only in their arguments' addresses.
  [[nodiscard]] const std::vector<int64_t>& key() const { return key_; }
  [[nodiscard]] const std::vector<moemesh_argument>& arguments() const { return arguments_; }

  OwnedProgram finish();

 private:
  enum class Mode { AtOnce, Described, Recorded };

  Calls(Mode mode, moemesh_context* context, Temporaries temporaries);

  Array constant(std::span<const std::byte> bytes, moemesh_dtype dtype,
                 std::initializer_list<int64_t> shape);
  /// A copy that lives as long as these calls. Equal bytes share one, which travels once.
  void* keep(std::span<const std::byte> bytes);
  Array argument(const moemesh_array& array);
  Array part_of_temporary(const Tensor& node, size_t number, moemesh_array part);

  template <class... Plain>
  void describe(const Plain&... values) {
    (append_to_key(std::as_bytes(std::span(&values, 1))), ...);
  }
  /// Every field of the library's options has 64 bits, so none of these bytes is padding.
  void append_to_key(std::span<const std::byte> bytes);

  /// Stands for what has just been described.
  template <class Operand>
  [[nodiscard]] const Operand* place_in_key() const {
    return reinterpret_cast<const Operand*>(key_.size());  // NOLINT(performance-no-int-to-ptr)
  }

  Mode mode_;
  moemesh_context* context_;
  std::unordered_map<const Tensor*, size_t> temporaries_;  // with their numbers
  std::unique_ptr<moemesh_recorder, FreeWith<moemesh_recorder_free>> recorder_;
  std::vector<Array> made_;                                       // for each of the temporaries
  std::multimap<void*, std::pair<moemesh_array, Array>> arrays_;  // each with its operand
  std::set<std::string> constants_;
  std::vector<std::vector<float>> scratch_;
  std::map<int64_t, const moemesh_weights*> rows_of_ones_;
  std::vector<Weights> weights_;
  std::vector<OwnedWeights> placeholders_;
  std::vector<moemesh_argument> arguments_;
  std::vector<int64_t> key_;
};

}  // namespace moemesh::llama
