# moemesh_add_kernels(<file> <flag>...) builds one instruction set's file, and no other, with its
# flags. Kernels are optimised in every build type: unoptimised, they are too slow to test.
function(moemesh_add_kernels file)
  target_sources(moemesh_kernels PRIVATE ${file})
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "-O2;${ARGN}")
endfunction()

# moemesh_add_later_kernels(<file> <its table> <the CPU flag that it needs> <flag>...) is the same,
# but a sanitizer's build runs only here, so it gets an empty table for a set that this CPU lacks.
function(moemesh_add_later_kernels file table cpu_flag)
  if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
    file(STRINGS /proc/cpuinfo cpu_flags REGEX "^flags" LIMIT_COUNT 1)
    if(NOT "${cpu_flags} " MATCHES " ${cpu_flag} " AND MOEMESH_BUILD_TESTS)
      set(file ${CMAKE_CURRENT_BINARY_DIR}/${table}.cpp)
      file(CONFIGURE OUTPUT ${file} CONTENT [[
#include "cpu/gemm/kernels/sequence_contract.h"
#include "cpu/gemm/kernels/sets.h"
decltype(moemesh::cpu::${table}) moemesh::cpu::${table}{};
]])
    endif()
  endif()
  moemesh_add_kernels(${file} ${ARGN})
endfunction()

moemesh_add_room(kernels)
set_target_properties(moemesh_kernels PROPERTIES UNITY_BUILD OFF)
# GCC 12 takes the undefined vectors in its own AVX-512 header for uninitialised ones.
target_compile_options(moemesh_kernels PRIVATE
  $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)

moemesh_add_kernels(generic/generic.cpp)
moemesh_add_kernels(generic/sequence.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  moemesh_add_kernels(avx2/avx2.cpp ${avx2})
  moemesh_add_kernels(avx2/sequence.cpp ${avx2})
  # Races are the same in every set. So ThreadSanitizer's tests stop at AVX2, and the later sets,
  # which take most of the compiler's time, are not optimised for it.
  if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
    list(APPEND avx2 -O0)
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl)
  set(vnni ${avx512} -mavx512vnni)
  set(amx ${vnni} -mamx-tile -mamx-int8 -mamx-bf16)
  moemesh_add_later_kernels(avx2/avx_vnni.cpp kAvxVnniKernels avx_vnni ${avx2} -mavxvnni)
  moemesh_add_later_kernels(avx2/sequence_vnni.cpp kAvxVnniSequence avx_vnni ${avx2} -mavxvnni)
  moemesh_add_later_kernels(avx512/avx512.cpp kAvx512Kernels avx512bw ${avx512})
  moemesh_add_later_kernels(avx512/sequence.cpp kAvx512Sequence avx512bw ${avx512})
  moemesh_add_later_kernels(avx512/sequence_vnni.cpp kAvx512VnniSequence avx512_vnni ${vnni})
  moemesh_add_later_kernels(avx512/avx512_vnni.cpp kAvx512VnniKernels avx512_vnni ${vnni})
  moemesh_add_later_kernels(avx512/avx512_bf16.cpp kAvx512Bf16Kernels avx512_bf16 ${avx512} -mavx512bf16)
  moemesh_add_later_kernels(avx512/avx512_gather.cpp kAvx512GatherKernels avx512_fp16 ${vnni})
  moemesh_add_later_kernels(amx/amx.cpp kAmxKernels amx_tile ${amx})
  moemesh_add_later_kernels(amx/sequence.cpp kAmxSequence amx_tile ${amx})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's scheduling before register allocation hoists loads until the sums spill.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  moemesh_add_kernels(neon/neon.cpp ${neon})
  moemesh_add_kernels(neon/sequence.cpp ${neon})
  moemesh_add_kernels(neon/neon_dot.cpp ${neon} -march=armv8.2-a+dotprod)
  moemesh_add_kernels(neon/neon_i8mm.cpp ${neon} -march=armv8.2-a+dotprod+i8mm)
endif()
