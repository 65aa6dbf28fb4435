// What the operating system knows of this process's memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moemesh::llama {

/// Whether the range is a shared, read-only mapping. Nobody can then change it through us, and
/// release_pages() loses nothing.
bool is_mapped_file(const void* begin, size_t bytes);

/// Of all such mappings. llama.cpp maps every part of a split model before it hands over the first.
int64_t mapped_file_bytes();

/// Takes a mapped file's pages out of the process. They come back when they are read.
void release_pages(const void* begin, size_t bytes);

/// Starts reading a mapped file's pages from the disk, and does not wait.
void request_pages(const void* begin, size_t bytes);

/// How often the process has had to wait for the disk to map a page.
int64_t major_faults();

}  // namespace moemesh::llama
