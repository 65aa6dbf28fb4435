// Tensors that name a numbered buffer instead of an address. Programs are recorded and planned on
// them, and a run then only tells each buffer's slot where its memory is.
#pragma once

#include <cstddef>
#include <cstdint>

#include "moemesh/tensor.h"

namespace moemesh {

struct Slot {
  std::byte* address = nullptr;  ///< Null outside a run, so that no plan can read data.
  int32_t buffer = -1;
};

/// A place in a slot's buffer, which a plan keeps for its tasks.
template <class T = std::byte>
struct Address {
  const Slot* slot = nullptr;
  int64_t offset = 0;  ///< in bytes

  [[nodiscard]] T* get() const { return reinterpret_cast<T*>(slot->address + offset); }
  T& operator[](int64_t index) const { return get()[index]; }
  Address operator+(int64_t count) const {
    return {slot, offset + count * static_cast<int64_t>(sizeof(T))};
  }
};

struct Indirect {
  /// The same strided view, with its first value at `address`.
  static Tensor at(Address<> address, Tensor view) {
    auto& memory = std::get<Tensor::Memory>(view.place_);
    memory.data = nullptr;
    memory.slot = address.slot;
    memory.offset = address.offset;
    return view;
  }

  /// Without a slot for anything but an indirect, strided view.
  static Address<> address_of(const Tensor& tensor) {
    const auto* memory = std::get_if<Tensor::Memory>(&tensor.place_);
    return memory != nullptr ? Address<>{memory->slot, memory->offset} : Address<>{};
  }
};

}  // namespace moemesh
