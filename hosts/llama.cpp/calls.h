// The library's ops on ggml's memory. The same code makes the calls, records them, or tells which
// program they would be.
#pragma once

#include <cstring>
#include <deque>
#include <vector>

#include "packed.h"

namespace moemesh::llama {

using OwnedProgram = std::unique_ptr<moemesh_program, FreeWith<moemesh_program_free>>;

class Calls {
 public:
  static Calls at_once(moemesh_context* context) { return {Mode::AtOnce, context}; }
  /// For key() and arguments().
  static Calls described() { return {Mode::Described, nullptr}; }
  /// For finish().
  static Calls recorded(moemesh_context* context) { return {Mode::Recorded, context}; }

  /// An op's operand. Only call() may look behind the pointer.
  const moemesh_array* array(const moemesh_array& array);
  const moemesh_weights* weights(const Tensor& tensor, int64_t first_row, int64_t rows);

  /// `make` and `record` are the op's two functions.
  template <class Make, class Record, class Options, class... Operands>
  void call(Make make, Record record, const Options& options, const moemesh_array* result,
            Operands... operands) {
    if (mode_ == Mode::AtOnce) return check(make(context_, operands..., &options, result));
    if (mode_ == Mode::Recorded) {
      return check(record(recorder_.get(), operands..., &options, &result));
    }
    describe(make);
    describe(options);
    describe(result);
    (describe(operands), ...);
  }

  /// Equal for calls that differ only in their arguments' addresses.
  [[nodiscard]] const std::vector<int64_t>& key() const { return key_; }
  [[nodiscard]] const std::vector<moemesh_argument>& arguments() const { return arguments_; }
  /// Such weights are no argument of a program.
  [[nodiscard]] bool has_spread_weights() const { return has_spread_weights_; }

  OwnedProgram finish();

 private:
  enum class Mode { AtOnce, Described, Recorded };

  Calls(Mode mode, moemesh_context* context);

  /// Every field of the library's options has 64 bits.
  template <class Plain>
  void describe(const Plain& value) {
    static_assert(sizeof value % sizeof key_[0] == 0);
    const size_t first = key_.size();
    key_.resize(first + sizeof value / sizeof key_[0]);
    std::memcpy(&key_[first], &value, sizeof value);
  }

  /// Stands for the latest argument in a key.
  template <class Operand>
  const Operand* number_of_latest() const {
    return reinterpret_cast<const Operand*>(
        arguments_.size());  // NOLINT(performance-no-int-to-ptr)
  }

  Mode mode_;
  moemesh_context* context_;
  std::unique_ptr<moemesh_recorder, FreeWith<moemesh_recorder_free>> recorder_;
  std::deque<std::pair<moemesh_array, const moemesh_array*>> arrays_;  // each with its operand
  std::vector<Weights> weights_;
  std::vector<OwnedWeights> placeholders_;
  std::vector<moemesh_argument> arguments_;
  std::vector<int64_t> key_;
  bool has_spread_weights_ = false;
};

}  // namespace moemesh::llama
