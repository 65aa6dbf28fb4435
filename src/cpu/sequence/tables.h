// Tables whose rows an op replaces: caches, and recurrent states.
#pragma once

#include "cpu/sequence/indices.h"
#include "moemesh/op_options.h"
#include "workers/kernels.h"

namespace moemesh::cpu {

/// Adds a stage that copies the table to `out`, unless that is the table itself.
void plan_table_copy(Plan& plan, const Tensor& table, const Tensor& out);

/// Which rows of a recurrent op's state its sequences read and write.
class StatePlaces {
 public:
  /// Adds the stages that check the rows, and make `out` a copy of `state`.
  StatePlaces(Plan& plan, const Tensor& state, const StateRows& rows, int64_t sequences,
              const Tensor& out);

  [[nodiscard]] int64_t source(int64_t sequence) const {
    return sources_.present() ? sources_.at(0, sequence) : sequence;
  }
  [[nodiscard]] int64_t snapshots() const { return snapshots_; }
  /// The row for the state `back` tokens before the end, or -1.
  [[nodiscard]] int64_t target(int64_t back, int64_t sequence) const {
    return targets_.present() ? targets_.at(back, sequence) : source(sequence);
  }
  /// Whether a sequence writes a row that a later one starts from. All must then be read first.
  [[nodiscard]] bool cross() const { return *cross_.get(); }

 private:
  void check(int64_t sequences, int64_t rows) const;

  Indices sources_;
  Indices targets_;
  int64_t snapshots_;
  Address<bool> cross_;
  Address<int64_t> writers_;
};

}  // namespace moemesh::cpu
