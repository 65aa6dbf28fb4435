// FLASH_ATTN_EXT and ROPE.
#include <algorithm>
#include <numbers>
#include <numeric>

#include "matchers.h"

namespace moemesh::llama {
namespace {

/// These dims of one index along the last dim of ggml.
Calls::Array slice_of(const Tensor& tensor, int64_t index, std::initializer_list<int> dims,
                      Calls& calls) {
  moemesh_array slice = array_of(tensor, dims);
  slice.data = static_cast<char*>(slice.data) + index * tensor.nb[3];
  return calls.array(tensor, slice);
}

std::vector<float> alibi_slopes(int64_t heads, float max_bias) {
  const auto whole = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(heads)));
  std::vector<float> slopes;
  for (int64_t head = 0; head < heads; ++head) {
    const int64_t halves = head < whole ? 2 * (head + 1) : 2 * (head - whole) + 1;
    slopes.push_back(
        std::exp2(-max_bias * static_cast<float>(halves) / static_cast<float>(2 * whole)));
  }
  return slopes;
}

/// One call for each sequence.
void translate_attention(const Tensor& node, Calls& calls) {
  const auto [q, k, v, mask, sinks, cells] =
      std::tie(node.src[0], node.src[1], node.src[2], node.src[3], node.src[4], node.src[5]);
  moemesh_attention_options options = moemesh_attention_options_default();
  options.scale = node.real(0);
  options.softcap = std::abs(node.real(2));
  if (node.real(1) > 0)
    options.slopes = calls.constant(alibi_slopes(q->ne[2], node.real(1)), {q->ne[2]});
  if (sinks != nullptr) options.sinks = calls.array(*sinks, {0});
  for (int64_t slice = 0; slice < q->ne[3]; ++slice) {
    if (mask != nullptr) {
      // An older llama.cpp pads the mask with more tokens.
      Tensor own = *mask;
      own.ne[1] = q->ne[1];
      own.data = static_cast<char*>(own.data) + slice % own.ne[3] * own.nb[3];
      options.mask =
          calls.array(*mask, own.ne[2] == 1 ? array_of(own, {1, 0}) : array_of(own, {2, 1, 0}));
    }
    if (cells != nullptr)
      options.cells = calls.array(*cells, array_at(*cells, slice * cells->nb[1], {cells->ne[0]}));
    const std::array operands = {slice_of(*q, slice, {1, 2, 0}, calls),
                                 slice_of(*k, slice % k->ne[3], {1, 2, 0}, calls),
                                 slice_of(*v, slice % v->ne[3], {1, 2, 0}, calls)};
    calls.call(MOEMESH_OP(attention), options, slice_of(node, slice, {2, 1, 0}, calls), operands[0],
               operands[1], operands[2]);
  }
}

bool is_cache(const Tensor& tensor, int64_t slices) {
  // By GGUF's numbers: f32, f16, q4_0, q4_1, q5_0, q5_1, q8_0, iq4_nl, bf16 and f8_e4m3.
  constexpr std::array kTypes = {0, 1, 2, 3, 6, 7, 8, 20, 30, 43};
  return std::ranges::count(kTypes, tensor.type) > 0 &&
         (tensor.ne[3] == 1 || tensor.ne[3] == slices);
}

/// ggml's parameters of ROPE.
class RopeNode {
 public:
  explicit RopeNode(const Tensor& node) : node_(node), mode_(node.params[2]) {}

  [[nodiscard]] bool is_known() const {
    const bool has_sections = std::reduce(sections().begin(), sections().end()) > 0;
    const bool has_known_mode =
        has_axes() ? has_sections &&
                         (mode_ == kSections || mode_ == kVision || mode_ == kInterleavedSections)
                   : mode_ == kNeighbours || mode_ == kHalves;
    return has_known_mode && node_.type == ggml::kFloat32 && pairs() > 0 &&
           std::isfinite(magnitude()) &&
           node_.src[1]->count() == (has_axes() ? kAxes : 1) * node_.ne[2];
  }

  void translate(Calls& calls) const {
    std::vector<float> frequencies;
    std::vector<int32_t> axes;
    for (int pair = 0; pair < pairs(); ++pair) {
      const auto [axis, power] = place_of(pair);
      axes.push_back(axis);
      frequencies.push_back(static_cast<float>(
          std::pow(node_.real(5), -2.0 * power / node_.params[1]) * stretch(pair)));
    }
    const Calls::Array rates = calls.constant(frequencies, {pairs()});
    Calls::Array divided = rates;
    if (const Tensor* divisors = node_.src[2]) {
      divided = calls.scratch({pairs()});
      calls.call(MOEMESH_PLAIN_OP(divide), divided, rates,
                 calls.array(*divisors, array_at(*divisors, 0, {pairs()})));
    }
    moemesh_rope_options options = moemesh_rope_options_default();
    options.interleaved = mode_ == kNeighbours ? 1 : 0;
    options.offset = node_.params[15];
    options.magnitude = magnitude();
    if (has_axes()) options.axes = calls.constant(axes, {pairs()});
    const Tensor& positions = *node_.src[1];
    const Calls::Array rows =
        has_axes() ? calls.array(positions, array_at(positions, 0, {kAxes, node_.ne[2]}))
                   : calls.array(positions, {0});
    const Calls::Array x = calls.array(*node_.src[0]);
    calls.call(MOEMESH_OP(rope), options, calls.array(node_), x, rows, divided);
  }

 private:
  enum Mode : int32_t {
    kNeighbours = 0,
    kHalves = 2,
    kSections = 8,
    kVision = 24,
    kInterleavedSections = 40
  };
  static constexpr int kAxes = 4;

  [[nodiscard]] bool has_axes() const { return (mode_ & kSections) != 0; }
  [[nodiscard]] int64_t pairs() const {
    return mode_ == kVision ? node_.params[1] : node_.params[1] / 2;
  }
  [[nodiscard]] std::span<const int32_t> sections() const {
    return std::span(node_.params).subspan(11, kAxes);
  }
  [[nodiscard]] float slowing() const { return node_.real(6); }
  [[nodiscard]] float yarn_share() const { return node_.real(7); }

  [[nodiscard]] double magnitude() const {
    return node_.real(8) * (yarn_share() != 0 ? 1 - 0.1 * std::log(slowing()) : 1);
  }

  /// A pair's row of positions, and the power of the base in its frequency.
  [[nodiscard]] std::pair<int, int> place_of(int pair) const {
    if (!has_axes()) return {0, pair};
    int sector = pair % std::reduce(sections().begin(), sections().end());
    if (mode_ == kInterleavedSections)
      return {sector < 3 * sections()[sector % 3] ? sector % 3 : 3, pair};
    int axis = 0;
    for (; axis < kAxes - 1 && sector >= sections()[axis]; ++axis) sector -= sections()[axis];
    return {axis, mode_ == kVision ? sector : pair};
  }

  /// YaRN leaves the fast pairs as they are, slows the slow ones, and blends those between.
  [[nodiscard]] double stretch(int pair) const {
    if (yarn_share() == 0) return slowing();
    const auto pair_with_turns = [&](float turns) {
      return static_cast<float>(node_.params[1] *
                                std::log(node_.params[4] / (2 * std::numbers::pi * turns)) /
                                (2 * std::log(node_.real(5))));
    };
    const bool rounds = node_.params[3] == 0;
    const float fast = pair_with_turns(node_.real(9));
    const float slow = pair_with_turns(node_.real(10));
    const double first = std::max(rounds ? std::floor(fast) : fast, 0.0F);
    const double last =
        std::min(rounds ? std::ceil(slow) : slow, static_cast<float>(node_.params[1] - 1));
    const double kept =
        yarn_share() * (1 - std::clamp((pair - first) / std::max(last - first, 0.001), 0.0, 1.0));
    return kept + (1 - kept) * slowing();
  }

  const Tensor& node_;
  int32_t mode_;
};

}  // namespace

std::optional<Step> match_attention(const Tensor& node) {
  constexpr std::array kFloat32Sums = {0, 1, 10};
  const auto [q, k, v, mask, sinks, cells] =
      std::tie(*node.src[0], *node.src[1], *node.src[2], node.src[3], node.src[4], node.src[5]);
  const int64_t columns = cells != nullptr ? cells->ne[0] : k.ne[1];
  const bool has_known_mask =
      mask == nullptr || (mask->type == ggml::kFloat16 && mask->ne[0] == columns &&
                          mask->ne[1] >= q.ne[1] && (mask->ne[2] == 1 || mask->ne[2] == q.ne[2]));
  if (q.type != ggml::kFloat32 || node.type != ggml::kFloat32 || !is_cache(k, q.ne[3]) ||
      !is_cache(v, q.ne[3]) || k.ne[1] != v.ne[1] || k.ne[2] != v.ne[2] || !has_known_mask ||
      (sinks != nullptr && !is_floats(sinks, q.ne[2], 1, 1)) ||
      (cells != nullptr && cells->type != ggml::kInt32) ||
      std::ranges::count(kFloat32Sums, node.params[3]) == 0 ||
      !std::isfinite(node.real(0) + node.real(2))) {
    return std::nullopt;
  }
  return Step{
      {&node}, std::bind_front(translate_attention, std::cref(node)), Step::Role::Attention};
}

std::optional<Step> match_rope(const Tensor& node) {
  const RopeNode rope(node);
  if (!rope.is_known()) return std::nullopt;
  return Step{{&node}, std::bind_front(&RopeNode::translate, rope)};
}

}  // namespace moemesh::llama
