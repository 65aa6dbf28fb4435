moemesh_add_test(core tensor_test.cpp)
