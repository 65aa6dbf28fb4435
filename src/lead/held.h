// What a rank holds for its leader.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "api/schedule.h"

namespace moemesh::lead {

struct Held : Resource {
  struct Program {
    std::vector<const Tensor*> pieces;
    std::unique_ptr<api::Schedule> schedule;
  };

  std::map<uint64_t, Tensor> pieces;
  std::map<uint64_t, Program> programs;
};

/// Zeros, in the memory of one of this process's slices. Freeing it gives the pages back.
Tensor make_piece(int slice, const Dims& shape, const Storage& storage);

/// By offsets into its row-major bytes.
void write_piece(const Tensor& piece, int64_t offset, std::span<const std::byte> bytes);
void read_piece(const Tensor& piece, int64_t offset, std::span<std::byte> bytes);

/// Runs one rank's part of a program. Even if it fails, it makes all the exchanges.
void run_part(api::Schedule& schedule, std::span<const Tensor* const> leaves, dist::Link* link);

}  // namespace moemesh::lead
