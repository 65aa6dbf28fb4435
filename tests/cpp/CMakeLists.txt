# moemesh_add_test(<name> <source>...) makes the executable test_<name>, which is one ctest test.
function(moemesh_add_test name)
  add_executable(test_${name} ${ARGN})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_link_libraries(test_${name} PRIVATE moemesh_objects GTest::gmock GTest::gtest_main)
  # Test code is not worth the time that optimising it takes.
  target_compile_options(test_${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

# Rooms that share helpers share a program: spmd runs in test_dist, and models in test_io.
foreach(folder core dist cpu ascend api io layer c_api)
  add_subdirectory(${folder})
endforeach()
