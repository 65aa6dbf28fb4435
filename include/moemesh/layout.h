#pragma once

#include <cstdint>

namespace moemesh {

enum class Layout : uint8_t {
  Strided,  ///< As the caller or the file holds it.
  Packed,   ///< By pack(), in the format's own size.
  Fast,     ///< Packed too, but without the format's codebook, which takes more memory.
};

}  // namespace moemesh
