add_subdirectory(kernels)

file(GLOB sources CONFIGURE_DEPENDS *.cpp ops/*.cpp)
moemesh_add_room(cpu ${sources})
target_link_libraries(moemesh_cpu PUBLIC ${CMAKE_DL_LIBS})
target_compile_options(moemesh_cpu PRIVATE $<$<CONFIG:Debug>:-O1>)
