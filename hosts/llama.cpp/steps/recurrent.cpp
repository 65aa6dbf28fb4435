// The recurrent ops. llama.cpp gathers their states from its cache and copies the new ones back.
// Where we see all of that, the op works on the cache itself.
#include <algorithm>
#include <numeric>

#include "matchers.h"

namespace moemesh::llama {
namespace {

std::vector<int32_t> rows_from(int64_t first, int64_t count) {
  std::vector<int32_t> rows(count);
  std::iota(rows.begin(), rows.end(), static_cast<int32_t>(first));
  return rows;
}

/// Where a recurrent op's states lie: rows of a table, from `offset` bytes into a tensor.
struct States {
  const Tensor* table;
  size_t offset;
  int64_t rows;
  const Tensor* sources;  ///< Null for the first rows.
  std::vector<int32_t> destinations;

  template <class Options>
  [[nodiscard]] Options options(Options given, int64_t sequences, Calls& calls) const {
    given.sources = sources != nullptr ? calls.array(*sources, {0})
                                       : calls.constant(rows_from(0, sequences), {sequences});
    given.destinations =
        calls.constant(destinations, {std::ssize(destinations) / sequences, sequences});
    return given;
  }
};

/// `table` has rows of `size` floats, `sources` names one for each sequence, and `store` is a CPY
/// into as many of them.
std::optional<States> states_in_cache(const Tensor& table, const Tensor& sources,
                                      const Tensor& store, int64_t size) {
  const size_t row_bytes = size * sizeof(float);
  const int64_t sequences = sources.count();
  if (size == 0 || whole_of(&table) != store.view_src || store.view_src->op != 0 ||
      table.type != ggml::kFloat32 || store.type != ggml::kFloat32 || sources.ne[0] != sequences ||
      store.count() != sequences * size || !ggml::is_contiguous(&store) ||
      store.view_offs % row_bytes != 0 || table.count() % size != 0) {
    return std::nullopt;
  }
  return States{&table, 0, table.count() / size, &sources,
                rows_from(static_cast<int64_t>(store.view_offs / row_bytes), sequences)};
}

/// The same, where `gather` is the GET_ROWS of those rows.
std::optional<States> gathered_states(const Tensor* gather, const Tensor& store, int64_t size) {
  if (!is(gather, Op::GetRows) || gather->ne[0] != size ||
      gather->src[0]->count() != size * gather->src[0]->ne[1]) {
    return std::nullopt;
  }
  return states_in_cache(*gather->src[0], *gather->src[1], store, size);
}

/// GATED_DELTA_NET or SSM_SCAN. Its result holds the outputs, and then the snapshots of the state.
class RecurrentNode {
 public:
  explicit RecurrentNode(const Tensor& node)
      : node_(node),
        is_scan_(is(&node, Op::SsmScan)),
        values_(*node.src[is_scan_ ? 1 : 2]),
        state_(*node.src[is_scan_ ? 0 : 5]) {}

  [[nodiscard]] bool is_known() const {
    const auto sources = std::span(node_.src).first(6);
    const Tensor& keys = *node_.src[is_scan_ ? 4 : 1];
    return std::ranges::all_of(
               sources, [](const Tensor* source) { return source->type == ggml::kFloat32; }) &&
           values_.count() > 0 && keys.ne == node_.src[is_scan_ ? 5 : 0]->ne &&
           keys.ne[3] == sequences() && keys.ne[0] == state_.ne[0] &&
           values_.ne[1] % keys.ne[1] == 0 && state_.ne[1] == values_.ne[0] &&
           state_.ne[2] == values_.ne[1] && ggml::is_contiguous(&state_) &&
           node_.count() == values_.count() + snapshots() * sequences() * state_size();
  }

  [[nodiscard]] int64_t sequences() const { return values_.ne[3]; }
  /// An older ggml has no such parameter.
  [[nodiscard]] int64_t snapshots() const { return std::max(node_.params[0], 1); }
  [[nodiscard]] int64_t state_size() const { return state_.ne[0] * state_.ne[1] * state_.ne[2]; }
  [[nodiscard]] size_t output_bytes() const { return values_.count() * sizeof(float); }

  /// In the node's own result, as ggml does.
  void translate_apart(Calls& calls) const {
    const Calls::Array first = calls.array(node_, table_at(node_, output_bytes(), sequences()));
    const Calls::Array state = calls.array(state_);
    if (is_scan_) {
      calls.call(MOEMESH_PLAIN_OP(take_rows), first, state, calls.array(*node_.src[6], {0}));
    } else {
      calls.call(MOEMESH_PLAIN_OP(copy), first, state);
    }
    const int64_t rows = snapshots() * sequences();
    translate({&node_, output_bytes(), rows, nullptr, rows_from(0, rows)}, calls);
  }

  void translate(const States& states, Calls& calls) const {
    const auto source = [&](int index, std::initializer_list<int> dims = {3, 2, 1, 0}) {
      return calls.array(*node_.src.at(index), dims);
    };
    const auto& [width, heads, tokens, count] = values_.ne;
    const std::array results = {
        calls.array(node_, array_at(node_, 0, {count, tokens, heads, width})),
        calls.array(*states.table, table_at(*states.table, states.offset, states.rows))};
    if (is_scan_) {
      const auto options = states.options(moemesh_ssm_scan_options_default(), count, calls);
      const std::array given = {source(1), source(2, {2, 1, 0}), source(3, {1, 0}), source(4),
                                source(5)};
      return calls.call(MOEMESH_OP(ssm_scan), options, results, given[0], given[1], given[2],
                        given[3], given[4], results[1]);
    }
    auto options = states.options(moemesh_gated_delta_net_options_default(), count, calls);
    options.tiled = 1;
    const std::array given = {source(0), source(1), source(2), source(3), source(4, {3, 2, 1})};
    calls.call(MOEMESH_OP(gated_delta_net), options, results, given[0], given[1], given[2],
               given[3], given[4], results[1]);
  }

 private:
  [[nodiscard]] moemesh_array table_at(const Tensor& tensor, size_t offset, int64_t rows) const {
    return array_at(tensor, offset, {rows, state_.ne[2], state_.ne[1], state_.ne[0]});
  }

  const Tensor& node_;
  bool is_scan_;
  const Tensor& values_;
  const Tensor& state_;
};

bool is_convolution(const Tensor* node) {
  return is(node, Op::SsmConv) && node->src[0]->type == ggml::kFloat32 &&
         node->src[1]->type == ggml::kFloat32 && node->count() > 0 && node->src[1]->ne[0] > 1;
}

void convolve(const Tensor& conv, Calls::Array x, Calls::Array state, const States& states,
              const Tensor& result, Calls& calls) {
  auto options = states.options(moemesh_causal_conv_options_default(), conv.ne[2], calls);
  options.silu = &result != &conv ? 1 : 0;
  const Calls::Array weight = calls.array(*conv.src[1], {1, 0});
  calls.call(MOEMESH_OP(causal_conv), options, std::array{calls.array(result, {2, 1, 0}), state}, x,
             weight, state);
}

}  // namespace

std::optional<Step> match_recurrence(const Tensor& node) {
  const RecurrentNode recurrent(node);
  if (!recurrent.is_known()) return std::nullopt;
  return Step{
      {&node}, std::bind_front(&RecurrentNode::translate_apart, recurrent), Step::Role::Recurrence};
}

std::optional<Step> fuse_recurrence(const Tensor& node, const Uses& uses) {
  const Tensor* op = is(&node, Op::Copy) ? node.src[0]->view_src : nullptr;
  const bool is_scan = is(op, Op::SsmScan);
  if (!is_scan && !is(op, Op::DeltaNet)) return std::nullopt;
  const RecurrentNode recurrent(*op);
  const auto reads_outputs = [&](const Uses::Use& use) {
    return use.reader == &node ||
           use.source->view_offs + ggml::nbytes(use.source) <= recurrent.output_bytes();
  };
  if (!recurrent.is_known() || recurrent.snapshots() != 1 ||
      node.src[0]->view_offs != recurrent.output_bytes() || !ggml::is_contiguous(node.src[0]) ||
      !std::ranges::all_of(uses.of(*op), reads_outputs)) {
    return std::nullopt;
  }
  const Tensor* gather = is_scan ? nullptr : whole_of(op->src[5]);
  const std::optional<States> states =
      is_scan ? states_in_cache(*op->src[0], *op->src[6], node, recurrent.state_size())
              : gathered_states(gather, node, recurrent.state_size());
  if (!states || std::ssize(states->destinations) != recurrent.sequences()) return std::nullopt;
  return Step{.results = {&node, op},
              .translate = std::bind_front(&RecurrentNode::translate, recurrent, *states),
              .role = Step::Role::Recurrence,
              .skipped = std::vector(is_scan ? 0 : 1, gather),
              .may_have_gaps = true};
}

std::optional<Step> match_convolution(const Tensor& node) {
  if (!is_convolution(&node)) return std::nullopt;
  return Step{{&node}, [&node](Calls& calls) {
                // Each channel's row has the state and then the tokens. The state is copied, since
                // it is no result.
                const Tensor& both = *node.src[0];
                const int64_t kept = node.src[1]->ne[0] - 1;
                moemesh_array part = array_of(both, {2, 1, 0});
                part.shape[2] = kept;
                const Calls::Array state = calls.scratch({node.ne[2], node.ne[0], kept});
                calls.call(MOEMESH_PLAIN_OP(copy), state, calls.array(both, part));
                part = array_of(both, {2, 0, 1});
                part.data = static_cast<char*>(part.data) + kept * both.nb[0];
                part.shape[1] -= kept;
                convolve(node, calls.array(both, part), state,
                         {.table = nullptr,
                          .offset = 0,
                          .rows = 0,
                          .sources = nullptr,
                          .destinations = rows_from(0, node.ne[2])},
                         node, calls);
              }};
}

std::optional<Step> fuse_convolution(const Tensor& node, const Uses& uses) {
  const Tensor* conv = is(&node, Op::Silu) ? node.src[0] : &node;
  if (!is_convolution(conv) || !is(conv->src[0], Op::Concat) || conv->src[0]->params[0] != 0)
    return std::nullopt;
  const Tensor& both = *conv->src[0];
  const Tensor& earlier = *both.src[0];
  const auto readers = uses.of(both);
  const auto store =
      std::ranges::find_if(readers, [](const Uses::Use& use) { return is(use.reader, Op::Copy); });
  if (store == readers.end() || earlier.ne[0] != conv->src[1]->ne[0] - 1) return std::nullopt;
  const Tensor& latest = *store->reader->src[0];
  const bool stores_latest = &latest == store->source && latest.ne == earlier.ne &&
                             latest.view_offs == conv->ne[1] * sizeof(float) &&
                             std::equal(latest.nb.begin(), latest.nb.begin() + 3, both.nb.begin());
  const Tensor* gather = whole_of(&earlier);
  const std::optional<States> states =
      gathered_states(gather, *store->reader, earlier.ne[0] * earlier.ne[1]);
  if (!stores_latest || !states) return std::nullopt;
  const auto translate = [&node, conv, &both, states = *states](Calls& calls) {
    const Calls::Array x = calls.array(*both.src[1], {2, 0, 1});
    const moemesh_array table =
        array_at(*states.table, 0, {states.rows, conv->ne[0], both.src[0]->ne[0]});
    convolve(*conv, x, calls.array(*states.table, table), states, node, calls);
  };
  Step step{.results = {&node, store->reader},
            .translate = translate,
            .skipped = {gather, &both},
            .may_have_gaps = true};
  if (conv != &node) step.skipped.push_back(conv);
  return step;
}

}  // namespace moemesh::llama
