file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_test(dist ${sources})
