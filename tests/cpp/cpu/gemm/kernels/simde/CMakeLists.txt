# Builds kernel files a second time, for AVX2, with this folder's <immintrin.h> before the compiler's.
file(STRINGS /proc/cpuinfo cpu_flags REGEX "^flags" LIMIT_COUNT 1)
add_library(simde_kernels OBJECT emulated_sets.cpp)
set_target_properties(simde_kernels PROPERTIES UNITY_BUILD OFF)
target_link_libraries(simde_kernels PRIVATE moemesh_internal)
target_link_libraries(test_kernels PRIVATE simde_kernels)
target_compile_definitions(test_kernels PRIVATE MOEMESH_SIMDE)

# emulate(<file> <its KernelSet> <the CPU flag that it needs>)
function(emulate file kernel_set flag)
  if(MOEMESH_SIMDE STREQUAL "MISSING" AND "${cpu_flags} " MATCHES " ${flag} ")
    return()
  endif()
  find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h REQUIRED)
  set(source ${PROJECT_SOURCE_DIR}/src/cpu/gemm/kernels/${file})
  target_sources(simde_kernels PRIVATE ${source})
  target_include_directories(simde_kernels SYSTEM PRIVATE
    ${CMAKE_CURRENT_SOURCE_DIR} ${SIMDE_INCLUDE_DIR})
  target_compile_definitions(simde_kernels PRIVATE ${kernel_set}=${kernel_set}Emulated)
  # Unrolled and inlined, the emulation takes minutes to compile.
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "-O0;-mavx2;-mfma;-mf16c")
endfunction()

emulate(avx2/avx_vnni.cpp kAvxVnniKernels avx_vnni)
emulate(avx512/avx512.cpp kAvx512Kernels avx512bw)
emulate(avx512/avx512_vnni.cpp kAvx512VnniKernels avx512_vnni)
emulate(avx512/avx512_bf16.cpp kAvx512Bf16Kernels avx512_bf16)
emulate(avx512/avx512_gather.cpp kAvx512GatherKernels avx512_fp16)
