# Each dependency is an installed copy if there is one, else a pinned download.
include(FetchContent)

macro(moemesh_require package least_version repository tag)
  find_package(${package} ${least_version} QUIET CONFIG)
  if(NOT ${package}_FOUND)
    message(STATUS "${package} is not installed: downloading ${tag}")
    FetchContent_Declare(${package} GIT_REPOSITORY https://github.com/${repository}.git
                         GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

find_package(Threads REQUIRED)
moemesh_require(fmt 9 fmtlib/fmt 9.1.0)
moemesh_require(nlohmann_json 3.11 nlohmann/json v3.11.3)
if(MOEMESH_BUILD_CLI OR MOEMESH_BUILD_BENCH)
  moemesh_require(CLI11 2.1 CLIUtils/CLI11 v2.4.2)
endif()
if(MOEMESH_BUILD_TESTS)
  moemesh_require(GTest 1.12 google/googletest v1.14.0)
endif()
