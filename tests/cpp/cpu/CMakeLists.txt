file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
moemesh_add_test(cpu ${sources})

add_subdirectory(gemm/kernels)
