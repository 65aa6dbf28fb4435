// Read-only mappings of files, which keep their bytes when the file is overwritten or cut.
//
// A read lease holds back whoever opens the file for writing, until the mapping has moved to a
// nameless copy. The system grants none on another user's file, on one that is open for writing, or
// on some network file systems. Such a mapping is exposed: what was cut off reads as zeros, and
// whatever has read from it must then ask require_unchanged().
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>

#include "moemesh/tensor.h"

namespace moemesh {

/// Maps the whole of an open file, whose deleter is an UnmapFile. Null, with errno, if that fails.
/// `name` is for messages, and a copy goes into `folder` if it can.
std::shared_ptr<const void> map_guarded(int descriptor, const std::string& name,
                                        const std::filesystem::path& folder);

/// Whether `owner` is a mapping that a write to its file would reach.
bool is_exposed(const std::shared_ptr<const void>& owner);

/// Throws a FileError if these are mapped, and may no longer hold the bytes that they were mapped
/// with. Call it after reading them.
void require_unchanged(const std::shared_ptr<const void>& owner);
void require_unchanged(const Tensor& tensor);

}  // namespace moemesh
