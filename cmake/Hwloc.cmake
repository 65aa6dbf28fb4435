# The target moemesh_hwloc: an installed hwloc, or a pinned release, which has no CMake build.
find_path(MOEMESH_HWLOC_INCLUDE_DIR hwloc.h)
find_library(MOEMESH_HWLOC_LIBRARY hwloc)
find_program(MOEMESH_MAKE NAMES gmake make)
add_library(moemesh_hwloc INTERFACE)

set(hwloc_archive ${PROJECT_BINARY_DIR}/hwloc-2.12.0.tar.bz2)
if(MOEMESH_MAKE AND (MOEMESH_EMBED_HWLOC OR NOT MOEMESH_HWLOC_INCLUDE_DIR OR NOT MOEMESH_HWLOC_LIBRARY))
  foreach(url https://download.open-mpi.org/release/hwloc/v2.12/hwloc-2.12.0.tar.bz2
              https://deb.debian.org/debian/pool/main/h/hwloc/hwloc_2.12.0.orig.tar.bz2)
    if(NOT EXISTS ${hwloc_archive})
      file(DOWNLOAD ${url} ${hwloc_archive}.part STATUS status TIMEOUT 60)
      if(status MATCHES "^0;")
        file(RENAME ${hwloc_archive}.part ${hwloc_archive})
      endif()
    endif()
  endforeach()
endif()

if(NOT EXISTS ${hwloc_archive})
  if(NOT MOEMESH_HWLOC_INCLUDE_DIR OR NOT MOEMESH_HWLOC_LIBRARY)
    message(FATAL_ERROR "Install hwloc (Debian: libhwloc-dev). Building it needs make and a network")
  endif()
  message(STATUS "Linking ${MOEMESH_HWLOC_LIBRARY}")
  target_include_directories(moemesh_hwloc SYSTEM INTERFACE ${MOEMESH_HWLOC_INCLUDE_DIR})
  target_link_libraries(moemesh_hwloc INTERFACE ${MOEMESH_HWLOC_LIBRARY})
  return()
endif()

message(STATUS "Building hwloc 2.12.0 from source")
include(ExternalProject)
if(POLICY CMP0135)
  # With the archive's own times, make does not ask for autoconf.
  cmake_policy(SET CMP0135 OLD)
endif()
set(hwloc_home ${PROJECT_BINARY_DIR}/hwloc)
ExternalProject_Add(moemesh_hwloc_build
  URL ${hwloc_archive}
  URL_HASH SHA256=06a0a2bdc0a5714e839164683846a0e936a896213758e9d37e49e232b89c58d4
  PREFIX ${hwloc_home}
  CONFIGURE_COMMAND <SOURCE_DIR>/configure --quiet --prefix=${hwloc_home} --libdir=${hwloc_home}/lib
    --enable-static --disable-shared --with-pic --disable-io --disable-libudev --disable-libxml2
    --disable-cairo --disable-readme CFLAGS=-O1 CC=${CMAKE_C_COMPILER} $<$<BOOL:${CMAKE_CROSSCOMPILING}>:--host=${CMAKE_SYSTEM_PROCESSOR}-linux-gnu>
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
