file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(c_api ${sources} ${MOEMESH_GENERATED_DIR}/src/c_api/ops.cpp)
