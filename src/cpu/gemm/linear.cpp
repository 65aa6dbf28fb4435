#include "cpu/gemm/linear.h"

#include <vector>

#include "cpu/gemm/prepared.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {
namespace {

Tensor with_rows_of(const Tensor& x, const Tensor& out) {
  Dims shape = out.shape();
  shape.back() = x.size(-1);
  return x.broadcast_to(shape);
}

/// The tokens are the rows of all the leading dims. An item is those that share a matrix.
class Linear {
 public:
  Linear(Plan& plan, const Tensor& x, Tensor weight, const Tensor& out, bool as_stored)
      : inputs_(with_rows_of(x, out)),
        outputs_(out),
        weight_(std::move(weight)),
        as_stored_(as_stored),
        batch_(out.shape().begin(), out.shape().end() - 2),
        items_(weight_.ndim() == 2 ? 1 : checked_numel(batch_)),
        item_tokens_(out.numel() / out.size(-1) / items_),
        prepared_((as_stored ? select_transposed_gemm : select_gemm)(weight_.storage(), x.dtype(),
                                                                     plan.arithmetic()),
                  inputs_.cols(), plan.arithmetic()) {
    const int64_t part = tokens_per_round(item_tokens_, prepared_.stride);
    const int64_t round_items = tokens_per_round(items_, part * prepared_.stride);
    prepared_.reserve(plan, round_items * part);
    for (int64_t item = 0; item < items_; item += round_items) {
      for (int64_t first = 0; first < item_tokens_; first += part) {
        plan_round(plan, {item, std::min(item + round_items, items_)},
                   {first, std::min(first + part, item_tokens_)});
      }
    }
  }

 private:
  /// Either there is one item, or `part` is all of each one's tokens.
  void plan_round(Plan& plan, Range items, Range part) const {
    const int64_t first = items.begin * item_tokens_ + part.begin;
    const int64_t tokens = items.size() * part.size();
    plan.chunks(tokens, inputs_.cols(), [this, first](Range rows, Scratch& scratch) {
      prepared_.fill(scratch, rows, inputs_, first);
    });

    // The items are alike, so one's tasks serve all.
    auto& batches = plan.keep<std::vector<Batch>>(most_batches(1, part.size()));
    batches.resize(add_batches(batches.data(), 0, {0, part.size()}) - batches.data());
    const ProductShape shape{outputs_.cols(), inputs_.cols(),
                             as_stored_ ? transposed_row_unit(weight_.storage()) : kPanelRows};
    auto& tasks = plan.keep<std::vector<Task>>(shape.most_tasks(std::ssize(batches)));
    const auto threads = static_cast<int>(ceil_div(plan.threads(), items.size()));
    tasks.resize(cut_tasks(batches, shape, threads, tasks.data()));
    tasks.shrink_to_fit();

    const bool are_brief = is_brief(items.size() * std::ssize(batches), tokens,
                                    padded(shape.rows) * padded(shape.depth));
    const auto run = [this, &batches, &tasks, items, part, first](int64_t index, Worker& worker) {
      const int64_t item = items.size() == 1 ? 0 : index / std::ssize(tasks);
      const Task& task = tasks[index - item * std::ssize(tasks)];
      const int64_t start = item * part.size();
      prepared_.multiply_into(
          worker.scratch(), matrix_of(items.begin + item), task.rows, batches[task.batch].tokens,
          [start](int64_t place) { return start + place; }, outputs_,
          [start, first](int64_t place) { return first + start + place; });
    };
    plan.stage({items.size() * std::ssize(tasks), are_brief}, run);
  }

  [[nodiscard]] Matrix matrix_of(int64_t item) const {
    Dims index(weight_.shape().begin(), weight_.shape().end() - 2);
    for (size_t back = 1; back <= index.size(); ++back) {
      const int64_t size = batch_[batch_.size() - back];
      index[index.size() - back] = index[index.size() - back] == 1 ? 0 : item % size;
      item /= size;
    }
    const Matrix stored(weight_, {index.begin(), index.end()});
    return as_stored_ ? stored.transposed() : stored;
  }

  FloatRows inputs_;
  FloatRows outputs_;
  Tensor weight_;
  bool as_stored_;
  Dims batch_;
  int64_t items_;
  int64_t item_tokens_;
  PreparedRows prepared_;
};

}  // namespace

void plan_linear(Plan& plan, const Tensor& x, const Tensor& weight, const Tensor& out,
                 bool as_stored) {
  if (out.numel() == 0) return;
  const Plan::Frame frame(plan);
  plan.keep<Linear>(plan, x, weight, out, as_stored);
}

}  // namespace moemesh::cpu
