#pragma once

#include <functional>
#include <memory>
#include <span>
#include <unordered_map>

#include "api/bindings.h"
#include "api/recorder.h"
#include "api/schedule.h"

namespace moemesh::api {

/// One call's use of its context: the schedules that it has kept, its memory and its threads.
class Session {
 public:
  Session();

  [[nodiscard]] const Settings& settings() const { return settings_; }

  [[nodiscard]] size_t kept_schedules() const { return kept().entries.size(); }

  /// Runs the program of one op. Outputs that are no tensor come back in `results`.
  void run_op(const OpType& op, Arguments arguments, std::span<Tensor> results);
  /// The same for its kernel alone, from inside another program's run.
  void run_kernel(const OpType& op, Arguments arguments, Arithmetic arithmetic);

  /// Empty, for the caller to add a recorded program's arguments.
  [[nodiscard]] Bindings& fresh_bindings();
  /// Runs that program on them. No other has its `serial` number.
  void run_recorded(const Recorded& recorded, int64_t serial, std::span<Tensor> results);
  /// Only plans it, and grows the arena.
  void prepare_recorded(const Recorded& recorded, int64_t serial);

 private:
  struct Entry {
    Entry(Recorded of, std::span<const program::Alias> aliases, int threads)
        : recorded(std::move(of)), schedule(recorded.program, aliases, threads) {}

    Recorded recorded;  // without constants that a caller owns
    Schedule schedule;
    uint64_t last_use = 0;
  };
  struct KeyHash {
    size_t operator()(const std::vector<int64_t>& key) const;
  };
  struct Kept : Resource {
    std::unordered_map<std::vector<int64_t>, std::shared_ptr<Entry>, KeyHash> entries;
    int64_t weight = 0;
    uint64_t uses = 0;
    Bindings bindings;
    std::vector<int> written;
    workers::Crew inner_crew;  // The outer run's arena is in use while a kernel runs inside it.
  };

  [[nodiscard]] Kept& kept() const { return lease_.as<Kept>(); }
  void bind_op(const OpType& op, Arguments arguments, Arithmetic arithmetic, bool is_kernel);
  template <class Record>
  std::shared_ptr<Entry> entry_for_bindings(const Record& record);
  std::shared_ptr<Entry> entry_for_recorded(const Recorded& recorded, int64_t serial);
  void make_room(int64_t weight) const;

  Settings settings_;
  Lease lease_;
};

/// The program of one call, whose arguments are the call's tensors.
Recorded record_op(const OpType& op, Arguments arguments);

/// Has the ranks check that a Partial value's kept sum is still that of its terms.
void refresh_kept_sum(std::string_view op, std::string_view argument, const Tensor& tensor);

}  // namespace moemesh::api
