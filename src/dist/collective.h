// The one way in which ranks exchange data.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dist/step.h"
#include "dist/world.h"
#include "moemesh/tensor.h"

namespace moemesh::dist {

/// What a rank is doing. Ranks that meet with different fingerprints throw.
struct Purpose {
  std::string_view op;
  std::string detail;  ///< For the error message.
  uint64_t fingerprint = 0;
};

/// Contiguous data, on its way to or from a rank.
struct Parcel {
  int peer;
  Tensor data;
};

/// One collective, inside in_step(). It opens with a header from each rank to each other, whatever
/// data they have, so no rank can skip it or take it for another. Payloads then go straight to
/// where they belong.
class Collective {
 public:
  /// `group` lists the ranks that meet, this one included, and `counts` what to tell each.
  Collective(const Purpose& purpose, std::vector<int> group, const Shape& counts = {});
  ~Collective();  // NOLINT(bugprone-exception-escape): only if a short text cannot be allocated
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;

  /// What each member of the group told this rank.
  [[nodiscard]] const Shape& counts() const { return counts_; }

  /// Returns the bytes sent, which the trace books under `name`; repeats make one entry.
  int64_t transfer(std::string_view name, const std::vector<Parcel>& sends,
                   const std::vector<Parcel>& receives);

 private:
  std::string_view op_;
  World& world_;
  std::vector<int> group_;
  std::optional<World::Turn> turn_;  // A rank that is alone needs none.
  int exceptions_before_;
  Shape counts_;
  std::string_view last_name_;
};

/// A collective without data. If a member failed on its way here, all throw.
inline void meet(const Purpose& purpose, const std::vector<int>& group) {
  const Collective meeting(purpose, group);
}

}  // namespace moemesh::dist
