file(GLOB sources CONFIGURE_DEPENDS *.cpp ggml/*.cpp steps/*.cpp)

add_library(moemesh_llama_host OBJECT ${sources})
target_include_directories(moemesh_llama_host PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${MOEMESH_GENERATED_DIR}/include)
target_link_libraries(moemesh_llama_host PRIVATE moemesh_common)
add_dependencies(moemesh_llama_host moemesh_generated)

# One file that can be copied to wherever llama.cpp runs. It holds its own copy of the library and
# of the C++ runtime, and hides both from the host. Its own objects come last, so that its handler
# runs at exit before the library's objects are destroyed.
get_property(rooms GLOBAL PROPERTY MOEMESH_ROOMS)
list(FILTER rooms EXCLUDE REGEX ascend)
add_library(moemesh_llama MODULE)
target_link_libraries(moemesh_llama PRIVATE ${rooms} moemesh_llama_host)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(moemesh_llama PRIVATE "LINKER:--version-script=${exports},--as-needed")
set_target_properties(moemesh_llama PROPERTIES
  OUTPUT_NAME moemesh-llama LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Some distributions ship the static runtime in a package of its own.
include(CheckLinkerFlag)
check_linker_flag(CXX "-static-libstdc++;-static-libgcc" MOEMESH_HAS_STATIC_RUNTIME)
if(MOEMESH_HAS_STATIC_RUNTIME)
  target_link_options(moemesh_llama PRIVATE -static-libstdc++ -static-libgcc)
endif()

if(MOEMESH_INSTALL)
  install(TARGETS moemesh_llama LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
