file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(generated op_types.cpp ops.cpp outlines.cpp)
list(TRANSFORM generated PREPEND ${MOEMESH_GENERATED_DIR}/src/api/)
moemesh_add_room(api ${sources} ${generated})
