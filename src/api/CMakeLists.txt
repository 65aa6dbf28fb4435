file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(generated ${MOEMESH_GENERATED_DIR}/src/api/ops.cpp ${MOEMESH_GENERATED_DIR}/src/api/sharded_ops.cpp)
moemesh_add_room(api ${sources} ${generated})
