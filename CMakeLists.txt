cmake_minimum_required(VERSION 3.21)
project(moemesh VERSION 0.3.0 LANGUAGES C CXX)

option(MOEMESH_BUILD_CLI "Build the moemesh command" ${PROJECT_IS_TOP_LEVEL})
option(MOEMESH_BUILD_TESTS "Build the C++ tests" OFF)
option(MOEMESH_BUILD_PYTHON "Build the Python extension" OFF)
option(MOEMESH_BUILD_BENCH "Build the benchmarks" OFF)
option(MOEMESH_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})
option(MOEMESH_WITH_MPI "Build the plug-ins for MPI, which need none to be installed" ON)
option(MOEMESH_EMBED_FMT "Compile fmt in, so that nothing needs libfmt at run time" OFF)
option(MOEMESH_EMBED_HWLOC "The same for hwloc, if its source can be downloaded" OFF)
option(MOEMESH_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# With CMAKE_UNITY_BUILD, each room is one translation unit.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Rooms.cmake)

add_subdirectory(ops)
foreach(room core meta spmd program workers dist cpu ascend api lead io models layer c_api)
  add_subdirectory(src/${room})
endforeach()

if(MOEMESH_BUILD_CLI)
  add_subdirectory(hosts/llama.cpp)
  add_subdirectory(cli)
endif()
if(MOEMESH_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(MOEMESH_BUILD_BENCH)
  add_subdirectory(bench)
endif()
if(MOEMESH_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

# Fully instrumented, the unrolled kernels take minutes a file to compile. They keep the checks
# that matter most: of every access to the buffers that they are given.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=address" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  foreach(target moemesh_kernels simde_kernels)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE
        -fno-sanitize=undefined -fno-sanitize-address-use-after-scope --param=asan-stack=0
        --param=asan-instrumentation-with-call-threshold=0)
    endif()
  endforeach()
endif()

if(MOEMESH_INSTALL)
  include(cmake/Install.cmake)
endif()
