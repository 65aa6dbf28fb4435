# A room is one folder of src/, built as an object library. The shared library is all the rooms,
# and the tests link the same objects so that they can reach what it does not export.

# What all of the project's code is compiled with, the front ends too.
add_library(moemesh_common INTERFACE)
if(MOEMESH_EMBED_FMT OR SKBUILD)
  target_link_libraries(moemesh_common INTERFACE fmt::fmt-header-only Threads::Threads)
else()
  target_link_libraries(moemesh_common INTERFACE fmt::fmt Threads::Threads)
endif()
# Without contraction, the compiler's choice of fused multiply-adds cannot change a result's bits.
target_compile_options(moemesh_common INTERFACE
  -Wall -Wextra -Wno-psabi -ffp-contract=off $<$<BOOL:${MOEMESH_WERROR}>:-Werror>)
# GCC's optimiser raises these falsely inside the standard containers.
target_compile_options(moemesh_common INTERFACE
  "$<$<AND:$<CXX_COMPILER_ID:GNU>,$<NOT:$<CONFIG:Debug>>>:-Wno-maybe-uninitialized;-Wno-restrict>")

add_library(moemesh_internal INTERFACE)
target_include_directories(moemesh_internal INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moemesh_internal INTERFACE moemesh_common)

add_library(moemesh SHARED)
add_library(moemesh::moemesh ALIAS moemesh)
target_compile_features(moemesh PUBLIC cxx_std_20)
target_include_directories(moemesh PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
if(NOT APPLE)
  set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
  target_link_options(moemesh PRIVATE "LINKER:--version-script=${exports},-Bsymbolic-functions")
  set_property(TARGET moemesh APPEND PROPERTY LINK_DEPENDS ${exports})
endif()

add_library(moemesh_objects INTERFACE)
target_link_libraries(moemesh_objects INTERFACE moemesh_internal)

# moemesh_add_room(<name> <source>...) makes the target moemesh_<name>.
function(moemesh_add_room name)
  add_library(moemesh_${name} OBJECT ${ARGN})
  target_link_libraries(moemesh_${name} PUBLIC moemesh_internal)
  target_link_libraries(moemesh PRIVATE $<BUILD_INTERFACE:moemesh_${name}>)
  set_property(GLOBAL APPEND PROPERTY MOEMESH_ROOMS moemesh_${name})
  target_link_libraries(moemesh_objects INTERFACE moemesh_${name} $<TARGET_OBJECTS:moemesh_${name}>)
endfunction()
