#include "cpu/gemm/linear.h"

#include <vector>

#include "core/products_kernel.h"
#include "cpu/gemm/prepared.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {
namespace {

Tensor with_rows_of(const Tensor& x, const Tensor& out) {
  Dims shape = out.shape();
  shape.back() = x.size(-1);
  return x.broadcast_to(shape);
}

/// The tokens are the rows of all the leading dims. An item is those that share a matrix. Several
/// weights count as one matrix, with the padded rows of each below those of the one before.
class Linear {
 public:
  /// With several weights, each is one matrix.
  Linear(Plan& plan, const Tensor& x, std::span<const Tensor> weights, std::span<const Tensor> outs,
         bool as_stored)
      : inputs_(with_rows_of(x, outs[0])),
        as_stored_(as_stored),
        batch_(outs[0].shape().begin(), outs[0].shape().end() - 2),
        items_(weights[0].ndim() == 2 ? 1 : checked_numel(batch_)),
        item_tokens_(outs[0].numel() / outs[0].size(-1) / items_),
        shape_{0, inputs_.cols(),
               as_stored ? transposed_row_unit(weights[0].storage()) : kPanelRows} {
    for (size_t index = 0; index < weights.size(); ++index) {
      add_weight(weights[index], outs[index], x.dtype(), plan.arithmetic());
    }
    int64_t token_bytes = 0;
    for (const Weight& weight : weights_) {
      if (&weight == &weights_[weight.prepared_by]) token_bytes += weight.prepared.stride;
    }
    const int64_t part = tokens_per_round(item_tokens_, token_bytes);
    const int64_t round_items = tokens_per_round(items_, part * token_bytes);
    for (Weight& weight : weights_) {
      const Weight& owner = weights_[weight.prepared_by];
      if (&weight == &owner) weight.prepared.reserve(plan, round_items * part);
      weight.prepared.data = owner.prepared.data;
    }
    for (int64_t item = 0; item < items_; item += round_items) {
      for (int64_t first = 0; first < item_tokens_; first += part) {
        plan_round(plan, {item, std::min(item + round_items, items_)},
                   {first, std::min(first + part, item_tokens_)});
      }
    }
  }

 private:
  struct Weight {
    Tensor tensor;
    FloatRows outputs;
    Range rows;  // among all
    PreparedRows prepared;
    size_t prepared_by;  // the first weight whose kernel reads the same form

    /// Those of `all` that are its own, counted from its first.
    [[nodiscard]] Range own(Range all) const {
      return {std::max(all.begin, rows.begin) - rows.begin,
              std::min(all.end, rows.end) - rows.begin};
    }
  };

  void add_weight(const Tensor& tensor, const Tensor& out, DType x_dtype, Arithmetic arithmetic) {
    const GemmKernel& kernel =
        (as_stored_ ? select_transposed_gemm : select_gemm)(tensor.storage(), x_dtype, arithmetic);
    const auto alike = std::ranges::find_if(weights_, [&](const Weight& earlier) {
      return earlier.prepared.kernel.input.prepare == kernel.input.prepare;
    });
    const auto prepared_by = static_cast<size_t>(alike - weights_.begin());
    const Range rows{shape_.rows, shape_.rows + round_up(out.size(-1), shape_.row_unit)};
    weights_.push_back(
        {tensor, FloatRows(out), rows, {kernel, inputs_.cols(), arithmetic}, prepared_by});
    shape_.rows = rows.end;
    if (is_float(tensor.dtype())) shape_.weight_bytes = format_of(tensor.dtype()).block_bytes;
  }

  /// Either there is one item, or `part` is all of each one's tokens.
  void plan_round(Plan& plan, Range items, Range part) const {
    const int64_t first = items.begin * item_tokens_ + part.begin;
    const int64_t tokens = items.size() * part.size();
    plan.chunks(tokens, inputs_.cols(), [this, first](Range rows, Scratch& scratch) {
      for (const Weight& weight : weights_) {
        if (&weight == &weights_[weight.prepared_by])
          weight.prepared.fill(scratch, rows, inputs_, first);
      }
    });

    // The items are alike, so one's tasks serve all.
    auto& batches = plan.keep<std::vector<Batch>>(most_batches(1, part.size()));
    batches.resize(add_batches(batches.data(), 0, {0, part.size()}) - batches.data());
    auto& tasks = plan.keep<std::vector<Task>>(shape_.most_tasks(std::ssize(batches)));
    const auto threads = static_cast<int>(ceil_div(plan.threads(), items.size()));
    tasks.resize(cut_tasks(batches, shape_, threads, tasks.data()));
    tasks.shrink_to_fit();

    const bool are_brief =
        is_brief(items.size() * std::ssize(batches), tokens, shape_.rows * padded(shape_.depth));
    const auto run = [this, &batches, &tasks, items, part, first](int64_t index, Worker& worker) {
      const int64_t item = items.size() == 1 ? 0 : index / std::ssize(tasks);
      const Task& task = tasks[index - item * std::ssize(tasks)];
      const int64_t start = item * part.size();
      for (const Weight& weight : weights_) {
        if (weight.own(task.rows).size() <= 0) continue;
        weight.prepared.multiply_into(
            worker.scratch(), matrix_of(weight.tensor, items.begin + item), weight.own(task.rows),
            batches[task.batch].tokens, [start](int64_t place) { return start + place; },
            weight.outputs, [start, first](int64_t place) { return first + start + place; });
      }
    };
    const auto weights_of = [this, &tasks, items](int64_t index) {
      const Range rows = tasks[index % std::ssize(tasks)].rows;
      const Weight& weight = *std::ranges::find_if(
          weights_, [&](const Weight& each) { return each.rows.end > rows.begin; });
      return matrix_of(weight.tensor, items.begin + index / std::ssize(tasks))
          .first_run(weight.own(rows));
    };
    plan.stage({items.size() * std::ssize(tasks), are_brief}, run, weights_of);
  }

  [[nodiscard]] Matrix matrix_of(const Tensor& weight, int64_t item) const {
    Dims index(weight.shape().begin(), weight.shape().end() - 2);
    for (size_t back = 1; back <= index.size(); ++back) {
      const int64_t size = batch_[batch_.size() - back];
      index[index.size() - back] = index[index.size() - back] == 1 ? 0 : item % size;
      item /= size;
    }
    const Matrix stored(weight, {index.begin(), index.end()});
    return as_stored_ ? stored.transposed() : stored;
  }

  FloatRows inputs_;
  bool as_stored_;
  Dims batch_;
  int64_t items_;
  int64_t item_tokens_;
  ProductShape shape_;
  std::vector<Weight> weights_;
};

void plan_products(Plan& plan, const Tensor& x, std::span<const Tensor> weights,
                   std::span<const Tensor> outs) {
  plan.keep<Linear>(plan, x, weights, outs, false);
}

const RegisterKernel<kernel::Products> kProducts({.plan = plan_products});

}  // namespace

void plan_linear(Plan& plan, const Tensor& x, const Tensor& weight, const Tensor& out,
                 bool as_stored) {
  if (out.numel() == 0) return;
  const Plan::Frame frame(plan);
  plan.keep<Linear>(plan, x, std::span(&weight, 1), std::span(&out, 1), as_stored);
}

}  // namespace moemesh::cpu
