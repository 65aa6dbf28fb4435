moemesh_add_test(ascend backend_test.cpp)

# The device `ascend`, on the test runtime. A build with CANN has the real one under that name.
if(NOT TARGET moe_cann)
  set(operators ${PROJECT_SOURCE_DIR}/ascend)
  file(GLOB runtime CONFIGURE_DEPENDS ${operators}/test_runtime/*.cpp)
  add_library(cust_opapi SHARED ${runtime} $<TARGET_OBJECTS:moemesh_ascend_emulator>)
  target_include_directories(cust_opapi PUBLIC ${operators} ${operators}/test_runtime/include
    PRIVATE ${operators}/emulator/include)
  target_link_libraries(cust_opapi PRIVATE moemesh_common)
  target_sources(test_ascend PRIVATE card_test.cpp ${PROJECT_SOURCE_DIR}/src/ascend/card.cpp
    ${operators}/aclnn/acl_device.cpp)
  target_link_libraries(test_ascend PRIVATE cust_opapi ${CMAKE_DL_LIBS})
endif()
