file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(core ${sources})
target_compile_definitions(moemesh_core PRIVATE MOEMESH_VERSION="${PROJECT_VERSION}")
