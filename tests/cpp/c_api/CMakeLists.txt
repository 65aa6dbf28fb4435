# The examples are compiled as strict C, and called from the tests under other names.
foreach(example run_layer engine)
  add_library(${example}_example OBJECT ${PROJECT_SOURCE_DIR}/examples/${example}.c)
  target_link_libraries(${example}_example PRIVATE moemesh_internal)
  target_compile_definitions(${example}_example PRIVATE main=${example}_example)
  target_compile_options(${example}_example PRIVATE -std=c99 -pedantic-errors)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_test(c_api ${sources})
target_link_libraries(test_c_api PRIVATE test_samples run_layer_example engine_example)
