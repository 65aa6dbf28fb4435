// What the environment asks of us. The launcher turns its options into these variables.
#pragma once

namespace moemesh::llama {

enum class Packing { Auto, Off, Compact, Fast };

/// MOEMESH_PACK. Throws for an unknown value.
Packing packing();

/// MOEMESH_PLAN.
const char* plan_name();

/// If MOEMESH_LLAMA_TRACE names a file, records the library's calls and writes them there at exit.
void start_trace();

bool is_tracing();

}  // namespace moemesh::llama
