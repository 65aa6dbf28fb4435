// What a sharding rule says about an op, and the layouts that follow from it.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "spmd/layout.h"
#include "spmd/reshard_plan.h"

namespace moemesh::spmd {

/// The letter of a dim that the kernel needs whole.
inline constexpr char kWhole = '.';

/// An op in einsum notation. Ranks may split the work along any letter; an output that lacks the
/// letter is then Partial. Inputs count in argument order, absent ones too. A tensor without
/// letters stays whole, so the empty signature replicates everything.
struct Signature {
  std::vector<std::string> inputs{};
  std::vector<std::string> outputs{};

  /// Each entry lists inputs in which the op is linear together, so that they may stay Partial.
  /// It must be so for any values. A product is not: its factor may be infinite, and its kernel may
  /// round each term to 16 or 8 bits.
  std::vector<std::vector<int>> linear{};

  /// Inputs in each of which the op is linear while the others are finite. A DistTensor must be
  /// right for any values, but a model whose gate is infinite has failed anyway.
  std::vector<int> factors{};

  /// Inputs that only give a gradient its shape. They stay as they come, whatever their letters.
  std::vector<int> unread{};

  /// The op makes a discrete choice, which rounding may turn either way. Of the ranks that do the
  /// same work, the first one's results count.
  bool chooses = false;

  /// The letters that grow with the batch. Batch-invariant mode hides their sizes from the costs.
  std::string batch{};

  /// A dim of size 1 repeats along its letter.
  bool broadcasts = false;

  /// An input that is added after the sum over a letter, and so must count on one rank only.
  struct Addend {
    int input;
    char letter;
  };
  std::optional<Addend> addend{};

  /// Two letters that one mesh dim may split together, because the op's dist_kernel sends each
  /// index of the first to the ranks that hold the indices of the second that it needs.
  std::string exchange{};

  /// Along this letter, the listed inputs and all outputs have `size` indices for each one of the
  /// other inputs, as query heads do for a head of keys.
  struct Group {
    char letter;
    int64_t size;
    std::vector<int> inputs;

    [[nodiscard]] int64_t size_in(size_t input) const {
      return std::count(inputs.begin(), inputs.end(), static_cast<int>(input)) > 0 ? size : 1;
    }
  };
  Group group{kWhole, 1, {}};

  /// Along this letter, the listed inputs repeat after `period` indices, as Qwen3.5's heads of keys
  /// do. No Shard can follow that, so only slices cut it.
  struct Tiles {
    char letter;
    int64_t period;
    std::vector<int> inputs;
  };
  Tiles tiles{kWhole, 1, {}};

  /// A letter that leads a run of dims which a reshape regroups, with the values that one of its
  /// indices spans before and after: in the last input, and in the output.
  struct Run {
    char letter;
    int64_t span_in;
    int64_t span_out;
  };
  std::vector<Run> runs{};

  /// What only TieBreak::First needs to give Paddle's answers.
  struct PaddleOrder {
    std::vector<int> transposed{};  ///< Inputs whose last two dims claim in reverse order.
    int follower = -1;              ///< An input that claims nothing.
    bool keeps_partial = false;
  };
  PaddleOrder paddle{};

  [[nodiscard]] bool reads(size_t input) const {
    return std::count(unread.begin(), unread.end(), static_cast<int>(input)) == 0;
  }
};

enum class TieBreak : uint8_t { First, Cost, BatchInvariantCost };

/// The tie-break that ops use, given the batch-invariant setting.
TieBreak cost_tie_break();

/// One call of an op. The outputs' placements are unset.
struct Problem {
  std::string_view op;
  Shape mesh;
  Signature signature;
  std::vector<Spec> inputs;
  std::vector<Spec> outputs;
};

struct Layouts {
  std::vector<Placements> inputs;  ///< What the kernel needs.
  std::vector<Placements> outputs;
  std::vector<int> exchange_dims;                  ///< Where the signature's exchange happens.
  std::vector<std::vector<ReshardStep>> reshards;  ///< How each input gets there.
  std::vector<int> choice_dims;  ///< Along these, ranks take the first one's outputs.
};

Layouts infer_layouts(const Problem& problem, TieBreak tie_break);

}  // namespace moemesh::spmd
