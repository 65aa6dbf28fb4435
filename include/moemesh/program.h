#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "moemesh/export.h"
#include "moemesh/tensor.h"

namespace moemesh {

/// Calls ops on its arguments, and returns any number of results.
using Block = std::function<std::vector<Tensor>(std::span<const Tensor> arguments)>;

/// The ops of a block, recorded once and planned once. It runs them in one parallel region, with
/// the bits that the block gives. Copies are cheap, and any number of threads may run one at once.
class MOEMESH_API Program {
 public:
  /// Calls `block` on placeholders with the shapes, strides and placements of `examples`. Any other
  /// tensor that an op takes is a constant: the program keeps it, and each run reads it anew.
  /// Each op keeps the exact_activations and batch_invariant that hold for it now.
  static Program record(const Block& block, std::span<const Tensor> examples);

  /// Whether this thread is inside record().
  static bool is_recording();

  /// Differs wherever the arguments, or this thread's settings, call for another program.
  static std::string signature_of(std::span<const Tensor> arguments);

  /// The arguments must be like the examples. On one rank's CPU, a run after the first allocates
  /// only its results; what the block writes through `out` needs no allocation.
  std::vector<Tensor> operator()(std::span<const Tensor> arguments) const;
  std::vector<Tensor> operator()(std::initializer_list<Tensor> arguments) const {
    return (*this)(std::span(arguments.begin(), arguments.size()));
  }

  /// Plans such a run and takes its memory, so that a lack of it shows before anything is written.
  void prepare(std::span<const Tensor> arguments) const;

  /// Whether a run writes to this argument.
  [[nodiscard]] bool writes(size_t argument) const;

  /// For the library's own use.
  struct State;
  explicit Program(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  [[nodiscard]] const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

/// A block that records itself at the first call for each signature, and replays that afterwards.
/// It keeps the 64 programs that it has used last. Copies share them.
class MOEMESH_API Compiled {
 public:
  explicit Compiled(Block block);

  std::vector<Tensor> operator()(std::span<const Tensor> arguments) const;
  std::vector<Tensor> operator()(std::initializer_list<Tensor> arguments) const {
    return (*this)(std::span(arguments.begin(), arguments.size()));
  }

 private:
  struct State;
  std::shared_ptr<State> state_;
};

inline Compiled compile(Block block) { return Compiled(std::move(block)); }

}  // namespace moemesh
