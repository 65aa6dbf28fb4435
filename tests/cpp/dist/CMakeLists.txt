file(GLOB sources CONFIGURE_DEPENDS *.cpp ../spmd/*.cpp)
moemesh_add_test(dist ${sources})
