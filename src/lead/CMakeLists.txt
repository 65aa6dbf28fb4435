file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(lead ${sources})
