cmake_minimum_required(VERSION 3.21)
project(moemesh_llama_cpp LANGUAGES C CXX)

include(Source.cmake)
include(Variants.cmake)

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# A wheel has no symbolic links, and its files lie side by side wherever it is installed.
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)
set(CMAKE_INSTALL_RPATH $ORIGIN)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
add_compile_options(-ffile-prefix-map=${llama_source}/=)

foreach(option BUILD_SHARED_LIBS GGML_BACKEND_DL GGML_CPU_ALL_VARIANTS GGML_RPC LLAMA_BUILD_COMMON
               LLAMA_BUILD_SERVER LLAMA_BUILD_TESTS LLAMA_BUILD_TOOLS)
  set(${option} ON)
endforeach()
# Neither OpenMP nor OpenSSL is on every system, and the prebuilt chat page is not pinned.
foreach(option GGML_CCACHE GGML_NATIVE GGML_OPENMP LLAMA_ALL_WARNINGS LLAMA_OPENSSL
               LLAMA_USE_PREBUILT_UI)
  set(${option} OFF)
endforeach()
option(LLAMA_BUILD_UI "Build the chat page, if npm can" ON)
if(LLAMA_BUILD_UI)
  # Without its registry, npm would retry for minutes.
  execute_process(COMMAND npm view svelte name --fetch-retries=0 TIMEOUT 30
                  RESULT_VARIABLE npm_status OUTPUT_QUIET ERROR_QUIET)
  if(NOT npm_status EQUAL 0)
    set(LLAMA_BUILD_UI OFF)
  endif()
endif()

# ggml would build all its variants and back ends with every program.
function(add_dependencies target)
  if(NOT target STREQUAL "ggml" OR ARGV1 IN_LIST variants)
    _add_dependencies(${ARGV})
  endif()
endfunction()

add_subdirectory(${llama_source} llama.cpp EXCLUDE_FROM_ALL)
include(QuickBuild.cmake)

add_executable(moemesh-timer timer.cpp)
target_compile_features(moemesh-timer PRIVATE cxx_std_20)
target_compile_options(moemesh-timer PRIVATE -O1 -Wno-deprecated-declarations)
target_link_libraries(moemesh-timer PRIVATE llama)

set(programs llama-bench llama-quantize llama-server moemesh-timer)
add_custom_target(bundle DEPENDS ${programs})
set_target_properties(ggml llama mtmd PROPERTIES PUBLIC_HEADER "" PRIVATE_HEADER "")
install(TARGETS ${programs} ${variants} ggml ggml-base llama llama-bench-impl llama-common
                llama-quantize-impl llama-server-impl mtmd
        DESTINATION bin COMPONENT bundle)
install(FILES ${PROJECT_BINARY_DIR}/ui/apps/chat/dist/build.json RENAME has-chat-page OPTIONAL
        DESTINATION bin COMPONENT bundle)
include(Licences.cmake)

# What moemesh's tests run beside the bundle's own programs. llama.cpp leaves this one out, since it
# calls the CPU's kernels directly.
add_executable(llama-export-lora EXCLUDE_FROM_ALL ${llama_source}/tools/export-lora/export-lora.cpp)
list(GET variants 0 plainest)
target_compile_options(llama-export-lora PRIVATE -O0)
target_link_libraries(llama-export-lora PRIVATE llama-common llama -L${CMAKE_RUNTIME_OUTPUT_DIRECTORY} -l${plainest})
add_dependencies(llama-export-lora ${plainest})
add_custom_target(test_programs DEPENDS bundle ggml-rpc ggml-rpc-server llama-fit-params
                  llama-export-lora llama-gguf-split llama-imatrix test-backend-ops test-llama-archs)
