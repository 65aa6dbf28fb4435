// Experts that rank 0 spreads over the ranks that it leads.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "moemesh/model_plan.h"
#include "moemesh/placement.h"

namespace moemesh::layer {

/// Joins the other ranks as their leader, and returns how many ranks there are.
int lead();

/// What the other ranks do, until rank 0 exits.
void follow();

/// One stack, of which each rank holds a packed piece for as long as this lives.
class Spread {
 public:
  /// Reserves the pieces, for write() to fill.
  Spread(const Tensor& outline, const ModelPlan& plan, const Placements& placements);
  ~Spread();
  Spread(const Spread&) = delete;
  Spread& operator=(const Spread&) = delete;

  /// What the ops take, by api::led.
  [[nodiscard]] const Tensor& tensor() const { return tensor_; }

  /// Any range of the whole stack's original bytes.
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  void read(int64_t offset, std::span<std::byte> bytes) const;

  /// Gives each rank a copy of bytes that will not change, unless it has one. Calls then send
  /// nothing for an array that lies in them.
  void keep(std::span<const std::byte> bytes);

 private:
  void release() noexcept;

  Tensor tensor_;
  std::vector<uint64_t> numbers_;  // of the stack, and then of the copies
};

struct SpreadExperts {
  std::shared_ptr<Spread> gate, up, down;
};

/// Plans for the memory that the ranks have now; `options.memory` is not read.
std::pair<ModelPlan, std::vector<SpreadExperts>> spread_experts(const ModelOutline& model,
                                                                ModelPlanOptions options);

}  // namespace moemesh::layer
