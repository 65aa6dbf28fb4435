# The target moemesh_hwloc: an installed hwloc, else a pinned release, which has no CMake build.
find_path(MOEMESH_HWLOC_INCLUDE_DIR hwloc.h)
find_library(MOEMESH_HWLOC_LIBRARY hwloc)
add_library(moemesh_hwloc INTERFACE)

if(MOEMESH_HWLOC_INCLUDE_DIR AND MOEMESH_HWLOC_LIBRARY)
  target_include_directories(moemesh_hwloc SYSTEM INTERFACE ${MOEMESH_HWLOC_INCLUDE_DIR})
  target_link_libraries(moemesh_hwloc INTERFACE ${MOEMESH_HWLOC_LIBRARY})
  return()
endif()

message(STATUS "hwloc is not installed: building 2.12.0 from source")
include(ExternalProject)
find_program(MOEMESH_MAKE NAMES gmake make REQUIRED)
if(POLICY CMP0135)
  # With the archive's own times, make does not ask for autoconf.
  cmake_policy(SET CMP0135 OLD)
endif()
set(hwloc_home ${PROJECT_BINARY_DIR}/hwloc)
ExternalProject_Add(moemesh_hwloc_build
  URL https://download.open-mpi.org/release/hwloc/v2.12/hwloc-2.12.0.tar.bz2
      https://deb.debian.org/debian/pool/main/h/hwloc/hwloc_2.12.0.orig.tar.bz2
  URL_HASH SHA256=06a0a2bdc0a5714e839164683846a0e936a896213758e9d37e49e232b89c58d4
  PREFIX ${hwloc_home}
  CONFIGURE_COMMAND <SOURCE_DIR>/configure --quiet --prefix=${hwloc_home} --libdir=${hwloc_home}/lib
    --enable-static --disable-shared --with-pic --disable-io --disable-libudev --disable-libxml2
    --disable-cairo CC=${CMAKE_C_COMPILER} $<$<BOOL:${CMAKE_CROSSCOMPILING}>:--host=${CMAKE_SYSTEM_PROCESSOR}-linux-gnu>
  BUILD_COMMAND ${MOEMESH_MAKE} -s -C hwloc install
  INSTALL_COMMAND ${MOEMESH_MAKE} -s -C include install
  BUILD_BYPRODUCTS ${hwloc_home}/lib/libhwloc.a)
add_dependencies(moemesh_hwloc moemesh_hwloc_build)
target_include_directories(moemesh_hwloc SYSTEM INTERFACE ${hwloc_home}/include)
target_link_libraries(moemesh_hwloc INTERFACE ${hwloc_home}/lib/libhwloc.a m)
if(MOEMESH_INSTALL)
  install(FILES ${hwloc_home}/src/moemesh_hwloc_build/COPYING RENAME NOTICE.hwloc
          DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/moemesh)
endif()
