// Memory of rank 0's caller that the slices hold in its place.
#pragma once

#include <functional>
#include <span>

#include "lead/cuts.h"
#include "lead/job.h"
#include "moemesh/roles.h"

namespace moemesh::lead {

struct SpreadOptions {
  moemesh_role role = MOEMESH_ROLE_AS_NEEDED;
  Layout layout = Layout::Strided;  ///< Of the pieces of weights.
  bool whole_experts = false;
  bool is_locked = false;  ///< Of rank 0's pieces.
  /// While the values are away, the caller's own memory is not read. They come back to it if a
  /// program cannot be cut along a state.
  std::function<void(bool is_away)> on_move = [](bool) {};
};

/// While it lives, programs know an argument that lies in it by the address. The first of them to
/// use it says where its pieces go.
class Spread {
 public:
  struct Piece : Share {
    uint64_t number;
    Tensor tensor;  ///< On rank 0.
  };

  /// `memory` is row-major. Without data it gets an address that no process can map.
  Spread(std::shared_ptr<Job> job, const Tensor& memory, SpreadOptions options);
  ~Spread();
  Spread(const Spread&) = delete;
  Spread& operator=(const Spread&) = delete;

  /// Weights as they were given, and anything else as rows of bytes.
  [[nodiscard]] const Tensor& whole() const { return whole_; }
  [[nodiscard]] const SpreadOptions& options() const { return options_; }
  [[nodiscard]] bool holds_weights() const { return options_.role <= MOEMESH_ROLE_AS_NEEDED; }
  [[nodiscard]] Storage piece_storage() const { return whole_.storage().in(options_.layout); }
  [[nodiscard]] const std::vector<Piece>& pieces() const { return pieces_; }
  /// No other Spread has had it, nor this one with other pieces.
  [[nodiscard]] uint64_t version() const { return version_; }

  /// Moves the values there, from wherever they are. The shares must cover them.
  void place(const std::vector<Share>& shares);
  /// Puts the values back in the caller's memory, for good.
  void fix();

  /// Any range of the row-major bytes.
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  void read(int64_t offset, std::span<std::byte> bytes) const;

 private:
  void require_inside(std::string_view function, int64_t offset, int64_t count) const;
  void reserve(const std::vector<Share>& shares);
  void write_to(const Piece& piece, int64_t offset, std::span<const std::byte> bytes,
                bool is_fresh) const;
  void release() noexcept;

  std::shared_ptr<Job> job_;
  Tensor whole_;
  SpreadOptions options_;
  bool has_source_;
  std::vector<Piece> pieces_;
  uint64_t version_ = 0;
};

}  // namespace moemesh::lead
