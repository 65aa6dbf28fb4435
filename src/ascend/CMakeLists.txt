set(operators ${PROJECT_SOURCE_DIR}/ascend)

# The kernels with their definitions, their tiling and their emulator.
file(GLOB emulator CONFIGURE_DEPENDS ${operators}/emulator/*.cpp ${operators}/op_host/*.cpp)
list(REMOVE_ITEM emulator ${operators}/emulator/main.cpp)
moemesh_add_room(ascend_emulator ${emulator})
target_include_directories(moemesh_ascend_emulator PRIVATE ${operators} ${operators}/emulator/include)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/card.cpp$")
moemesh_add_room(ascend ${sources})
target_include_directories(moemesh_ascend PRIVATE ${operators} ${operators}/emulator/include)

include(${operators}/cmake/find_cann.cmake)
if(TARGET moe_cann)
  message(STATUS "Device 'ascend': with CANN at ${CANN_ROOT}")
  moemesh_add_room(ascend_card card.cpp ${operators}/aclnn/acl_device.cpp)
  target_include_directories(moemesh_ascend_card PRIVATE ${operators})
  target_link_libraries(moemesh_ascend_card PUBLIC moe_cann)
elseif(ASCEND_CANN_PACKAGE_PATH)
  message(FATAL_ERROR "${CANN_MISSING}")
else()
  message(STATUS "Device 'ascend' is left out, 'ascend-sim' is built. ${CANN_MISSING}")
endif()
