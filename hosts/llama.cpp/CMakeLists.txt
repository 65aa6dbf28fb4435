# The kit lies beside libmoemesh, in the build folder as in an installed tree. `moemesh llama`
# preloads its library, and compiles its source against the user's llama.cpp.
set(kit ${PROJECT_BINARY_DIR}/moemesh-llama.cpp)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB headers CONFIGURE_DEPENDS *.h)
set(public ${PROJECT_SOURCE_DIR}/include/moemesh)
set(c_api ${public}/c_api.h ${public}/export.h ${public}/gguf_names.h
          ${MOEMESH_GENERATED_DIR}/include/moemesh/c_ops.h)

add_custom_target(moemesh_llama_sources
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${kit}/source
  COMMAND ${CMAKE_COMMAND} -E make_directory ${kit}/source/moemesh
  COMMAND ${CMAKE_COMMAND} -E copy ${sources} ${headers} ${kit}/source
  COMMAND ${CMAKE_COMMAND} -E copy ${c_api} ${kit}/source/moemesh
  COMMENT "Gathering the source of the ggml back end"
  VERBATIM)
add_dependencies(moemesh_llama_sources moemesh_generated)

add_library(moemesh_preload MODULE preload.c)
target_link_libraries(moemesh_preload PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(moemesh_preload PROPERTIES
  OUTPUT_NAME moemesh-preload LIBRARY_OUTPUT_DIRECTORY ${kit} UNITY_BUILD OFF)
add_dependencies(moemesh_preload moemesh_llama_sources)

if(MOEMESH_INSTALL)
  install(DIRECTORY ${kit} DESTINATION ${CMAKE_INSTALL_LIBDIR} USE_SOURCE_PERMISSIONS)
endif()

if(NOT MOEMESH_LLAMA_SOURCE)
  return()
endif()

# The same library ahead of time, for packagers.
set(ggml ${MOEMESH_LLAMA_SOURCE}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "MOEMESH_LLAMA_SOURCE must be a llama.cpp source tree; ${ggml} is no ggml")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ggml}/CMakeLists.txt)
file(STRINGS ${ggml}/CMakeLists.txt version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
if(EXISTS ${MOEMESH_LLAMA_SOURCE}/.git)
  execute_process(COMMAND git -C ${ggml} rev-parse --short=12 HEAD
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT commit)
  set(commit unknown)
endif()

# ggml's symbols are left to the host, and bound lazily, so that the launcher can check the library
# without loading a GPU's runtime.
add_library(moemesh_ggml MODULE ${sources})
target_compile_definitions(moemesh_ggml PRIVATE
  MOEMESH_GGML_VERSION="${version}" MOEMESH_GGML_COMMIT="${commit}")
target_include_directories(moemesh_ggml SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_compile_options(moemesh_ggml PRIVATE
  $<TARGET_PROPERTY:moemesh_common,INTERFACE_COMPILE_OPTIONS>)
target_link_libraries(moemesh_ggml PRIVATE moemesh::moemesh Threads::Threads)
target_link_options(moemesh_ggml PRIVATE LINKER:-z,lazy)
set_target_properties(moemesh_ggml PROPERTIES
  OUTPUT_NAME ggml-moemesh LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH $ORIGIN)
if(MOEMESH_INSTALL)
  install(TARGETS moemesh_ggml LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
