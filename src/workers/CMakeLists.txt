file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(workers ${sources})
target_compile_options(moemesh_workers PRIVATE $<$<CONFIG:Debug>:-O1>)
target_link_libraries(moemesh_workers PUBLIC ${CMAKE_DL_LIBS})
