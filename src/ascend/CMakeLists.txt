set(operators ${PROJECT_SOURCE_DIR}/ascend)

# The kernels with their emulator and their tiling.
file(GLOB emulator CONFIGURE_DEPENDS ${operators}/emulator/*.cpp)
list(REMOVE_ITEM emulator ${operators}/emulator/main.cpp)
moemesh_add_room(ascend_emulator ${emulator}
  ${operators}/op_host/moe_plan.cpp ${operators}/op_host/moe_cube_tiling.cpp)
target_include_directories(moemesh_ascend_emulator PRIVATE ${operators} ${operators}/emulator/include)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(ascend ${sources})
target_include_directories(moemesh_ascend PRIVATE ${operators} ${operators}/emulator/include)

include(${operators}/cmake/find_cann.cmake)
if(TARGET moe_cann)
  message(STATUS "Device 'ascend': with CANN at ${CANN_ROOT}")
  target_sources(moemesh_ascend PRIVATE ${operators}/aclnn/acl_device.cpp)
  target_compile_definitions(moemesh_ascend PRIVATE MOEMESH_WITH_CANN)
  target_link_libraries(moemesh_ascend PUBLIC moe_cann)
elseif(ASCEND_CANN_PACKAGE_PATH)
  message(FATAL_ERROR "${CANN_MISSING}")
else()
  message(STATUS "Device 'ascend' is left out, 'ascend-sim' is built. ${CANN_MISSING}")
endif()
