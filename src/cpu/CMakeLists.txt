add_subdirectory(gemm/kernels)

foreach(room gemm moe ops quantize sequence)
  file(GLOB sources CONFIGURE_DEPENDS ${room}/*.cpp)
  moemesh_add_room(cpu_${room} ${sources})
  target_compile_options(moemesh_cpu_${room} PRIVATE $<$<CONFIG:Debug>:-O1>)
endforeach()
