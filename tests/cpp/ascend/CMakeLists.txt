moemesh_add_test(ascend backend_test.cpp)
target_include_directories(test_ascend PRIVATE $<TARGET_PROPERTY:moemesh_ascend,INCLUDE_DIRECTORIES>)
