# Sets `variants` to the targets of ggml's CPU kernels that are shipped. ggml loads the best that
# the processor can run. Its AMX variant is left out: that crashes if GCC 12 built it, and aborts
# on deepseek4.
option(MOEMESH_ONLY_THIS_CPU "Build only the variant that this processor would load" OFF)

# Each with the flag of /proc/cpuinfo that those before it do not need.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(known x64=sse2 haswell=avx2 skylakex=avx512vl icelake=avx512vbmi zen4=avx512_bf16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  set(known armv8.0_1=asimd armv8.2_2=asimddp armv8.2_3=sve armv8.6_1=svei8mm)
else()
  message(FATAL_ERROR "This llama.cpp is only for x86-64 and aarch64")
endif()

file(STRINGS /proc/cpuinfo flags REGEX "^(flags|Features)" LIMIT_COUNT 1)
foreach(row ${known})
  string(REGEX MATCH "(.*)=(.*)" _ ${row})
  set(variant ggml-cpu-${CMAKE_MATCH_1})
  if(NOT MOEMESH_ONLY_THIS_CPU)
    list(APPEND variants ${variant})
  elseif("${flags} " MATCHES " ${CMAKE_MATCH_2} ")
    set(variants ${variant})
  else()
    break()
  endif()
endforeach()
