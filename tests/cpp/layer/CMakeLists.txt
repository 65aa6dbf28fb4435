# The example is compiled as strict C, and called from a test under another name.
add_library(c_example OBJECT ${PROJECT_SOURCE_DIR}/examples/run_layer.c)
target_include_directories(c_example PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(c_example PRIVATE main=run_layer_example)
target_compile_options(c_example PRIVATE -std=c99 -Wall -Wextra -pedantic-errors)

moemesh_add_test(layer layer_test.cpp quantize_test.cpp)
target_link_libraries(test_layer PRIVATE test_samples c_example)
