file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(core ${sources})
target_link_libraries(moemesh_core PUBLIC moemesh_hwloc)
target_compile_definitions(moemesh_core PRIVATE MOEMESH_VERSION="${PROJECT_VERSION}")
# Its calls to its own public functions may then be inlined.
target_compile_options(moemesh_core PRIVATE -fno-semantic-interposition)
