add_library(test_samples OBJECT samples.cpp)
target_include_directories(test_samples PUBLIC ${PROJECT_SOURCE_DIR}/tests/cpp)
target_link_libraries(test_samples PUBLIC moemesh_internal)

add_subdirectory(${PROJECT_SOURCE_DIR}/tests/fuzz fuzz)

moemesh_add_test(io readers_test.cpp ../models/damage_test.cpp)
target_link_libraries(test_io PRIVATE test_samples fuzz_targets)
