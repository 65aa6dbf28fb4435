// One instruction of the vector unit: reads its operands into lanes and writes lanes back.
#pragma once

#include <initializer_list>

#include "emulator/core.h"

namespace ascend_sim {

// Padding is legitimately computed on, so being undefined is a taint that lanes pass on. It becomes
// a fault where it would reach a store, the scalar unit, a comparison, a reduction or a sort.
struct Lane {
  uint32_t bits;
  bool undefined;
};

using Lanes = std::vector<Lane>;

inline Extent dense(int64_t count) { return {true, count, 1}; }

class VectorInstruction {
 public:
  // `cycles` are for each 256 bytes of its widest operand, by the vendor's table of peak rates.
  explicit VectorInstruction(Site site, int cycles = 1)
      : core_(vector_core(site)), instruction_(core_.issue(Pipe::kVector, site)), cycles_(cycles) {}

  Core& core() const { return core_; }
  void require_type(Type type, std::initializer_list<Type> supported) const;

  // `in_place` is the target that this source may be, if it is so exactly.
  Lanes read(const Operand& source, Extent extent, const Operand* in_place = nullptr,
             uint64_t alignment = kBlock);
  Lanes read_defined(const Operand& source, Extent extent, uint64_t alignment = kBlock);
  void write(const Operand& target, Extent extent, const Lanes& lanes, uint64_t alignment = kBlock);

 private:
  template <typename Visit>
  void for_each_run(const Operand& operand, Extent extent, Access access, uint64_t alignment,
                    Visit visit);

  Core& core_;
  Instruction instruction_;
  int cycles_;
  uint64_t repeats_ = 0;
};

}  // namespace ascend_sim
