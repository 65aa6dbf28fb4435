moemesh_add_test(layer layer_test.cpp)
target_link_libraries(test_layer PRIVATE test_samples)
