#include "lead/assign.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/check.h"
#include "lead/needs.h"
#include "program/values.h"

namespace moemesh::lead {
namespace {

using program::kNone;

/// Shares that differ along one dim, joined for each slice. The first gets what none has.
std::vector<Share> covering(const Dims& shape, size_t dim, const std::vector<Share>& wanted) {
  std::map<int, std::vector<Range>> of_slice;
  ByteSet left(Range{0, shape[dim]});
  for (const auto& [slice, box] : wanted) {
    of_slice[slice].push_back(box[dim]);
    left = left - ByteSet(box[dim]);
  }
  for (const Range range : left.ranges()) of_slice[0].push_back(range);
  std::vector<Share> shares;
  for (const auto& [slice, ranges] : of_slice) {
    for (const Range range : merged(ranges)) {
      shares.push_back({slice, spmd::whole_box(shape)});
      shares.back().box[dim] = range;
    }
  }
  return shares;
}

bool holds(std::span<const Share> shares, const Share& wanted) {
  return std::ranges::any_of(shares, [&](const Share& share) {
    return share.slice == wanted.slice && spmd::covers(share.box, wanted.box);
  });
}

class Assigner {
 public:
  Assigner(std::span<const Operation> operations, Operands& operands, const Job& job)
      : operations_(operations), operands_(operands), job_(job) {
    for (const Home& home : operands.homes) {
      if (home.spread != nullptr)
        shares_[home.spread].assign(home.spread->pieces().begin(), home.spread->pieces().end());
    }
  }

  Assignment run() {
    constexpr int kMostRounds = 64;
    for (int round = 0; !try_once(); ++round) {
      if (round == kMostRounds) fail("a program's ops need the same weights cut in different ways");
    }
    for (Spread* state : fixed_) state->fix();
    for (Spread* spread : placed_) spread->place(shares_[spread]);
    return std::move(result_);
  }

 private:
  /// False if a later node was assigned by a placement that has changed since.
  bool try_once() {
    result_ = {std::vector<Work>(operations_.size()),
               Needs(operands_.spaces.size(), std::vector<ByteSet>(job_.slices.size())),
               std::vector<ByteSet>(operands_.spaces.size())};
    must_repeat_ = false;
    waiting_.clear();
    cut_by_roles();
    find_terms();
    need_results();
    for (size_t number = operations_.size(); number-- > 0 && !must_repeat_;) {
      choose_parts(operations_[number], result_.work[number]);
      if (!must_repeat_) pass_needs_back(operations_[number], result_.work[number]);
    }
    if (must_repeat_) return false;
    for (Spread* state : waiting_) {
      if (shares_[state].empty()) keep_at_home(state);
    }
    return waiting_.empty();
  }

  /// The operands that lie in spread weights or, with `of_weights` unset, in states.
  [[nodiscard]] std::vector<size_t> spread_operands(const Operation& op, bool of_weights) const {
    std::vector<size_t> found;
    for (size_t operand = 0; operand < op.operands(); ++operand) {
      const Spread* spread = spread_of(op, operand);
      if (spread != nullptr &&
          (of_weights ? spread->holds_weights() : spread->options().role == MOEMESH_ROLE_STATE))
        found.push_back(operand);
    }
    return found;
  }

  [[nodiscard]] Spread* spread_of(const Operation& op, size_t operand) const {
    return operands_.home_of(op.value(operand)).spread;
  }

  [[nodiscard]] bool touches_fixed(const Operation& op) const {
    for (size_t operand = 0; operand < op.operands(); ++operand) {
      if (op.value(operand).defined() &&
          operands_.home_of(op.value(operand)).kind == Home::Kind::Fixed)
        return true;
    }
    return false;
  }

  void place(Spread* spread, std::vector<Share> shares) {
    must_repeat_ |= !shares_[spread].empty();
    shares_[spread] = std::move(shares);
    if (std::ranges::count(placed_, spread) == 0) placed_.push_back(spread);
  }

  void keep_at_home(Spread* state) {
    for (Home& home : operands_.homes) {
      if (home.spread == state) home = {};
    }
    std::erase(placed_, state);
    if (!state->pieces().empty()) fixed_.insert(state);
    must_repeat_ = true;
  }

  void cut_by_roles() {
    Heads heads;
    for (const Operation& op : operations_) {
      heads = op.heads().value_or(heads);
      const std::vector<size_t> weights = spread_operands(op, true);
      Spread* last = weights.empty() ? nullptr : spread_of(op, weights.back());
      if (last == nullptr || !shares_[last].empty() || touches_fixed(op)) continue;
      const Tensor& whole = last->whole();
      const moemesh_role role = last->options().role;
      const std::string& letters = op.letters(weights.back());
      if (letters.back() == spmd::kWhole || op.operands() != op.inputs() + 1) continue;
      if (role == MOEMESH_ROLE_EXPERTS && letters[0] == 'e') {
        place(last, cut_experts(whole.shape(), 2, width_granule(whole),
                                last->options().whole_experts, job_.portions));
      } else if (role <= MOEMESH_ROLE_EXPERTS) {
        place(last,
              cut_by_head(whole, role == MOEMESH_ROLE_BY_HEAD ? heads : Heads{}, job_.portions));
      }
    }
  }

  /// A sum waits while the ops on its terms are linear, so a layer's routed and shared experts
  /// share one. Only a temporary that one node fills and one reads can hold terms.
  void find_terms() {
    std::vector<int> touches(operands_.spaces.size());
    for (const Operation& op : operations_) {
      for (size_t operand = 0; operand < op.operands(); ++operand) {
        if (const int space = operands_.home_of(op.value(operand)).space; space != kNone)
          ++touches[space];
      }
    }
    maker_of_terms_.assign(touches.size(), nullptr);
    for (size_t number = 0; number < operations_.size(); ++number) {
      const Operation& op = operations_[number];
      Work& work = result_.work[number];
      if (touches_fixed(op) || !spread_operands(op, false).empty()) continue;
      work.term_inputs = passed_terms(op);
      for (const size_t input : work.term_inputs) maker_of(op, input)->are_terms_passed_on = true;
      const std::vector<size_t> weights = spread_operands(op, true);
      if (work.term_inputs.empty() &&
          (weights.empty() || !any_term(op, parts_of_holders(op, weights.back()))))
        continue;
      const Value& output = op.value(op.inputs());
      const int space = operands_.home_of(output).space;
      const Tensor outline = program::strided_view(output, nullptr, {});
      if (space != kNone && touches[space] == 2 && operands_.spaces[space].given == kNone &&
          outline.dtype() == DType::Float32 && outline.is_contiguous() &&
          outline.nbytes() == operands_.spaces[space].bytes) {
        maker_of_terms_[space] = &work;
      }
    }
  }

  [[nodiscard]] Work* maker_of(const Operation& op, size_t input) const {
    const int space = operands_.home_of(op.value(input)).space;
    return space == kNone ? nullptr : maker_of_terms_[space];
  }

  [[nodiscard]] std::vector<size_t> passed_terms(const Operation& op) const {
    const auto is_term = [&](int input) { return maker_of(op, input) != nullptr; };
    if (op.value(op.inputs()).storage.dtype != DType::Float32) return {};
    for (const std::vector<int>& inputs : op.signature().linear) {
      if (std::ranges::all_of(inputs, is_term)) return {inputs.begin(), inputs.end()};
    }
    const auto factor = std::ranges::find_if(op.signature().factors, is_term);
    return std::vector<size_t>(factor != op.signature().factors.end() ? 1 : 0,
                               factor != op.signature().factors.end() ? *factor : 0);
  }

  static bool any_term(const Operation& op, const std::vector<Part>& parts) {
    return std::ranges::any_of(parts, [&](const Part& part) { return op.gives_term(part); });
  }

  void need_results() {
    for (const Operation& op : operations_) {
      for (const Value& output : op.node().outputs) {
        const int space = operands_.home_of(output).space;
        if (space == kNone || operands_.spaces[space].given == kNone) continue;
        result_.inputs[space][0] = result_.results[space] =
            result_.results[space] | ByteSet(operands_.at_home(output));
      }
    }
  }

  void choose_parts(const Operation& op, Work& work) {
    const std::vector<size_t> states = spread_operands(op, false);
    const std::vector<size_t> weights = spread_operands(op, true);
    std::vector<int> needers = needers_of(op, operands_, result_.inputs);
    work.is_fixed = touches_fixed(op);
    if (work.is_fixed || (!states.empty() && !weights.empty())) {
      for (const size_t operand : states) {
        if (Spread* state = spread_of(op, operand)) keep_at_home(state);
      }
      work.parts = {{}};
    } else if (work.are_terms_passed_on
                   ? !is_wanted_.erase(&work)
                   : needers.empty() && (states.empty() || states.back() < op.inputs())) {
      return;
    } else if (!work.term_inputs.empty()) {
      for (int slice = 0; slice < std::ssize(job_.slices); ++slice) work.parts.push_back({slice});
      for (const size_t input : work.term_inputs) is_wanted_.insert(maker_of(op, input));
    } else if (!states.empty()) {
      work.parts = parts_with_states(op, states, needers);
    } else if (op.signature().chooses && !job_.are_alike) {
      // Other kernels round otherwise, and two slices must not send a token to different experts.
      work.parts = {{}};
    } else if (weights.empty()) {
      work.parts = parts_by_need(op, operands_, result_.inputs, needers);
    } else {
      work.parts = parts_with_weights(op, weights.back(), needers);
    }
    place_weights_for(op, weights, work.parts);
    work.gives_terms = !work.term_inputs.empty() || any_term(op, work.parts);
    work.needed_by = std::move(needers);
  }

  [[nodiscard]] std::vector<Part> parts_of_holders(const Operation& op, size_t operand) {
    return parts_by_weights(op, operand, operands_, shares_[spread_of(op, operand)]);
  }

  std::vector<Part> parts_with_weights(const Operation& op, size_t operand,
                                       std::span<const int> needers) {
    Spread* weights = spread_of(op, operand);
    if (shares_[weights].empty()) {
      const Dims& shape = weights->whole().shape();
      const size_t rows = shape.size() - 2;
      const bool is_cut_evenly = weights->options().role == MOEMESH_ROLE_ROWS &&
                                 needers.size() == 1 && op.letters(operand)[rows] != spmd::kWhole;
      if (!is_cut_evenly) return parts_by_need(op, operands_, result_.inputs, needers);
      place(weights, cut_dim(shape, static_cast<int>(rows),
                             cut_range(shape[rows], 32, job_.portions), shape[rows]));
    }
    std::vector<Part> parts = parts_of_holders(op, operand);
    const auto is_uncut = [](const Part& part) { return part.range_of(spmd::kWhole).has_value(); };
    if (std::ranges::any_of(parts, is_uncut))
      return parts_by_need(op, operands_, result_.inputs, needers);
    if (std::ranges::any_of(parts, [](const Part& part) { return !part.ranges.empty(); }))
      return parts;
    const Part first = parts.front();
    std::erase_if(parts,
                  [&](const Part& part) { return std::ranges::count(needers, part.slice) == 0; });
    return parts.empty() ? std::vector{first} : parts;
  }

  /// Weights go where the parts need them, unless they are there.
  void place_weights_for(const Operation& op, const std::vector<size_t>& operands,
                         const std::vector<Part>& parts) {
    std::map<Spread*, std::vector<Share>> wanted;
    for (const size_t operand : operands) {
      Spread* weights = spread_of(op, operand);
      for (const Part& part : parts) {
        wanted[weights].push_back(
            {part.slice, box_in(weights->whole(), operands_.at_home(op.view(operand, part)))});
      }
    }
    for (auto& [weights, shares] : wanted) {
      const std::vector<Share>& held = shares_[weights];
      if (std::ranges::all_of(shares, [&](const Share& share) { return holds(held, share); }))
        continue;
      place(weights, completed(weights->whole().shape(), std::move(shares)));
    }
  }

  /// No value may be lost, even if this program needs it nowhere.
  static std::vector<Share> completed(const Dims& shape, std::vector<Share> shares) {
    std::set<size_t> cut;
    int64_t values = 0;
    for (const Share& share : shares) {
      values += spmd::box_numel(share.box);
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        if (share.box[dim].size() < shape[dim]) cut.insert(dim);
      }
    }
    if (cut.size() <= 1) return covering(shape, cut.empty() ? 0 : *cut.begin(), shares);
    if (values != checked_numel(shape))
      fail("an op must use all of the spread experts {}", shape_text(shape));
    return shares;
  }

  [[nodiscard]] Share state_share(const Operation& op, size_t operand, const Part& part) const {
    const Tensor& rows = spread_of(op, operand)->whole();
    return {part.slice,
            {{0, rows.size(0)}, columns_in(rows, operands_.at_home(op.view(operand, part)))}};
  }

  std::vector<Part> parts_with_states(const Operation& op, const std::vector<size_t>& states,
                                      std::span<const int> needers) {
    std::vector<Part> needed = parts_by_need(op, operands_, result_.inputs, needers);
    for (const size_t operand : states) {
      Spread* state = spread_of(op, operand);
      if (!shares_[state].empty()) continue;
      if (needers.empty()) {
        // An earlier node may read it, and so say where it belongs.
        waiting_.insert(state);
        return {};
      }
      std::vector<Share> wanted;
      for (const size_t same : states) {
        for (const Part& part : needed) {
          if (spread_of(op, same) == state) wanted.push_back(state_share(op, same, part));
        }
      }
      place(state, covering(state->whole().shape(), 1, wanted));
    }
    const auto is_held = [&](const std::vector<Part>& parts) {
      return std::ranges::all_of(states, [&](size_t operand) {
        return std::ranges::all_of(parts, [&](const Part& part) {
          return holds(shares_[spread_of(op, operand)], state_share(op, operand, part));
        });
      });
    };
    // Every copy of a state must get every write.
    const bool writes = states.back() >= op.inputs();
    if (!writes && is_held(needed)) return needed;
    const auto parts =
        parts_by_state(op, states.back(), operands_, shares_[spread_of(op, states.back())]);
    if (parts && is_held(*parts)) return *parts;
    for (const size_t operand : states) {
      if (Spread* state = spread_of(op, operand)) keep_at_home(state);
    }
    return {};
  }

  void pass_needs_back(const Operation& op, const Work& work) {
    for (const Value& output : op.node().outputs) {
      const int space = operands_.home_of(output).space;
      if (space == kNone) continue;
      const ByteSet written(operands_.at_home(output));
      for (ByteSet& needed : result_.inputs[space]) needed = needed - written;
    }
    for (size_t input = 0; input < op.inputs(); ++input) {
      const int space = operands_.home_of(op.value(input)).space;
      if (space == kNone || std::ranges::count(work.term_inputs, input) > 0) continue;
      for (const Part& part : work.parts) {
        ByteSet& needed = result_.inputs[space][part.slice];
        needed = needed | ByteSet(operands_.at_home(op.view(input, part)));
      }
    }
  }

  std::span<const Operation> operations_;
  Operands& operands_;
  const Job& job_;
  std::map<Spread*, std::vector<Share>> shares_;  // as they are, or will be
  std::vector<Spread*> placed_;
  std::set<Spread*> fixed_;
  std::set<Spread*> waiting_;          // states that were written before any node had placed them
  std::vector<Work*> maker_of_terms_;  // for each space
  std::set<const Work*> is_wanted_;    // by the node that passes its terms on
  bool must_repeat_ = false;
  Assignment result_;
};

}  // namespace

Assignment assign(std::span<const Operation> operations, Operands& operands, const Job& job) {
  return Assigner(operations, operands, job).run();
}

}  // namespace moemesh::lead
