file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_test(core ${sources})
